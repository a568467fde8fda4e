use clove_runtime::BoxBus;

use super::{Process, Redis, Tuning};

/// A broker that keeps its data across a restart.
pub enum Broker {
    Redis(Redis),
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Redis,
}

impl Broker {
    pub async fn start(kind: Kind) -> Self {
        match kind {
            Kind::Redis => Self::Redis(Redis::with_config("appendonly yes").await),
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Redis(_) => Kind::Redis,
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Redis(redis) => redis.port,
        }
    }

    pub fn process(&self) -> &Process {
        match self {
            Self::Redis(redis) => &redis.process,
        }
    }

    /// After `kill -9`.
    pub async fn restart(&mut self) {
        match self {
            Self::Redis(redis) => redis.restart().await,
        }
    }

    pub fn url(&self) -> String {
        self.url_via(self.port())
    }

    /// Its URL through a proxy on `port`.
    pub fn url_via(&self, port: u16) -> String {
        match self {
            Self::Redis(_) => format!("redis://127.0.0.1:{port}"),
        }
    }

    pub async fn bus(&self) -> BoxBus {
        Tuning::default().connect(&self.url()).await.unwrap()
    }
}
