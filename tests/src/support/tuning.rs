use clove_runtime::amqp::{RabbitMq, RabbitMqBuilder};
use clove_runtime::nats::{JetStream, JetStreamBuilder};
use clove_runtime::redis::{RedisStreams, RedisStreamsBuilder};
use clove_runtime::{BoxBus, Bus, Result};
use serde::{Deserialize, Serialize};

use super::ms;

/// The options that every durable adapter has, set short enough for a test to outwait.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tuning {
    pub lease_ms: u64,
    pub timeout_ms: u64,
    pub max_deliveries: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            lease_ms: 1500,
            timeout_ms: 2000,
            max_deliveries: 10,
        }
    }
}

impl Tuning {
    /// No lease or deadline runs out, however busy the machine is.
    pub fn patient() -> Self {
        Self {
            lease_ms: 600_000,
            timeout_ms: 60_000,
            ..Self::default()
        }
    }

    pub(crate) fn from_env() -> Self {
        std::env::var("CLOVE_TEST_TUNING")
            .map(|json| serde_json::from_str(&json).unwrap())
            .unwrap_or_default()
    }

    pub fn redis(self) -> RedisStreamsBuilder {
        RedisStreams::builder()
            .claim_idle(ms(self.lease_ms))
            .sweep_interval(ms(100))
            .block_timeout(ms(self.timeout_ms / 2))
            .command_timeout(ms(self.timeout_ms))
            .max_deliveries(self.max_deliveries)
    }

    pub fn rabbit(self) -> RabbitMqBuilder {
        RabbitMq::builder()
            .command_timeout(ms(self.timeout_ms))
            .max_deliveries(self.max_deliveries)
    }

    pub fn nats(self) -> JetStreamBuilder {
        JetStream::builder()
            .ack_wait(ms(self.lease_ms))
            .command_timeout(ms(self.timeout_ms))
            .max_deliveries(self.max_deliveries)
    }

    pub async fn connect(self, url: &str) -> Result<BoxBus> {
        Ok(match url.split(':').next() {
            Some("amqp") => self.rabbit().connect(url).await?.boxed(),
            Some("nats") => self.nats().connect(url).await?.boxed(),
            _ => self.redis().connect(url).await?.boxed(),
        })
    }
}
