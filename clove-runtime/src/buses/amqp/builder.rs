//! The options of [`RabbitMq`].

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{Connection, ConnectionProperties, DefaultConnectionBuilder};

use super::link::{Dial, Link};
use super::{RabbitMq, Shared};
use crate::Result;
use crate::adapter::Tls;
use crate::buses::shared::{PendingSetup, Reconnecting, check_durations};

pub(super) const DEFAULT_EXCHANGE: &str = "clove";

pub(super) struct Options {
    pub(super) exchange: String,
    pub(super) declare: bool,
    pub(super) max_deliveries: u32,
    pub(super) timeout: Duration,
}

/// Configures a [`RabbitMq`].
#[must_use]
pub struct RabbitMqBuilder {
    options: Options,
    tls: Option<Tls>,
}

impl Default for RabbitMqBuilder {
    fn default() -> Self {
        let (exchange, timeout) = (DEFAULT_EXCHANGE.to_owned(), Duration::from_secs(5));
        Self {
            options: Options { exchange, declare: true, max_deliveries: 10, timeout },
            tls: None,
        }
    }
}

impl RabbitMqBuilder {
    /// The topic exchange that channels are routing keys on. The default is `clove`.
    pub fn exchange(mut self, name: impl Into<String>) -> Self {
        self.options.exchange = name.into();
        self
    }

    /// With `false`, Clove creates and binds nothing, and fails the boot if something is missing.
    pub fn declare(mut self, declare: bool) -> Self {
        self.options.declare = declare;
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

    /// Certificates for an `amqps://` URL.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Connects to `amqp[s]://[user:password@]host[:port][/vhost]`.
    pub async fn connect(mut self, url: impl AsRef<str>) -> Result<RabbitMq> {
        // The parser's own errors can quote the password.
        let mut uri: AMQPUri = url.as_ref().trim().parse().map_err(|_| {
            "the RabbitMQ URL is not valid: write `amqp://user:password@host:5672/vhost`, with the password percent-encoded"
        })?;
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        // The broker keeps a vanished client's messages until two of these are missed.
        uri.query.heartbeat.get_or_insert(self.options.timeout.as_secs().clamp(1, 30) as u16 * 2);
        uri.query.connection_timeout.get_or_insert(self.options.timeout.as_millis() as u64);
        let tls = Tls::for_url(self.tls.take(), uri.scheme == AMQPScheme::AMQPS, "amqps")?
            .unwrap_or_default();
        let place = format!("RabbitMQ at {}:{}", uri.authority.host, uri.authority.port);
        let dial = move || {
            let config = OwnedTLSConfig {
                cert_chain: tls.root().map(|pem| String::from_utf8_lossy(pem).into_owned()),
                identity: tls
                    .client()
                    .map(|(pem, key)| OwnedIdentity::PKCS8 { pem: pem.into(), key: key.into() }),
            };
            let (uri, properties) =
                (uri.clone(), ConnectionProperties::default().with_connection_name("clove".into()));
            async {
                DefaultConnectionBuilder::new()?
                    .with_uri(uri)
                    .with_properties(properties)
                    .with_tls_config(config)
                    .connect()
                    .await
            }
            .boxed()
        };
        self.open(Arc::new(dial), place).await
    }

    /// Connects through the application's own `lapin` setup. Clove calls `connect` for each connection
    /// that it needs, and again when one fails, so leave `lapin`'s own recovery off.
    pub async fn connect_with<F>(
        self,
        connect: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<RabbitMq>
    where
        F: Future<Output = lapin::Result<Connection>> + Send + 'static,
    {
        self.open(Arc::new(move || connect().boxed()), "RabbitMQ".to_owned()).await
    }

    async fn open(self, dial: Arc<Dial>, place: String) -> Result<RabbitMq> {
        let options = self.options;
        check_durations(&[("command_timeout", options.timeout)])?;
        if options.max_deliveries == 0 {
            return Err("`max_deliveries` must be at least 1".into());
        }
        if !(1..=100).contains(&options.exchange.len())
            || options.exchange.contains(char::is_control)
        {
            return Err("`exchange` must have 1 to 100 bytes, and no control characters".into());
        }
        let link = || Link::new(Arc::clone(&dial), place.clone(), options.timeout);
        RabbitMq::new(Shared {
            publishing: link(),
            consuming: link(),
            delays: Reconnecting::default(),
            must_unpark: PendingSetup::default(),
            options,
        })
        .boxed()
        .await
    }
}
