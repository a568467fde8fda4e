//! The durable bus: a stream for each channel, and a consumer group for each subscription.

mod admin;
mod builder;
mod entry;
mod eviction;
mod group;
mod id;
mod keys;
mod publish;
mod read;
mod reclaim;
mod source;
mod sweep;
mod tally;
mod trim;

use std::fmt;
use std::sync::Arc;

use builder::Options;
pub use builder::RedisStreamsBuilder;
use source::StreamSource;
use trim::Trimmer;

use super::gather::Gather;
use super::link::Link;
use crate::adapter::{BoxSource, Outgoing, Source, Subscription};
use crate::adapter::{Counts, Decide};
use crate::{BoxBus, Bus, Capabilities, PublishError, Result};

/// A bus on Redis Streams, with durable delayed retries and dead letters. It has no patterns.
///
/// ```no_run
/// # async fn example() -> clove_runtime::Result<()> {
/// use clove_runtime::redis::RedisStreams;
///
/// let bus = RedisStreams::builder().prefix("shop:").connect("redis://localhost").await?;
/// # Ok(()) }
/// ```
pub struct RedisStreams {
    shared: Arc<Shared>,
    gather: Gather,
}

/// What the bus and its subscriptions have in common.
struct Shared {
    link: Arc<Link>,
    options: Options,
    trimmer: Option<Trimmer>,
}

impl Shared {
    fn trim_soon(&self, stream: &str) {
        if let Some(trimmer) = &self.trimmer {
            trimmer.schedule(stream);
        }
    }
}

impl RedisStreams {
    /// Connects with the default options. The [module](super) lists the forms of URL.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url).await
    }

    /// The options, starting from their defaults.
    pub fn builder() -> RedisStreamsBuilder {
        RedisStreamsBuilder::default()
    }

    fn new(link: Link, options: Options) -> Self {
        let link = Arc::new(link);
        let trimmer = Trimmer::start(Arc::clone(&link), &options);
        let gather = Gather::new(Arc::clone(&link));
        Self { shared: Arc::new(Shared { link, options, trimmer }), gather }
    }
}

impl Bus for RedisStreams {
    fn capabilities(&self) -> Capabilities {
        Capabilities { retries: self.shared.options.retries, patterns: false }
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.add(&message).await.map_err(|fault| fault.into_publish_error(message.channel()))
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        Ok(StreamSource::join(Arc::clone(&self.shared), subscription).await?.boxed())
    }

    async fn visit_dead_letters(
        &self,
        subscriptions: &[Subscription],
        decide: Decide<'_>,
    ) -> Result<bool> {
        self.shared.visit(subscriptions, decide).await
    }

    async fn counts(&self, subscription: &Subscription) -> Result<Counts> {
        self.shared.count(subscription).await
    }

    async fn inspect(&self, subscription: &Subscription) -> Result<()> {
        // Counting reads each of the subscription's keys.
        self.shared.count_messages(subscription).await.map(drop)
    }

    fn system(&self) -> &'static str {
        "redis"
    }

    async fn close(&self) {
        if let Some(trimmer) = &self.shared.trimmer {
            trimmer.finish().await;
        }
        self.shared.link.disconnect();
    }
}

impl fmt::Debug for RedisStreams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStreams")
            .field("server", &self.shared.link.target.describe())
            .finish_non_exhaustive()
    }
}
