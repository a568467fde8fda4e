//! Makes connections from a URL.

use std::time::Duration;

use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;

use super::error::invalid;
use crate::adapter::{Backoff, Tls};
use crate::buses::shared::with_timeout;
use crate::{BrokerError, BrokerErrorKind, Result};

pub(super) struct Dialer {
    /// Without their credentials, because the client logs its addresses.
    servers: Vec<ServerAddr>,
    user: Option<String>,
    password: Option<String>,
    is_secure: bool,
    tls: rustls::ClientConfig,
    timeout: Duration,
}

impl Dialer {
    pub(super) fn new(url: &str, tls: Option<Tls>, timeout: Duration) -> Result<Self> {
        let servers: Result<Vec<ServerAddr>, _> =
            url.split(',').map(|url| url.trim().parse()).collect();
        let servers = servers.map_err(|_| {
            invalid(
                "the NATS URL is not valid: write `nats://user:password@host:4222`, with the \
                 password percent-encoded",
            )
        })?;
        let is_secure = servers.iter().any(ServerAddr::tls_required);
        let tls = Tls::for_url(tls, is_secure, "tls")
            .map_err(invalid)?
            .unwrap_or_default();
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Ok(Self {
            servers: servers
                .iter()
                .map(without_credentials)
                .collect::<Result<_>>()?,
            user: servers[0].username().map(decode),
            password: servers[0].password().map(decode),
            is_secure,
            tls: tls.client_config().map_err(invalid)?,
            timeout,
        })
    }

    /// The connection runs on the caller's runtime.
    pub(super) async fn connect(&self) -> Result<Client> {
        let mut options = match (self.user.clone(), self.password.clone()) {
            (Some(user), Some(password)) => ConnectOptions::with_user_and_password(user, password),
            (Some(token), None) => ConnectOptions::with_token(token),
            (None, _) => ConnectOptions::new(),
        };
        // A server can demand TLS whatever the URL says. The client's own settings would then install a
        // `rustls` provider for the whole process, or panic if there are two to choose from.
        options = options.tls_client_config(self.tls.clone());
        if !self.is_secure {
            options = options.tls_optional();
        }
        let connecting = options
            .name("clove")
            .connection_timeout(self.timeout)
            .reconnect_delay_callback(reconnect_delay)
            .connect(self.servers.clone());
        with_timeout(self.timeout, Box::pin(connecting))
            .await
            .map_err(|cause| {
                let kind = cause.find().map_or(BrokerErrorKind::Unknown, classify);
                let first = &self.servers[0];
                let text = format!("cannot reach NATS at {}:{}", first.host(), first.port());
                BrokerError::new(kind, text).with_source(cause).into()
            })
    }
}

fn without_credentials(server: &ServerAddr) -> Result<ServerAddr> {
    let mut url = server.clone().into_inner();
    let _ = url.set_username("");
    let _ = url.set_password(None);
    ServerAddr::from_url(url).map_err(invalid)
}

fn reconnect_delay(attempts: usize) -> Duration {
    match attempts {
        0 | 1 => Duration::ZERO,
        _ => Backoff::RECONNECT.delay(attempts.try_into().unwrap_or(u32::MAX)),
    }
}

fn classify(error: &ConnectError) -> BrokerErrorKind {
    use ConnectErrorKind as Kind;
    match error.kind() {
        Kind::ServerParse | Kind::Configuration | Kind::Tls => BrokerErrorKind::Invalid,
        Kind::Authentication | Kind::AuthorizationViolation => BrokerErrorKind::Refused,
        Kind::TimedOut => BrokerErrorKind::Unknown,
        _ => BrokerErrorKind::NotSent,
    }
}
