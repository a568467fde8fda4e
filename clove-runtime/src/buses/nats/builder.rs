//! The options of [`JetStream`].

use std::sync::Arc;
use std::time::Duration;

use async_nats::{Client, ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;

use super::api::{Api, Fault};
use super::trim::{self, Retention};
use super::{JetStream, Shared};
use crate::Result;
use crate::adapter::{Backoff, Tls};
use crate::buses::shared::{check_durations, with_timeout};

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
    pub(super) timeout: Duration,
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

    /// How often a message is handed over without a verdict, as when it kills its process, before it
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
    pub async fn connect(mut self, url: impl AsRef<str>) -> Result<JetStream> {
        let servers: Result<Vec<ServerAddr>, _> =
            url.as_ref().split(',').map(|url| url.trim().parse()).collect();
        let servers = servers.map_err(|_| "the NATS URL is not valid: write `nats://user:password@host:4222`, with the password percent-encoded")?;
        let (first, timeout) = (&servers[0], self.options.timeout);
        let place = format!("NATS at {}:{}", first.host(), first.port());
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut options = match (first.username().map(decoded), first.password().map(decoded)) {
            (Some(user), Some(password)) => ConnectOptions::with_user_and_password(user, password),
            (Some(token), None) => ConnectOptions::with_token(token),
            (None, _) => ConnectOptions::new(),
        };
        let is_secure = servers.iter().any(ServerAddr::tls_required);
        let tls = Tls::for_url(self.tls.take(), is_secure, "tls")?.unwrap_or_default();
        // A server can demand TLS whatever the URL says. The client's own settings would then install a
        // `rustls` provider for the whole process, or panic if there are two to choose from.
        options = options.tls_client_config(tls.client_config()?);
        if !is_secure {
            options = options.tls_optional();
        }
        let options = options.name("clove").connection_timeout(timeout).reconnect_delay_callback(
            |attempts| match attempts {
                0 | 1 => Duration::ZERO,
                _ => Backoff::RECONNECT.delay(attempts.try_into().unwrap_or(u32::MAX)),
            },
        );
        // The client logs its addresses.
        let without_login = |server: &ServerAddr| {
            let mut url = server.clone().into_inner();
            let _ = (url.set_username(""), url.set_password(None));
            ServerAddr::from_url(url)
        };
        let servers = servers.iter().map(without_login).collect::<Result<Vec<_>, _>>()?;
        let client = with_timeout(timeout, Box::pin(options.connect(servers))).await;
        self.open(client.map_err(|cause| format!("cannot reach {place}: {cause}"))?, true).await
    }

    /// Uses the application's own client. Clove makes it reconnect when it stops answering, and does
    /// not close it.
    pub async fn connect_with(self, client: Client) -> Result<JetStream> {
        Tls::refuse_for_own_client(self.tls.as_ref())?;
        self.open(client, false).await
    }

    async fn open(self, client: Client, owns_client: bool) -> Result<JetStream> {
        let options = self.options;
        check_durations(&[("ack_wait", options.ack_wait), ("command_timeout", options.timeout)])?;
        if options.max_deliveries == 0 || options.replicas == Some(0) {
            return Err("`max_deliveries` and `replicas` must be at least 1".into());
        }
        if !client.is_server_compatible(2, 9, 0) {
            return Err(format!(
                "the server is NATS {}, and Clove needs 2.9 or later: upgrade it",
                client.server_info().version
            )
            .into());
        }
        let api = Api::new(client, options.domain.as_deref(), options.timeout);
        match (api.call::<serde::de::IgnoredAny>("INFO", None).await, &options.domain) {
            (Ok(_), _) => {}
            (Err(Fault::NoResponders), None) => {
                return Err(
                    "the server has no JetStream: start it with `-js`, or name a `domain(..)`"
                        .into(),
                );
            }
            (Err(Fault::NoResponders), Some(domain)) => {
                return Err(format!(
                    "no JetStream has the domain {domain:?}: correct `domain(..)`"
                )
                .into());
            }
            (Err(fault), _) => return Err(fault.into()),
        }
        let bus = Arc::new(Shared {
            api,
            options,
            owns_client,
            known_subjects: Default::default(),
            stream_locks: Default::default(),
            subscribing: Default::default(),
            trimmer: Default::default(),
        });
        trim::spawn(&bus);
        Ok(JetStream(bus))
    }
}
