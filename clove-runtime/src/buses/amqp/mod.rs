//! The bus on RabbitMQ 3.10 or later: a topic exchange, and quorum queues for each subscription.

mod admin;
mod broker;
mod builder;
mod channel;
mod cursor;
mod declare;
mod delay;
mod dial;
mod error;
mod leftovers;
mod letter;
mod link;
mod lock;
mod pause;
mod probe;
mod publisher;
mod quarantine;
mod reader;
mod relay;
mod sender;
mod source;
mod sweep;
mod tasks;
mod topology;
mod unrouted;
mod wire;
mod writer;

use std::fmt;
use std::sync::Arc;

use admin::RabbitAdmin;
use broker::Broker;
pub use builder::RabbitMqBuilder;
/// The client, for [`RabbitMqBuilder::connect_with`].
pub use lapin;
use publisher::Publisher;
use source::QueueSource;
use tasks::Tasks;
use tokio_util::sync::DropGuard;

use crate::adapter::{BoxSource, Features, Outgoing, Source, Subscription, reveal};
use crate::{BoxBus, Bus, Capabilities, PublishError, Result, Retries};

/// A bus on RabbitMQ, with confirmed publishes, durable delayed retries and dead letters.
///
/// In a pattern, `*` is one dot-separated word and `#` is any number of them. Clones are the same bus.
///
/// ```no_run
/// # async fn example() -> clove_runtime::Result<()> {
/// let bus = clove_runtime::amqp::RabbitMq::connect("amqp://app:secret@localhost/shop").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RabbitMq {
    publisher: Arc<Publisher>,
    tasks: Arc<Tasks>,
    _stop_tasks: Arc<DropGuard>,
    broker: Arc<Broker>,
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

    async fn open(broker: Arc<Broker>) -> Result<Self> {
        Ok(Self {
            publisher: Arc::new(Publisher::open(Arc::clone(&broker)).await?),
            tasks: Arc::new(Tasks::new(&broker)),
            _stop_tasks: Arc::new(broker.stop.clone().drop_guard()),
            broker,
        })
    }
}

impl Bus for RabbitMq {
    fn capabilities(&self) -> Capabilities {
        reveal(self);
        Capabilities {
            retries: Retries::Delayed,
            patterns: true,
        }
    }

    fn features(&self) -> Features {
        let admin = RabbitAdmin(Arc::clone(&self.broker));
        let features = Features::default()
            .system("rabbitmq")
            .durable()
            .admin(admin);
        features.delays(true).pause(true).lock(true).ordering(true)
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.publisher.publish(&message).await
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        let source = QueueSource::subscribe(&self.broker, &self.tasks, subscription);
        Ok(self.broker.io().enter(Box::pin(source)).await?.boxed())
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        topology::check(&self.broker.options, subscription)
    }

    async fn close(&self) {
        self.tasks.stop().await;
        tokio::join!(
            self.broker.publishing.close(),
            self.broker.consuming.close()
        );
    }
}

impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMq")
            .field("exchange", &self.broker.options.exchange)
            .finish_non_exhaustive()
    }
}
