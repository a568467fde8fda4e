//! The bus on RabbitMQ 3.10 or later: a topic exchange, and quorum queues for each subscription.

mod admin;
mod builder;
mod consume;
mod declare;
mod delay;
mod dial;
mod flow;
mod leftovers;
mod letter;
mod link;
mod probe;
mod publisher;
mod relay;
mod sender;
mod shared;
mod source;
mod sweep;
mod topology;
mod unrouted;
mod wire;
mod writer;

use std::fmt;
use std::sync::Arc;

pub use builder::RabbitMqBuilder;
use publisher::Publisher;
use shared::Shared;
use source::QueueSource;
use tokio_util::sync::DropGuard;

use crate::adapter::{BoxSource, Outgoing, Source, Subscription};
use crate::adapter::{Counts, Decide};
use crate::{BoxBus, Bus, Capabilities, PublishError, Result, Retries};

/// A bus on RabbitMQ, with confirmed publishes, durable delayed retries and dead letters.
///
/// In a pattern, `*` is one dot-separated word and `#` is any number of them.
///
/// ```no_run
/// # async fn example() -> clove_runtime::Result<()> {
/// let bus = clove_runtime::amqp::RabbitMq::connect("amqp://app:secret@localhost/shop").await?;
/// # Ok(()) }
/// ```
pub struct RabbitMq {
    shared: Arc<Shared>,
    publisher: Publisher,
    _stop_tasks: DropGuard,
}

impl RabbitMq {
    /// Connects to an `amqp://` or `amqps://` URL with the default options.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url).await
    }

    /// The options, starting from their defaults.
    pub fn builder() -> RabbitMqBuilder {
        RabbitMqBuilder::default()
    }

    async fn new(shared: Shared) -> Result<Self> {
        let shared = Arc::new(shared);
        let publisher = Publisher::open(Arc::clone(&shared)).await?;
        Ok(Self { publisher, _stop_tasks: shared.stop.clone().drop_guard(), shared })
    }
}

impl Bus for RabbitMq {
    fn capabilities(&self) -> Capabilities {
        Capabilities { retries: Retries::Delayed, patterns: true }
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.publisher.publish(&message).await
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        Ok(QueueSource::join(Arc::clone(&self.shared), subscription).await?.boxed())
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        topology::check(&self.shared.options, subscription)
    }

    async fn visit_dead_letters(
        &self,
        subscriptions: &[Subscription],
        decide: Decide<'_>,
    ) -> Result<bool> {
        admin::visit(&self.shared, subscriptions, decide).await.map(|()| true)
    }

    async fn counts(&self, subscription: &Subscription) -> Result<Counts> {
        admin::count(&self.shared, subscription).await
    }

    async fn inspect(&self, subscription: &Subscription) -> Result<()> {
        admin::inspect(&self.shared, subscription).await
    }

    fn system(&self) -> &'static str {
        "rabbitmq"
    }

    async fn close(&self) {
        self.shared.close().await;
    }
}

impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMq")
            .field("exchange", &self.shared.options.exchange)
            .finish_non_exhaustive()
    }
}
