//! Publishing: what `ctx.bus.<name>` can do.

use std::fmt;
use std::future::{IntoFuture, Ready, ready};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either};
use tracing::Instrument;

use crate::adapter::Outgoing;
use crate::codec::Encode;
use crate::message::is_reserved;
use crate::retry::LONGEST_DELAY;
use crate::telemetry::{self, PublishMeters};
use crate::{BoxBus, ChannelFor, PublishError};

/// The most bytes in a message's channel, id, key and headers together.
const MAX_METADATA: usize = 32 * 1024;

/// The publishing side of one bus: `ctx.bus.<name>`. Cheap to clone.
///
/// ```
/// # async fn example(events: &clove_runtime::Publisher) -> clove_runtime::Result<()> {
/// let published = events.publish("orders.created", &[1, 2]).key("account-7").id("order-1").await;
/// match published {
///     Ok(()) => println!("the broker has it"),
///     Err(error) if error.is_outcome_unknown() => println!("sending it again may repeat it"),
///     Err(error) => return Err(error.into()),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Publisher(Arc<Shared>);

struct Shared {
    name: &'static str,
    bus: BoxBus,
    meters: PublishMeters,
}

impl Publisher {
    pub(crate) fn new(name: &'static str, bus: BoxBus) -> Self {
        Self(Arc::new(Shared {
            name,
            bus,
            meters: PublishMeters::default(),
        }))
    }

    pub(crate) fn bus(&self) -> &BoxBus {
        &self.0.bus
    }

    /// Encodes `payload` for `channel`. Nothing is sent until the result is awaited.
    pub fn publish<T>(&self, channel: impl ChannelFor<T>, payload: &T) -> Publish<'_>
    where
        T: Encode + ?Sized,
    {
        let format = &self.bus().format;
        let mut publish = self.prepare(channel.name(), format.encode(payload));
        publish.message.content_type = T::content_type(format);
        publish
    }

    /// Like [`publish`](Self::publish), for a body that is already encoded.
    pub fn publish_raw(&self, channel: &str, body: impl Into<Bytes>) -> Publish<'_> {
        let body = body.into();
        self.prepare(
            channel,
            self.bus().format.check_size(body.len()).map(|()| body),
        )
    }

    fn prepare(&self, channel: &str, body: Result<Bytes, String>) -> Publish<'_> {
        let (body, problem) = match body {
            Ok(body) => (body, None),
            Err(problem) => (Bytes::new(), Some(problem)),
        };
        Publish {
            publisher: &self.0,
            message: Outgoing::new(channel, body),
            problem,
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher")
            .field("bus", &self.0.name)
            .finish_non_exhaustive()
    }
}

/// A message that is ready to go. Awaiting it sends it, and ends when the broker has it.
#[must_use = "nothing is published until this is awaited"]
pub struct Publish<'a> {
    publisher: &'a Shared,
    message: Outgoing,
    problem: Option<String>,
}

impl Publish<'_> {
    /// Sets the partition key, which an `ordered` consumer keeps order by, and which handlers read as
    /// [`Message::key`](crate::Message::key).
    pub fn key(mut self, key: impl AsRef<str>) -> Self {
        self.message.extras().key = Some(key.as_ref().into());
        self
    }

    /// Sets the id, which consumers read as [`Message::id`](crate::Message::id).
    pub fn id(mut self, id: impl AsRef<str>) -> Self {
        self.message.extras().id = Some(id.as_ref().into());
        self
    }

    /// Sets a header. Names that begin `x-clove-` are reserved, and fail the publish.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let name = name.into();
        if is_reserved(&name) {
            self.problem = Some(format!(
                "the header {name:?} is reserved: choose a name that does not begin \"x-clove-\""
            ));
        }
        self.message.extras().headers.insert(name, value.into());
        self
    }

    /// No handler gets the message earlier than this long from now. At most a year.
    pub fn delay(mut self, delay: Duration) -> Self {
        let Shared { name, bus, .. } = self.publisher;
        if !bus.features.delays {
            self.problem = Some(format!(
                "the bus `{name}` cannot delay a publish: remove the delay, or use a bus that can"
            ));
        } else if delay > LONGEST_DELAY {
            let seconds = delay.as_secs();
            self.problem = Some(format!("a delay of {seconds}s is over the limit of a year"));
        }
        self.message.extras().delay = Some(delay).filter(|delay| !delay.is_zero());
        self
    }

    /// No handler gets the message earlier than `time`. One that has passed means now.
    pub fn at(self, time: SystemTime) -> Self {
        self.delay(time.duration_since(SystemTime::now()).unwrap_or_default())
    }

    fn take_problem(&mut self) -> Option<String> {
        let metadata = self.message.metadata_len();
        if self.message.channel().is_empty() {
            Some("the channel's name is empty".to_owned())
        } else if metadata > MAX_METADATA {
            Some(format!(
                "the channel, id, key and headers take {metadata} bytes, over the limit of {MAX_METADATA}"
            ))
        } else {
            self.problem.take()
        }
    }
}

impl<'a> IntoFuture for Publish<'a> {
    type Output = Result<(), PublishError>;
    type IntoFuture = Either<BoxFuture<'a, Self::Output>, Ready<Self::Output>>;

    fn into_future(mut self) -> Self::IntoFuture {
        let problem = self.take_problem();
        let Shared { name, bus, meters } = self.publisher;
        let mut message = self.message;
        if let Some(problem) = problem {
            let refused = Err(PublishError::invalid(message.channel(), problem));
            meters.count(name, &refused);
            return Either::Right(ready(refused));
        }
        if !cfg!(any(feature = "metrics", feature = "otel")) {
            return Either::Left(bus.adapter.publish_boxed(message));
        }
        let span = telemetry::publish_span(bus.features.system, bus.features.headers, &mut message);
        let observed = async move {
            let result = bus.adapter.publish_boxed(message).await;
            meters.count(name, &result);
            result.inspect_err(|_| telemetry::mark_failed("unconfirmed"))
        };
        Either::Left(Box::pin(observed.instrument(span)))
    }
}
