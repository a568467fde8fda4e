//! The options of [`JetStream`].

use std::time::Duration;

use async_nats::Client;
use serde::de::IgnoredAny;

use super::JetStream;
use super::api::Api;
use super::dialer::Dialer;
use super::error::{self, invalid};
use super::trim::Retention;
use crate::adapter::Tls;
use crate::buses::shared::check_durations;
use crate::{BrokerErrorKind, Result};

pub(super) struct Options {
    pub(super) prefix: String,
    pub(super) declare: bool,
    domain: Option<String>,
    /// `None` is three on a cluster, and otherwise one.
    pub(super) replicas: Option<u8>,
    pub(super) retention: Retention,
    pub(super) max_bytes: Option<u64>,
    pub(super) allow_message_loss: bool,
    pub(super) start_at_earliest: bool,
    pub(super) ack_wait: Duration,
    pub(super) max_deliveries: u32,
    timeout: Duration,
}

impl Options {
    pub(super) fn api(&self, client: Client) -> Api {
        Api::new(client, self.domain.as_deref(), self.timeout)
    }

    fn check(&self) -> Result<()> {
        if self.max_deliveries == 0 || self.replicas == Some(0) {
            return Err(invalid(
                "`max_deliveries` and `replicas` must be at least 1",
            ));
        }
        check_durations(&[
            ("ack_wait", self.ack_wait),
            ("command_timeout", self.timeout),
        ])
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            prefix: String::new(),
            declare: true,
            domain: None,
            replicas: None,
            retention: Retention::Default,
            max_bytes: None,
            allow_message_loss: false,
            start_at_earliest: false,
            ack_wait: Duration::from_secs(30),
            max_deliveries: 10,
            timeout: Duration::from_secs(5),
        }
    }
}

/// Configures a [`JetStream`].
#[derive(Default)]
#[must_use]
pub struct JetStreamBuilder {
    options: Options,
    tls: Option<Tls>,
}

impl JetStreamBuilder {
    /// Goes before every subject, as in `shop.`, so that applications can share one account. None by
    /// default.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.options.prefix = prefix.into();
        self
    }

    /// With `false`, Clove creates no stream or consumer, and fails the boot if one is missing.
    pub fn declare(mut self, declare: bool) -> Self {
        self.options.declare = declare;
        self
    }

    /// The JetStream domain to use, as from a leaf node. The default is the server's own JetStream.
    pub fn domain(mut self, domain: impl Into<String>) -> Self {
        self.options.domain = Some(domain.into());
        self
    }

    /// How many servers of a cluster keep each of Clove's streams. The default is 3 on a cluster. A boot
    /// adds copies to a stream that has fewer, and never takes one away.
    pub fn replicas(mut self, replicas: u8) -> Self {
        self.options.replicas = Some(replicas);
        self
    }

    /// Trims each channel's stream to this many messages, whoever created it, but keeps what any consumer
    /// still needs. By default, only the streams that Clove creates are trimmed, to 100,000 messages or
    /// 128 MiB.
    pub fn max_len(mut self, messages: u64) -> Self {
        self.options.retention = Retention::MaxLen(messages);
        self
    }

    /// Trims nothing. Set it in every process that publishes to the stream or consumes from it.
    pub fn keep_all(mut self) -> Self {
        self.options.retention = Retention::All;
        self
    }

    /// The size limit of each stream that Clove creates, for an account that requires one. A full
    /// stream refuses writes. None by default.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.options.max_bytes = Some(bytes);
        self
    }

    /// Accepts streams whose settings can drop messages that no handler has seen, such as `discard: old`
    /// with a limit. By default they fail the boot.
    pub fn allow_message_loss(mut self) -> Self {
        self.options.allow_message_loss = true;
        self
    }

    /// Starts a new subscription at its stream's oldest message, even if it is not among its channel's
    /// first. An existing one is never moved.
    pub fn start_at_earliest(mut self, earliest: bool) -> Self {
        self.options.start_at_earliest = earliest;
        self
    }

    /// How long a dead process keeps its messages. A live one renews them. The default is 30 seconds.
    pub fn ack_wait(mut self, wait: Duration) -> Self {
        self.options.ack_wait = wait;
        self
    }

    /// How often a message is delivered without a verdict, as when it kills its process, before it
    /// is dead-lettered. The default is 10. A last delivery runs alone, so with 1 every delivery does.
    pub fn max_deliveries(mut self, deliveries: u32) -> Self {
        self.options.max_deliveries = deliveries;
        self
    }

    /// The deadline for connecting, for a publish and for any other request. The default is 5 seconds.
    pub fn command_timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// Certificates for a `tls://` URL.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Connects to `nats://[user:password@ | token@]host[:port]`, or to several such URLs with commas
    /// between them. For other credentials, make a client and use [`connect_with`](Self::connect_with).
    pub async fn connect(self, url: impl AsRef<str>) -> Result<JetStream> {
        self.options.check()?;
        let dialer = Dialer::new(url.as_ref(), self.tls, self.options.timeout)?;
        let client = dialer.connect().await?;
        open(client, self.options, Some(dialer)).await
    }

    /// Uses the application's own client for everything. Clove makes it reconnect when it stops
    /// answering, and does not close it. Leases are renewed only while the client's runtime runs, so
    /// if handlers can block every thread, make the client on a runtime of its own.
    pub async fn connect_with(self, client: Client) -> Result<JetStream> {
        self.options.check()?;
        Tls::refuse_for_own_client(self.tls.as_ref()).map_err(invalid)?;
        open(client, self.options, None).await
    }
}

async fn open(client: Client, options: Options, dialer: Option<Dialer>) -> Result<JetStream> {
    if !client.is_server_compatible(2, 9, 0) {
        return Err(invalid(format_args!(
            "the server is NATS {}, and Clove needs 2.9 or later: upgrade it",
            client.server_info().version
        )));
    }
    let api = options.api(client);
    match api.call::<IgnoredAny>("INFO", None).await {
        Ok(_) => Ok(JetStream::new(api, options, dialer)),
        Err(error) if error::kind(&error) != BrokerErrorKind::NotSent => Err(error),
        Err(_) => Err(invalid(match options.domain {
            Some(domain) => format!("no JetStream has the domain {domain:?}: correct `domain(..)`"),
            None => {
                "the server has no JetStream: start it with `-js`, or name a `domain(..)`".into()
            }
        })),
    }
}
