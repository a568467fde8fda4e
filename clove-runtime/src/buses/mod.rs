//! The adapters that come with Clove. They use only its public API.

#[cfg(feature = "amqp")]
pub mod amqp;
pub mod memory;
#[cfg(feature = "nats")]
pub mod nats;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(any(feature = "amqp", feature = "nats", feature = "redis"))]
#[cfg_attr(
    not(all(feature = "amqp", feature = "nats", feature = "redis")),
    allow(dead_code, unused_imports, reason = "each adapter uses a part of it")
)]
mod shared;
