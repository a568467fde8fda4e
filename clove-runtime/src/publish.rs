//! Publishing: what `ctx.bus.<name>` can do.

use std::future::{IntoFuture, Ready, ready};
use std::sync::Arc;
use std::{error, fmt};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either};
use tracing::Instrument;

use crate::adapter::Outgoing;
use crate::codec::Encode;
use crate::message::is_reserved;
use crate::telemetry::{self, PublishMeters};
use crate::{BoxBus, ChannelFor, text};

/// The most bytes in a message's channel, id, key and headers together.
const MAX_METADATA: usize = 32 * 1024;

/// The publishing side of one bus. Cheap to clone.
#[derive(Clone)]
pub struct Publisher(Arc<Outlet>);

struct Outlet {
    name: &'static str,
    bus: Arc<BoxBus>,
    meters: PublishMeters,
}

impl Publisher {
    pub(crate) fn new(name: &'static str, bus: Arc<BoxBus>) -> Self {
        Self(Arc::new(Outlet { name, bus, meters: PublishMeters::default() }))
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
        self.prepare(channel, self.bus().format.check_size(body.len()).map(|()| body))
    }

    fn prepare(&self, channel: &str, body: Result<Bytes, String>) -> Publish<'_> {
        let (body, flaw) = match body {
            Ok(body) => (body, None),
            Err(flaw) => (Bytes::new(), Some(flaw)),
        };
        Publish { outlet: &self.0, message: Outgoing::new(channel, body), flaw }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("bus", &self.0.name).finish_non_exhaustive()
    }
}

/// A message that is ready to go. Awaiting it sends it, and ends when the broker has it.
#[must_use = "nothing is published until this is awaited"]
pub struct Publish<'a> {
    outlet: &'a Outlet,
    message: Outgoing,
    flaw: Option<String>,
}

impl Publish<'_> {
    /// Sets the partition key, which consumers read as [`Message::key`](crate::Message::key).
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
            self.flaw = Some(format!(
                "the header {name:?} is reserved: choose a name that does not begin \"x-clove-\""
            ));
        }
        self.message.extras().headers.insert(name, value.into());
        self
    }

    fn take_flaw(&mut self) -> Option<String> {
        let metadata = self.message.metadata_len();
        if self.message.channel.is_empty() {
            Some("the channel's name is empty".to_owned())
        } else if metadata > MAX_METADATA {
            Some(format!(
                "the channel, id, key and headers take {metadata} bytes, over the limit of {MAX_METADATA}"
            ))
        } else {
            self.flaw.take()
        }
    }
}

impl<'a> IntoFuture for Publish<'a> {
    type Output = Result<(), PublishError>;
    type IntoFuture = Either<BoxFuture<'a, Self::Output>, Ready<Self::Output>>;

    fn into_future(mut self) -> Self::IntoFuture {
        let (flaw, Outlet { name, bus, meters }, mut message) =
            (self.take_flaw(), self.outlet, self.message);
        if let Some(flaw) = flaw {
            let refused = Err(PublishError::invalid(message.channel(), flaw));
            meters.count(name, &refused);
            return Either::Right(ready(refused));
        }
        if !cfg!(any(feature = "metrics", feature = "otel")) {
            return Either::Left(bus.adapter.publish(message));
        }
        let span = telemetry::publish_span(bus, &mut message);
        let observed = async move {
            let result = bus.adapter.publish(message).await;
            meters.count(name, &result);
            result.inspect_err(|_| telemetry::mark_failed("unconfirmed"))
        };
        Either::Left(Box::pin(observed.instrument(span)))
    }
}

/// A publish that the broker did not confirm.
#[derive(Clone)]
pub struct PublishError {
    kind: Kind,
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Invalid,
    NotStored,
    Unknown,
}

impl PublishError {
    /// The message can never be published as it is.
    pub fn invalid(channel: &str, cause: impl fmt::Display) -> Self {
        Self::new(Kind::Invalid, format!("cannot publish to {channel:?}: {cause}"))
    }

    /// The broker certainly does not have the message.
    pub fn not_stored(channel: &str, cause: impl fmt::Display) -> Self {
        Self::new(Kind::NotStored, format!("the message to {channel:?} was not published: {cause}"))
    }

    /// The message was sent, and no answer came.
    pub fn unknown(channel: &str, cause: impl fmt::Display) -> Self {
        Self::new(
            Kind::Unknown,
            format!("the outcome of the publish to {channel:?} is unknown: {cause}"),
        )
    }

    fn new(kind: Kind, text: String) -> Self {
        Self { kind, text: text::bounded(&text) }
    }

    /// Whether the broker may have the message all the same, so that sending it again may deliver
    /// it twice.
    pub fn is_outcome_unknown(&self) -> bool {
        self.kind == Kind::Unknown
    }

    /// Whether the fault is in the message, so that sending it again cannot help.
    pub fn is_invalid(&self) -> bool {
        self.kind == Kind::Invalid
    }
}

impl fmt::Display for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl error::Error for PublishError {}
