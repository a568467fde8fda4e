//! The options of [`RedisStreams`].

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use super::entry::FIELDS;
use super::trim::Retention;
use super::{RedisStreams, eviction, keys};
use crate::buses::redis::credentials::Credentials;
use crate::buses::redis::link::{ConnectOptions, Link};
use crate::buses::redis::server::Purpose;
use crate::buses::redis::{Client, url};
use crate::{BrokerError, Result, Retries, Tls};

pub(super) struct Options {
    pub(super) prefix: String,
    pub(super) retention: Retention,
    pub(super) dead_letter: Option<String>,
    pub(super) max_deliveries: u32,
    pub(super) claim_idle: Duration,
    pub(super) sweep_interval: Duration,
    pub(super) block_timeout: Duration,
    pub(super) retries: Retries,
    pub(super) consumer: String,
    pub(super) body_field: String,
    pub(super) start_at_earliest: bool,
}

impl Options {
    /// The key of the dead letters, if they are kept.
    pub(super) fn dead_stream(&self) -> Option<Cow<'_, str>> {
        self.dead_letter
            .as_ref()
            .map(|name| keys::stream(&self.prefix, name))
    }

    /// How often to look for pending entries to take. Released ones should not wait for a sweep.
    pub(super) fn scan_interval(&self) -> Duration {
        self.sweep_interval.min(Duration::from_secs(1))
    }
}

/// Configures a [`RedisStreams`].
#[must_use]
pub struct RedisStreamsBuilder {
    options: Options,
    connect: ConnectOptions,
    allows_eviction: bool,
}

impl Default for RedisStreamsBuilder {
    fn default() -> Self {
        let options = Options {
            prefix: String::new(),
            retention: Retention::Default,
            dead_letter: Some("clove.dead".to_owned()),
            max_deliveries: 10,
            claim_idle: Duration::from_secs(60),
            sweep_interval: Duration::from_secs(5),
            block_timeout: Duration::from_secs(5),
            retries: Retries::Delayed,
            consumer: String::new(),
            body_field: "d".to_owned(),
            start_at_earliest: false,
        };
        Self {
            options,
            connect: ConnectOptions::default(),
            allows_eviction: false,
        }
    }
}

impl RedisStreamsBuilder {
    /// Goes before every key, so that applications can share one Redis. None by default.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.options.prefix = prefix.into();
        self
    }

    /// Trims each channel to about this many entries, but only those that every group has acked.
    ///
    /// By default, only the channels that Clove created are trimmed, to 100,000 entries or 128 MiB.
    pub fn max_len(mut self, entries: u64) -> Self {
        self.options.retention = Retention::MaxLen(entries);
        self
    }

    /// Never trims a channel.
    pub fn keep_all(mut self) -> Self {
        self.options.retention = Retention::All;
        self
    }

    /// Accepts a server whose `maxmemory-policy` is `allkeys-*`. When it is full, it deletes whole
    /// channels, retries and dead letters.
    pub fn allow_eviction(mut self) -> Self {
        self.allows_eviction = true;
        self
    }

    /// The stream that rejected messages are copied to. The default is `clove.dead`.
    pub fn dead_letter(mut self, stream: impl Into<String>) -> Self {
        self.options.dead_letter = Some(stream.into());
        self
    }

    /// Drops rejected messages.
    pub fn no_dead_letter(mut self) -> Self {
        self.options.dead_letter = None;
        self
    }

    /// How often a message is delivered without a verdict, as when it kills its process, before it
    /// is dead-lettered. The default is 10. A last delivery runs alone, so with 1 every delivery does.
    pub fn max_deliveries(mut self, deliveries: u32) -> Self {
        self.options.max_deliveries = deliveries;
        self
    }

    /// How long a dead process keeps its messages. A live one renews them. The default is 60 seconds.
    pub fn claim_idle(mut self, idle: Duration) -> Self {
        self.options.claim_idle = idle;
        self
    }

    /// How often to look for retries that another process scheduled, and to tidy up. The default is
    /// 5 seconds. Pending entries are checked at least once a second.
    pub fn sweep_interval(mut self, interval: Duration) -> Self {
        self.options.sweep_interval = interval;
        self
    }

    /// How long a read waits on the server for a message. The default is 5 seconds.
    pub fn block_timeout(mut self, timeout: Duration) -> Self {
        self.options.block_timeout = timeout;
        self
    }

    /// What the bus declares. The default is [`Retries::Delayed`].
    pub fn retries(mut self, retries: Retries) -> Self {
        self.options.retries = retries;
        self
    }

    /// This process's name in every group. Replicas must differ in it. The default is
    /// `<host>-<pid>-<random>`.
    pub fn consumer(mut self, name: impl Into<String>) -> Self {
        self.options.consumer = name.into();
        self
    }

    /// The entry field that holds the payload. The default is `d`.
    pub fn body_field(mut self, name: impl Into<String>) -> Self {
        self.options.body_field = name.into();
        self
    }

    /// Starts a new subscription at its channel's oldest entry, and not at new messages. An existing
    /// one is never moved.
    pub fn start_at_earliest(mut self, earliest: bool) -> Self {
        self.options.start_at_earliest = earliest;
        self
    }

    /// The deadline for connecting, for a publish and for any other command. The default is 5 seconds.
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
    pub async fn connect(mut self, url: impl AsRef<str>) -> Result<RedisStreams> {
        let client = url::open(url.as_ref(), self.connect.tls.take())?;
        self.connect_with(client).await
    }

    /// Connects through the application's own client.
    pub async fn connect_with(mut self, client: impl Into<Client>) -> Result<RedisStreams> {
        self.check()?;
        if self.options.consumer.is_empty() {
            self.options.consumer = default_consumer();
        }
        let link = Link::open(client.into(), self.connect, Purpose::Streams).await?;
        if !self.allows_eviction {
            eviction::refuse(&link).await?;
        }
        Ok(RedisStreams::new(link, self.options))
    }

    fn check(&self) -> Result<()> {
        let Options {
            claim_idle,
            sweep_interval,
            block_timeout,
            body_field,
            ..
        } = &self.options;
        crate::buses::shared::check_durations(&[
            ("claim_idle", *claim_idle),
            ("sweep_interval", *sweep_interval),
            ("block_timeout", *block_timeout),
        ])?;
        if self.options.max_deliveries == 0 {
            return Err(BrokerError::invalid("`max_deliveries` must be at least 1").into());
        }
        if FIELDS.contains(&body_field.as_str()) {
            return Err(BrokerError::invalid(format!(
                "`body_field` cannot be {body_field:?}, which Clove uses: choose none of {FIELDS:?}"
            ))
            .into());
        }
        Ok(())
    }
}

/// The host and the process id are for people. Containers often share both.
fn default_consumer() -> String {
    let host = gethostname::gethostname();
    // The operating system seeds this, where `fastrand` has only the clock.
    let random = RandomState::new().hash_one(()) >> 16;
    format!(
        "{}-{}-{random:012x}",
        host.to_string_lossy(),
        std::process::id()
    )
}
