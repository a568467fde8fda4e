//! The fire-and-forget bus.

mod envelope;
mod glob;
mod source;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use source::PubSubSource;

use super::batcher::Batcher;
use super::credentials::Credentials;
use super::link::{ConnectOptions, Link};
use super::server::Purpose;
use super::{Client, url};
use crate::adapter::{BoxSource, Features, Outgoing, Source, Subscription, reveal};
use crate::{BoxBus, BrokerError, Bus, Capabilities, PublishError, Result, Retries, Tls};

/// A bus on Redis Pub/Sub. It keeps nothing and never retries, and every replica gets every message.
///
/// Patterns are globs: `*` is any run of characters, `?` is one, and `[a-c]` is one of a set.
#[derive(Clone)]
pub struct RedisPubSub {
    link: Arc<Link>,
    batcher: Batcher,
    options: Options,
}

#[derive(Clone)]
struct Options {
    prefix: String,
    envelope: bool,
    capacity: usize,
}

impl RedisPubSub {
    /// Connects with the default options. The [module](super) lists the forms of URL.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url).await
    }

    /// The options, starting from their defaults.
    pub fn builder() -> RedisPubSubBuilder {
        RedisPubSubBuilder::default()
    }
}

impl Bus for RedisPubSub {
    fn capabilities(&self) -> Capabilities {
        reveal(self);
        Capabilities {
            retries: Retries::None,
            patterns: true,
        }
    }

    fn features(&self) -> Features {
        Features::default()
            .system("redis")
            .headers(self.options.envelope)
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        let channel = message.channel();
        let wrapped;
        let payload = if self.options.envelope {
            wrapped =
                envelope::wrap(&message).map_err(|cause| PublishError::invalid(channel, cause))?;
            wrapped.as_bytes()
        } else if message.headers().is_empty() {
            message.body()
        } else {
            let fix = "Redis Pub/Sub would drop its headers: set `.envelope(true)` on \
                       the bus, or move them into the payload";
            return Err(PublishError::invalid(channel, fix));
        };
        let command = || {
            let mut command = redis::cmd("PUBLISH");
            command
                .arg([&self.options.prefix, channel].concat())
                .arg(payload);
            command
        };
        let sent = self.batcher.send(command, self.link.deadline()).await;
        sent.map(drop)
            .map_err(|error| PublishError::new(channel, error))
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        let joining =
            PubSubSource::join(Arc::clone(&self.link), self.options.clone(), subscription);
        Ok(self.link.server().io().enter(joining).await?.boxed())
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        if !subscription.pattern || !subscription.channel.contains(['#', '>']) {
            return Ok(());
        }
        Err(BrokerError::invalid(format!(
            "subscription {:?} has the pattern {:?}, but Redis patterns are globs, where `#` and `>` match only \
             themselves. Write `pattern({:?})`",
            subscription.name,
            subscription.channel,
            subscription.channel.replace(['#', '>'], "*")
        ))
        .into())
    }

    fn matches(&self, pattern: &str, channel: &str) -> bool {
        glob::matches(pattern.as_bytes(), channel.as_bytes())
    }

    async fn close(&self) {
        self.link.disconnect();
    }
}

impl fmt::Debug for RedisPubSub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisPubSub")
            .field("server", &self.link.server().describe())
            .finish_non_exhaustive()
    }
}

/// Configures a [`RedisPubSub`].
#[must_use]
pub struct RedisPubSubBuilder {
    options: Options,
    connect: ConnectOptions,
}

impl Default for RedisPubSubBuilder {
    fn default() -> Self {
        let options = Options {
            prefix: String::new(),
            envelope: false,
            capacity: 65_536,
        };
        Self {
            options,
            connect: ConnectOptions::default(),
        }
    }
}

impl RedisPubSubBuilder {
    /// Goes before every channel, so that applications can share one Redis. None by default.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.options.prefix = prefix.into();
        self
    }

    /// Wraps each message as `{"d":payload,"h":headers}`, so that it can have headers. Both ends must
    /// agree on it. Off by default.
    pub fn envelope(mut self, envelope: bool) -> Self {
        self.options.envelope = envelope;
        self
    }

    /// How many messages may wait for a consumer's handlers. Beyond that, or beyond 64 MiB, new ones
    /// are dropped, counted and logged. The default is 65,536.
    pub fn capacity(mut self, messages: usize) -> Self {
        self.options.capacity = messages.max(1);
        self
    }

    /// The deadline for connecting, for a publish and for a ping. The default is 5 seconds.
    pub fn command_timeout(mut self, timeout: Duration) -> Self {
        self.connect.timeout = timeout;
        self
    }

    /// Logs in with the user name and password that `fetch` gives, in place of the URL's, for tokens
    /// that expire. Each connection calls it when it opens and then once a minute, so it should cache.
    pub fn credentials<F>(mut self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String)>> + Send + 'static,
    {
        self.connect.credentials = Some(Credentials::new(fetch));
        self
    }

    /// Certificates for a `rediss://` URL.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.connect.tls = Some(tls);
        self
    }

    /// Connects. The [module](crate::redis) lists the forms of URL.
    pub async fn connect(mut self, url: impl AsRef<str>) -> Result<RedisPubSub> {
        let client = url::open(url.as_ref(), self.connect.tls.take())?;
        self.connect_with(client).await
    }

    /// Connects through the application's own `redis::Client` or `SentinelClient`.
    pub async fn connect_with(self, client: impl Into<Client>) -> Result<RedisPubSub> {
        let link = Link::open(client.into(), self.connect, Purpose::PubSub).await?;
        let link = Arc::new(link);
        Ok(RedisPubSub {
            batcher: Batcher::start(Arc::clone(&link), None),
            link,
            options: self.options,
        })
    }
}
