//! Two buses on Redis 6.2 or later, or Valkey: [`RedisStreams`] for work that must not be lost, and
//! [`RedisPubSub`] for what may be.
//!
//! | Deployment | URL |
//! |---|---|
//! | One server | `redis://[user:password@]host[:port][/db]`, or `unix:///path` |
//! | Cluster | `redis://[user:password@]host:port[,host:port..]`: any of its nodes |
//! | Sentinel | `redis+sentinel://[user:password@]host:port[,host:port..]/service[/db][?sentinel_username=..&sentinel_password=..]` |
//! | TLS | `rediss://` or `rediss+sentinel://` |

mod batcher;
mod cluster;
mod credentials;
mod error;
mod failover;
mod headers;
mod link;
mod node;
mod pubsub;
mod script;
mod sentinel;
mod server;
mod streams;
mod url;

/// The client crate, for `connect_with`.
pub use ::redis;
pub use pubsub::{RedisPubSub, RedisPubSubBuilder};
pub use server::Client;
pub use streams::{RedisStreams, RedisStreamsBuilder};
