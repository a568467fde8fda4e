//! Servers that a test starts on free loopback ports, and the tools to break them with.

mod broker;
mod certificates;
mod cluster;
mod fixture;
mod http;
mod logs;
mod nats_server;
mod postgres_server;
mod process;
mod proxy;
mod rabbit_server;
mod redis_server;
mod relay;

use std::time::Duration;

pub use broker::{Broker, Kind};
pub use certificates::Certificates;
pub use cluster::{Cluster, ClusterFault};
pub use fixture::{Fixture, repository};
pub use http::http;
pub use logs::Logs;
pub use nats_server::*;
pub use postgres_server::Postgres;
pub use process::{Process, free_port};
pub use proxy::{Link, Proxy};
pub use rabbit_server::*;
pub use redis_server::*;
pub use relay::delaying_relay;

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Waits for a condition. The limit is only there to turn a hang into a failure, and
/// `CLOVE_TEST_PATIENCE` sets it in seconds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = tokio::time::Instant::now()
        + Duration::from_secs(
            std::env::var("CLOVE_TEST_PATIENCE").map_or(120, |it| it.parse().unwrap()),
        );
    while !condition().await {
        assert!(
            tokio::time::Instant::now() < deadline,
            "gave up waiting for {what}"
        );
        tokio::time::sleep(ms(5)).await;
    }
}

/// Fails unless `text` has every one of the parts.
#[macro_export]
macro_rules! assert_contains {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains($part), "{:?} is not in:\n{text}", $part);)+
    }};
}
