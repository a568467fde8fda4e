//! What the tests share.

mod broker;
mod certificates;
mod fixture;
mod logs;
mod process;
mod proxy;
mod redis_server;
mod tuning;
mod worker;

use std::time::Duration;

pub use broker::{Broker, Kind};
pub use certificates::Certificates;
use clove_runtime::{App, Bus, DeadLetter, State};
pub use fixture::{Fixture, repository};
pub use logs::Logs;
pub use process::{Process, free_port};
pub use proxy::{Link, Proxy};
pub use redis_server::{Entry, Redis};
pub use tuning::Tuning;
pub use worker::{Event, Workers};

use crate::{Ctx, Job};

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Waits for a condition. The limit is only there to turn a hang into a failure.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(90);
    while !condition().await {
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(ms(5)).await;
    }
}

/// The application on `bus`, with these of its consumers.
pub fn build(bus: impl Bus, consumers: &[&str]) -> clove_runtime::AppBuilder<Ctx> {
    crate::app().overrides(|with| with.bus.events.set(bus)).only(consumers.iter().copied())
}

pub async fn start(bus: impl Bus, consumers: &[&str]) -> App<Ctx> {
    build(bus, consumers).start().await.unwrap()
}

/// The application with nothing subscribed, to publish with and to look at these consumers.
pub async fn producer(bus: impl Bus, consumers: &[&str]) -> App<Ctx> {
    build(bus, consumers).start_consumers(false).start().await.unwrap()
}

/// In order.
pub async fn publish(app: &App<Ctx>, channel: &str, jobs: impl IntoIterator<Item = Job>) {
    let ctx = app.ctx();
    for job in jobs {
        ctx.bus.events.publish(channel, &job).await.unwrap();
    }
}

pub async fn wait_for_state(app: &App<Ctx>, state: State) {
    eventually(&format!("{state:?}"), async || app.health().iter().all(|row| row.state == state))
        .await;
}

pub async fn wait_for_detail(app: &App<Ctx>, text: &str) {
    let shows = async || {
        app.health().iter().any(|row| row.detail.as_ref().is_some_and(|it| it.contains(text)))
    };
    eventually(&format!("health to show {text:?}"), shows).await;
}

/// Waits until the broker has nothing waiting, pending or delayed for the application.
pub async fn wait_until_settled(app: &App<Ctx>) {
    let is_settled = |row: &clove_runtime::SubscriptionStatus| {
        [row.counts.backlog, row.counts.pending, row.counts.delayed]
            .iter()
            .all(|count| count.unwrap_or(0) == 0)
    };
    eventually("the broker to be empty", async || {
        app.status().await.is_ok_and(|rows| rows.iter().all(is_settled))
    })
    .await;
}

pub async fn wait_for_dead(app: &App<Ctx>, count: u64) -> Vec<DeadLetter> {
    eventually(&format!("{count} dead letters"), async || {
        app.dead_letters().count().await.is_ok_and(|it| it >= count)
    })
    .await;
    app.dead_letters().list().await.unwrap()
}

pub fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort_unstable();
    numbers
}

/// Fails unless `text` has every one of the parts.
#[macro_export]
macro_rules! assert_contains {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains($part), "{:?} is not in:\n{text}", $part);)+
    }};
}

/// Defines an ignored test on each broker for each `async fn name(broker: Broker)` in this module.
#[macro_export]
macro_rules! on_every_broker {
    ($($test:ident,)*) => {
        $crate::on_every_broker!(@on redis Redis $($test)*);
    };
    (@on $module:ident $kind:ident $($test:ident)*) => {
        mod $module {$(
            #[tokio::test]
            #[ignore = "needs a broker: run tests/run"]
            async fn $test() {
                super::$test($crate::support::Broker::start($crate::support::Kind::$kind).await).await;
            }
        )*}
    };
}
