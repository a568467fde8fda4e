use clove_runtime::prelude::*;
use clove_runtime::redis::RedisStreams;

/// This file's name makes it `ctx.bus.events`.
#[bus]
async fn events() -> Result<impl Bus> {
    let url = std::env::var("BUS_URL").unwrap_or_default();
    Ok(match url.split(':').next() {
        None | Some("") => MemoryBus::new().boxed(),
        #[cfg(feature = "amqp")]
        Some("amqp" | "amqps") => clove_runtime::amqp::RabbitMq::connect(&url).await?.boxed(),
        #[cfg(not(feature = "amqp"))]
        Some("amqp" | "amqps") => return Err("RabbitMQ needs `--features amqp`".into()),
        #[cfg(feature = "nats")]
        Some("nats" | "tls") => clove_runtime::nats::JetStream::connect(&url).await?.boxed(),
        #[cfg(not(feature = "nats"))]
        Some("nats" | "tls") => return Err("NATS needs `--features nats`".into()),
        _ => RedisStreams::connect(&url).await?.boxed(),
    })
}
