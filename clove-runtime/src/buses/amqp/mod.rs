//! The bus on RabbitMQ 3.10 or later: a topic exchange, and quorum queues for each subscription.

mod admin;
mod builder;
mod consume;
mod copier;
mod delay;
mod flow;
mod link;
mod parked;
mod source;
mod topology;
mod wire;

use std::fmt;
use std::sync::Arc;

use builder::Options;
pub use builder::RabbitMqBuilder;
use lapin::Channel;
use lapin::options::BasicPublishOptions;
use link::Link;
use source::QueueSource;
use tokio::time::{Instant, timeout_at};

use crate::adapter::{BoxSource, Outgoing, Source, Subscription};
use crate::adapter::{Counts, Decide};
use crate::buses::shared::{PendingSetup, Reconnecting, retry_until};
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
    channel: Reconnecting<Channel>,
}

struct Shared {
    options: Options,
    /// Two connections, because a broker that is short of room stops reading from any that publishes,
    /// and acks must still get through.
    publishing: Link,
    consuming: Link,
    /// Set while the delay queues are known to exist.
    delays: Reconnecting<()>,
    /// Set when a retry queue may have come back.
    must_unpark: PendingSetup,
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
        let bus = Self { shared: Arc::new(shared), channel: Reconnecting::default() };
        bus.channel().await?;
        Ok(bus)
    }

    async fn channel(&self) -> Result<Arc<Channel>> {
        let Shared { publishing, options, .. } = &*self.shared;
        publishing.check_unblocked()?;
        self.channel.forget_if(|channel| !channel.status().connected());
        let open = || async {
            let channel = publishing.confirming_channel().await?;
            publishing.ask(topology::declare_exchange(&channel, options)).await?;
            Ok(channel)
        };
        self.channel.get(open).await
    }
}

impl Bus for RabbitMq {
    fn capabilities(&self) -> Capabilities {
        Capabilities { retries: Retries::Delayed, patterns: true }
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        let (Shared { options, publishing, .. }, name) = (&*self.shared, message.channel());
        let (key, properties) =
            wire::outgoing(&message).map_err(|flaw| PublishError::invalid(name, flaw))?;
        let deadline = Instant::now() + options.timeout;
        let channel = retry_until(deadline, || self.channel())
            .await
            .map_err(|error| PublishError::not_stored(name, error))?;
        let confirmed = async {
            // Not `mandatory`: a channel that nobody subscribes to is no error.
            let plain = BasicPublishOptions::default();
            channel
                .basic_publish(
                    options.exchange.as_str().into(),
                    key,
                    plain,
                    message.body(),
                    properties,
                )
                .await?
                .await
        };
        match timeout_at(deadline, confirmed).await {
            Ok(Ok(confirmation)) if confirmation.is_ack() => Ok(()),
            Ok(Ok(_)) => {
                Err(PublishError::unknown(name, "a queue refused it, and others may have taken it"))
            }
            Ok(Err(error)) => Err(PublishError::unknown(name, error)),
            Err(_) => Err(PublishError::unknown(name, publishing.give_up())),
        }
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
        self.shared.inspect(subscription).await
    }

    fn system(&self) -> &'static str {
        "rabbitmq"
    }

    async fn close(&self) {
        tokio::join!(self.shared.publishing.close(), self.shared.consuming.close());
    }
}

impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMq")
            .field("exchange", &self.shared.options.exchange)
            .finish_non_exhaustive()
    }
}
