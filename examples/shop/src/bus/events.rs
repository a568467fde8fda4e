use clove_runtime::prelude::*;
use clove_runtime::redis::RedisStreams;

use crate::services::config::Config;

/// For what must not be lost.
#[bus]
async fn events(config: &Config) -> Result<impl Bus> {
    let Some(url) = &config.bus_url else {
        return Ok(MemoryBus::new().boxed());
    };
    Ok(match url.split(':').next() {
        #[cfg(feature = "amqp")]
        Some("amqp" | "amqps") => clove_runtime::amqp::RabbitMq::connect(url).await?.boxed(),
        #[cfg(not(feature = "amqp"))]
        Some("amqp" | "amqps") => return Err("RabbitMQ needs `--features amqp`".into()),
        #[cfg(feature = "nats")]
        Some("nats" | "tls") => clove_runtime::nats::JetStream::builder()
            .ack_wait(config.lease)
            .connect(url)
            .await?
            .boxed(),
        #[cfg(not(feature = "nats"))]
        Some("nats" | "tls") => return Err("NATS needs `--features nats`".into()),
        _ => RedisStreams::builder()
            .claim_idle(config.lease)
            .max_len(1_000_000)
            .connect(url)
            .await?
            .boxed(),
    })
}
