//! The bus on NATS JetStream 2.9 or later: channels are subjects, and subscriptions are durable consumers.
//!
//! Clove speaks JetStream's protocol over a plain [`async_nats::Client`], and not through that crate's
//! JetStream client. That one's message stream decides for itself how much to pull and when to pull
//! again, and can stall with no error. Clove has to pull exactly what its handlers have room for,
//! get back what was on its way when it pauses, and confirm a batch of acks in one round trip. It also
//! has to write back a stream's settings whole, including those that the crate does not know.

mod acks;
mod admin;
mod api;
mod builder;
mod clock;
mod consumers;
mod delivery;
mod dialer;
mod error;
mod history;
mod locks;
mod names;
mod order;
mod publish;
mod pull;
mod reader;
mod rescue;
mod settings;
mod source;
mod state;
mod store;
mod streams;
mod subjects;
mod sweep;
mod timers;
mod topology;
mod trim;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// The client that [`JetStreamBuilder::connect_with`] takes.
pub use async_nats;
use tokio::sync::{Mutex, OnceCell};

use self::admin::JetStreamAdmin;
use self::api::Api;
pub use self::builder::JetStreamBuilder;
use self::builder::Options;
use self::dialer::Dialer;
use self::publish::Publisher;
use self::source::JetStreamSource;
use self::streams::Streams;
use self::topology::Topology;
use self::trim::Trimmer;
use crate::adapter::{BoxSource, Features, IoThread, Outgoing, Source, Subscription, reveal};
use crate::buses::shared::with_timeout;
use crate::{BoxBus, Bus, Capabilities, PublishError, Result, Retries};

const DECLARE_FIX: &str = "create it, or let Clove do so with `declare(true)`";
/// A short-lived publisher trims too, if the server is this quick about it.
const LAST_TRIM: Duration = Duration::from_millis(100);

/// A bus on NATS JetStream, with confirmed publishes, durable delayed retries and dead letters.
///
/// In a pattern, `*` is one dot-separated token, and a final `>` is one or more.
///
/// ```no_run
/// # async fn example() -> clove_runtime::Result<()> {
/// let bus = clove_runtime::nats::JetStream::connect("nats://localhost").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct JetStream(Arc<Shared>);

struct Shared {
    /// On the application's runtime, so that a publish does not cross threads.
    streams: Arc<Streams>,
    publisher: Publisher,
    /// `None` if the application gave its own client, which Clove does not close.
    dialer: Option<Dialer>,
    /// Opened for the first subscription.
    consuming: OnceCell<Arc<Consuming>>,
}

/// The connection that a bus's subscriptions share.
struct Consuming {
    streams: Streams,
    subscribing: Mutex<()>,
    /// `None` for the application's own client, which runs where it was made.
    thread: Option<IoThread>,
}

impl JetStream {
    /// Connects to a `nats://` or `tls://` URL with the default options.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url).await
    }

    /// The options, starting from their defaults.
    pub fn builder() -> JetStreamBuilder {
        JetStreamBuilder::default()
    }

    fn new(api: Api, options: Options, dialer: Option<Dialer>) -> Self {
        let trimmer = Trimmer::spawn(api.clone(), options.retention);
        let streams = Arc::new(Streams::new(api, Arc::new(options), trimmer));
        let publisher = Publisher::new(Arc::clone(&streams));
        Self(Arc::new(Shared {
            streams,
            publisher,
            dialer,
            consuming: OnceCell::new(),
        }))
    }

    async fn connect_for_consuming(&self) -> Result<Arc<Consuming>> {
        let streams = &self.0.streams;
        let (api, thread) = match &self.0.dialer {
            Some(dialer) => {
                let thread = IoThread::start()?;
                let client = thread.enter(dialer.connect()).await?;
                (streams.options().api(client), Some(thread))
            }
            None => (streams.api().clone(), None),
        };
        Ok(Arc::new(Consuming {
            streams: streams.through(api),
            subscribing: Mutex::default(),
            thread,
        }))
    }
}

impl Bus for JetStream {
    fn capabilities(&self) -> Capabilities {
        reveal(self);
        Capabilities {
            retries: Retries::Delayed,
            patterns: true,
        }
    }

    fn features(&self) -> Features {
        let admin = JetStreamAdmin(Arc::clone(&self.0.streams));
        Features::default()
            .system("nats")
            .durable()
            .admin(admin)
            .delays(true)
            .lock(true)
            .ordering(true)
            .pause(true)
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        let published = self.0.publisher.publish(&message).await;
        published.map_err(|error| PublishError::new(message.channel(), error))
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        let connection = self
            .0
            .consuming
            .get_or_try_init(|| self.connect_for_consuming())
            .await?;
        let runtime = connection
            .thread
            .as_ref()
            .map(|thread| thread.handle().clone());
        let joining = Box::pin(async {
            let topology = Topology::declare(Arc::clone(connection), subscription).await?;
            Ok(JetStreamSource::new(topology, runtime).await?.boxed())
        });
        match &connection.thread {
            Some(thread) => thread.enter(joining).await,
            None => joining.await,
        }
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        names::subject(
            self.0.streams.options(),
            subscription.channel,
            subscription.pattern,
        )?;
        Ok(())
    }

    async fn close(&self) {
        let Shared {
            streams,
            dialer,
            consuming,
            ..
        } = &*self.0;
        let _ = tokio::time::timeout(LAST_TRIM, streams.trimmer().trim_if_due()).await;
        if dialer.is_some() {
            let consuming = consuming.get().map(|connection| connection.streams.api());
            for api in consuming.into_iter().chain([streams.api()]) {
                let _ = with_timeout(api.timeout(), api.client().drain()).await;
            }
        }
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }
}

impl fmt::Debug for JetStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JetStream")
            .field("prefix", &self.0.streams.options().prefix)
            .finish_non_exhaustive()
    }
}
