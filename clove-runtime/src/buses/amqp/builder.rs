//! The options of [`RabbitMq`].

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use lapin::Connection;

use super::RabbitMq;
use super::broker::Broker;
use super::dial::{self, Dialer, Host};
use crate::adapter::Tls;
use crate::buses::shared::check_durations;
use crate::{BrokerError, Result};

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
        let options = Options {
            exchange: DEFAULT_EXCHANGE.to_owned(),
            declare: true,
            max_deliveries: 10,
            timeout: Duration::from_secs(5),
        };
        Self { options, tls: None }
    }
}

impl RabbitMqBuilder {
    /// The topic exchange that channels are routing keys on. The default is `clove`.
    pub fn exchange(mut self, name: impl Into<String>) -> Self {
        self.options.exchange = name.into();
        self
    }

    /// With `false`, Clove creates and binds nothing, and fails the boot if something is missing. A
    /// publish that reaches no queue then fails too.
    pub fn declare(mut self, declare: bool) -> Self {
        self.options.declare = declare;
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

    /// Certificates for an `amqps://` URL.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Connects to `amqp[s]://[user:password@]host[:port][/vhost]`. For a cluster, list its hosts with
    /// commas between them, and the first that answers is used.
    pub async fn connect(mut self, url: impl AsRef<str>) -> Result<RabbitMq> {
        let hosts = dial::hosts(url.as_ref(), self.tls.take(), self.options.timeout)
            .map_err(BrokerError::invalid)?;
        self.open(hosts).await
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
        Tls::refuse_for_own_client(self.tls.as_ref()).map_err(BrokerError::invalid)?;
        let connect = Box::new(move || connect().boxed());
        self.open(vec![Host {
            name: "RabbitMQ".to_owned(),
            connect,
        }])
        .await
    }

    async fn open(self, hosts: Vec<Host>) -> Result<RabbitMq> {
        let options = self.options;
        check_durations(&[("command_timeout", options.timeout)])?;
        if options.max_deliveries == 0 {
            return Err(BrokerError::invalid("`max_deliveries` must be at least 1").into());
        }
        if !(1..=100).contains(&options.exchange.len())
            || options.exchange.contains(char::is_control)
        {
            let problem = "`exchange` must have 1 to 100 bytes, and no control characters";
            return Err(BrokerError::invalid(problem).into());
        }
        let dialer = Dialer::new(hosts, options.timeout);
        RabbitMq::open(Arc::new(Broker::new(options, dialer)?))
            .boxed()
            .await
    }
}
