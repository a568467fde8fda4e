//! What the tests share.

mod tuning;
mod worker;

use clove_runtime::{App, BoxBus, Bus, DeadLetter, State};
pub use clove_test_support::*;
use futures_util::StreamExt;
pub use tuning::Tuning;
pub use worker::{Event, Workers};

use crate::{Ctx, Job};

pub async fn connect(broker: &Broker) -> BoxBus {
    Tuning::default().connect(&broker.url()).await.unwrap()
}

/// The application on `bus`, with these of its consumers.
pub fn build(bus: impl Bus, consumers: &[&str]) -> clove_runtime::AppBuilder<Ctx> {
    crate::app()
        .overrides(|with| with.bus.events.set(bus))
        .only(consumers.iter().copied())
}

pub async fn start(bus: impl Bus, consumers: &[&str]) -> App<Ctx> {
    build(bus, consumers).start().await.unwrap()
}

/// The application with nothing subscribed, to publish with and to look at these consumers.
pub async fn producer(bus: impl Bus, consumers: &[&str]) -> App<Ctx> {
    build(bus, consumers)
        .start_consumers(false)
        .start()
        .await
        .unwrap()
}

/// In order.
pub async fn publish(app: &App<Ctx>, channel: &str, jobs: impl IntoIterator<Item = Job>) {
    let ctx = app.ctx();
    for job in jobs {
        ctx.bus.events.publish(channel, &job).await.unwrap();
    }
}

/// In order, each with the key `n % keys`.
pub async fn publish_keyed(
    app: &App<Ctx>,
    channel: &str,
    keys: u32,
    jobs: impl IntoIterator<Item = Job>,
) {
    let ctx = app.ctx();
    for job in jobs {
        ctx.bus
            .events
            .publish(channel, &job)
            .key((job.n % keys).to_string())
            .await
            .unwrap();
    }
}

/// Fails if, among these starts of handlers, one comes after a later one of its key `n % keys`.
pub fn assert_in_order(keys: u32, starts: impl IntoIterator<Item = u32>) {
    let mut latest = vec![0; keys as usize];
    for n in starts {
        let before = std::mem::replace(&mut latest[(n % keys) as usize], n);
        assert!(before <= n, "job {n} started after job {before}");
    }
}

/// Side by side, and so in no set order.
pub async fn publish_all(app: &App<Ctx>, channel: &str, jobs: impl IntoIterator<Item = Job>) {
    let ctx = app.ctx();
    let publish = async |job| ctx.bus.events.publish(channel, &job).await.unwrap();
    futures_util::stream::iter(jobs)
        .for_each_concurrent(64, publish)
        .await;
}

pub async fn wait_for_state(app: &App<Ctx>, state: State) {
    eventually(&format!("{state:?}"), async || {
        app.health().iter().all(|row| row.state == state)
    })
    .await;
}

pub async fn wait_for_detail(app: &App<Ctx>, text: &str) {
    let shows = async || {
        app.health()
            .iter()
            .any(|row| row.detail.as_ref().is_some_and(|it| it.contains(text)))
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
        app.status()
            .await
            .is_ok_and(|rows| rows.iter().all(is_settled))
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

/// One of each verdict, numbered from `first`, with publishes repeated until they are confirmed.
pub async fn works(app: &App<Ctx>, channel: &str, first: u32) {
    let dead = app.dead_letters().count().await.unwrap_or(0);
    for job in [
        Job::new(first),
        Job::new(first + 1).failing(1),
        Job::new(first + 2).rejecting(),
    ] {
        eventually("a publish", async || {
            app.ctx().bus.events.publish(channel, &job).await.is_ok()
        })
        .await;
    }
    app.ctx().journal.wait_for_success(first).await;
    app.ctx().journal.wait_for_success(first + 1).await;
    wait_for_dead(app, dead + 1).await;
    wait_until_settled(app).await;
    wait_for_state(app, State::Consuming).await;
}

pub fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort_unstable();
    numbers
}

pub fn distinct(numbers: Vec<u32>) -> Vec<u32> {
    let mut numbers = sorted(numbers);
    numbers.dedup();
    numbers
}

/// Defines an ignored test on each broker for each `async fn name(broker: Broker)` in this module.
#[macro_export]
macro_rules! on_every_broker {
    ($($test:ident,)*) => {
        $crate::on_every_broker!(@on redis Redis $($test)*);
        $crate::on_every_broker!(@on rabbit Rabbit $($test)*);
        $crate::on_every_broker!(@on nats Nats $($test)*);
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
