//! The options of [`JetStream`].

use std::sync::Arc;
use std::time::Duration;

use async_nats::{Client, ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;

use super::api::{Api, Fault};
use super::{JetStream, Shared};
use crate::Result;
use crate::adapter::{Backoff, Tls, check_durations, within};

pub(super) struct Options {
    pub(super) prefix: String,
    pub(super) declare: bool,
    pub(super) replicas: u8,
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
            replicas: 1,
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

    /// How many servers of a cluster keep each stream that Clove creates. The default is 1.
    pub fn replicas(mut self, replicas: u8) -> Self {
        self.options.replicas = replicas;
        self
    }

    /// Starts a new subscription at its stream's oldest message, and not at new ones. An existing one is
    /// never moved.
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
        if let Some(tls) = Tls::for_url(self.tls.take(), first.tls_required(), "tls")? {
            options = options.tls_client_config(tls.client_config()?);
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
        let client = within(timeout, Box::pin(options.connect(servers))).await;
        self.open(client.map_err(|cause| format!("cannot reach {place}: {cause}"))?, true).await
    }

    /// Uses the application's own client. Clove makes it reconnect when it stops answering, and does
    /// not close it.
    pub async fn connect_with(self, client: Client) -> Result<JetStream> {
        self.open(client, false).await
    }

    async fn open(self, client: Client, owns_client: bool) -> Result<JetStream> {
        let options = self.options;
        check_durations(&[("ack_wait", options.ack_wait), ("command_timeout", options.timeout)])?;
        if options.max_deliveries == 0 || options.replicas == 0 {
            return Err("`max_deliveries` and `replicas` must be at least 1".into());
        }
        if !client.is_server_compatible(2, 9, 0) {
            return Err(format!(
                "the server is NATS {}, and Clove needs 2.9 or later: upgrade it",
                client.server_info().version
            )
            .into());
        }
        let api = Api::new(client, options.timeout);
        match api.call::<serde::de::IgnoredAny>("INFO", None).await {
            Err(Fault::NoResponders) => {
                Err("the server has no JetStream: start it with `-js`".into())
            }
            answered => answered
                .map(|_| {
                    JetStream(Arc::new(Shared {
                        api,
                        options,
                        owns_client,
                        streamed: Default::default(),
                    }))
                })
                .map_err(Into::into),
        }
    }
}
