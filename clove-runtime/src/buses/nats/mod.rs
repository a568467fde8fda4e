//! The bus on NATS JetStream 2.9 or later: channels are subjects, and subscriptions are durable consumers.

mod admin;
mod api;
mod builder;
mod clock;
mod consume;
mod consumers;
mod declare;
mod history;
mod locks;
mod names;
mod publish;
mod pull;
mod rescue;
mod settings;
mod source;
mod store;
mod streams;
mod subjects;
mod timers;
mod trim;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use api::Api;
pub use builder::JetStreamBuilder;
use builder::Options;
use locks::LocalLocks;
use publish::KnownSubjects;
use source::ConsumerSource;
use trim::Trimmer;

use crate::adapter::{BoxSource, Outgoing, Source, Subscription};
use crate::adapter::{Counts, Decide};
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
pub struct JetStream(Arc<Shared>);

struct Shared {
    api: Api,
    options: Options,
    /// Whether Clove made the client, and so closes it.
    owns_client: bool,
    known_subjects: KnownSubjects,
    stream_locks: LocalLocks,
    /// Held while a subscription's start is decided and its consumer is created.
    subscribing: tokio::sync::Mutex<()>,
    trimmer: Trimmer,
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
}

impl Bus for JetStream {
    fn capabilities(&self) -> Capabilities {
        Capabilities { retries: Retries::Delayed, patterns: true }
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.0.publish(message).await
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        Ok(ConsumerSource::join(Arc::clone(&self.0), subscription).await?.boxed())
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        Ok(names::subject(&self.0.options, subscription.channel, subscription.pattern).map(drop)?)
    }

    async fn visit_dead_letters(
        &self,
        subscriptions: &[Subscription],
        decide: Decide<'_>,
    ) -> Result<bool> {
        admin::visit(&self.0, subscriptions, decide).await.map(|()| true)
    }

    async fn counts(&self, subscription: &Subscription) -> Result<Counts> {
        admin::count(&self.0, subscription).await
    }

    async fn inspect(&self, subscription: &Subscription) -> Result<()> {
        admin::inspect(&self.0, subscription).await
    }

    fn system(&self) -> &'static str {
        "nats"
    }

    async fn close(&self) {
        let _ = tokio::time::timeout(LAST_TRIM, self.0.trim_if_due()).await;
        if self.0.owns_client {
            let _ = with_timeout(self.0.options.timeout, self.0.api.client.drain()).await;
        }
    }
}

impl fmt::Debug for JetStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JetStream").field("prefix", &self.0.options.prefix).finish_non_exhaustive()
    }
}
