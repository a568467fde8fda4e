//! The durable bus: a stream for each channel, and a consumer group for each subscription.

mod admin;
mod builder;
mod delayed;
mod entry;
mod eviction;
mod group;
mod id;
mod keys;
mod lock;
mod ordered;
mod pending;
mod reader;
mod settle;
mod source;
mod tally;
mod trim;
mod unordered;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use admin::StreamAdmin;
use builder::Options;
pub use builder::RedisStreamsBuilder;
use parking_lot::Mutex;
use redis::Value;
use source::StreamSource;
use tokio::time::Instant;
use trim::Trimmer;

use super::batcher::Batcher;
use super::error;
use super::failover::FailoverGuard;
use super::link::Link;
use super::script::{Script, script};
use crate::adapter::{BoxSource, Features, Outgoing, Source, Subscription, reveal};
use crate::{BoxBus, BrokerError, BrokerErrorKind, Bus, Capabilities, PublishError, Result};

static CREATE: Script = script!("scripts/mark.lua", "scripts/create.lua");

/// A bus on Redis Streams, with durable delayed retries and dead letters. It has no patterns. Clones
/// are the same bus.
///
/// ```no_run
/// # async fn example() -> clove_runtime::Result<()> {
/// use clove_runtime::redis::RedisStreams;
///
/// let bus = RedisStreams::builder().prefix("shop:").connect("redis://localhost").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStreams {
    shared: Arc<Shared>,
    batcher: Batcher,
}

/// What the bus and its subscriptions have in common.
struct Shared {
    /// For publishers and operators. It is on their runtime, which saves each publish a thread hop.
    link: Arc<Link>,
    /// For the subscriptions' acks, leases and copies. It is on the I/O thread.
    consumer_link: Link,
    options: Options,
    trimmer: Option<Trimmer>,
    /// How often each channel and subscription has been joined.
    joins: Mutex<HashMap<(&'static str, &'static str), u32>>,
}

impl Shared {
    /// Applications that share a bus need a name each, or they would take each other's entries.
    fn new_consumer_name(&self, subscription: &Subscription) -> String {
        let mut joins = self.joins.lock();
        let count = joins
            .entry((subscription.channel, subscription.name))
            .or_default();
        *count += 1;
        match count {
            1 => self.options.consumer.clone(),
            _ => format!("{}-{count}", self.options.consumer),
        }
    }

    fn trim_soon(&self, stream: &str) {
        if let Some(trimmer) = &self.trimmer {
            trimmer.schedule(stream);
        }
    }

    fn disconnect(&self) {
        self.link.disconnect();
        self.consumer_link.disconnect();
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
        let batcher = Batcher::start(Arc::clone(&link), Some(FailoverGuard::default()));
        let shared = Shared {
            trimmer: Trimmer::start(Arc::clone(&link), &options),
            consumer_link: link.another(),
            joins: Mutex::default(),
            link,
            options,
        };
        Self {
            shared: Arc::new(shared),
            batcher,
        }
    }

    /// Adds the message to its channel, creating the channel if need be.
    async fn add(&self, message: &Outgoing) -> Result<(), BrokerError> {
        let options = &self.shared.options;
        let stream = keys::stream(&options.prefix, message.channel());
        let deadline = self.shared.link.deadline();
        loop {
            let command = || entry::add_command(&stream, &options.body_field, message);
            let reply = self.batcher.send(command, deadline).await;
            // Also after a refusal, since trimming may be what a full server needs.
            self.shared.trim_soon(&stream);
            match reply? {
                Value::BulkString(_) | Value::SimpleString(_) => return Ok(()),
                Value::Nil => Box::pin(self.create(&stream, deadline)).await?,
                _ => return Err(error::unexpected_reply()),
            }
        }
    }

    async fn create(&self, stream: &str, deadline: Instant) -> Result<(), BrokerError> {
        let mark = keys::mark(stream);
        match self
            .batcher
            .send(|| CREATE.by_source(&[stream, &mark]), deadline)
            .await
        {
            // Whatever became of the stream, the message was not added.
            Err(error) if error.kind() == BrokerErrorKind::Unknown => {
                Err(BrokerError::not_sent(error))
            }
            Ok(_) if Instant::now() >= deadline => Err(self.shared.link.expired_unsent()),
            created => created.map(drop),
        }
    }
}

impl Bus for RedisStreams {
    fn capabilities(&self) -> Capabilities {
        reveal(self);
        Capabilities {
            retries: self.shared.options.retries,
            patterns: false,
        }
    }

    fn features(&self) -> Features {
        let features = Features::default().system("redis").durable();
        let features = features.delays(true).lock(true).ordering(true).pause(true);
        features.admin(StreamAdmin(Arc::clone(&self.shared)))
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.add(&message)
            .await
            .map_err(|error| PublishError::new(message.channel(), error))
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        let joining = StreamSource::join(Arc::clone(&self.shared), subscription);
        Ok(self.shared.link.server().io().enter(joining).await?.boxed())
    }

    async fn close(&self) {
        if let Some(trimmer) = &self.shared.trimmer {
            trimmer.finish().await;
        }
        self.shared.disconnect();
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }
}

impl fmt::Debug for RedisStreams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStreams")
            .field("server", &self.shared.link.server().describe())
            .finish_non_exhaustive()
    }
}
