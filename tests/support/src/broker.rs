use super::{Nats, Process, Rabbit, Redis};

/// A broker that keeps its data across a restart.
#[allow(clippy::large_enum_variant)]
pub enum Broker {
    Redis(Redis),
    Rabbit(Rabbit),
    Nats(Nats),
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Redis,
    Rabbit,
    Nats,
}

impl Broker {
    pub async fn start(kind: Kind) -> Self {
        match kind {
            Kind::Redis => Self::Redis(Redis::with_config("appendonly yes").await),
            Kind::Rabbit => Self::Rabbit(Rabbit::with_config("").await),
            Kind::Nats => Self::Nats(Nats::with_config("").await),
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Redis(Redis { port, .. })
            | Self::Rabbit(Rabbit { port, .. })
            | Self::Nats(Nats { port, .. }) => *port,
        }
    }

    pub fn process(&mut self) -> &mut Process {
        match self {
            Self::Redis(Redis { process, .. })
            | Self::Rabbit(Rabbit { process, .. })
            | Self::Nats(Nats { process, .. }) => process,
        }
    }

    /// After `kill -9`.
    pub async fn restart(&mut self) {
        let port = self.port();
        self.process().restart();
        self.process().wait_for_port(port).await;
    }

    pub fn url(&self) -> String {
        self.url_via(self.port())
    }

    /// Its URL through a proxy on `port`.
    pub fn url_via(&self, port: u16) -> String {
        let scheme = match self {
            Self::Redis(_) => "redis",
            Self::Rabbit(_) => "amqp",
            Self::Nats(_) => "nats",
        };
        format!("{scheme}://127.0.0.1:{port}")
    }
}
