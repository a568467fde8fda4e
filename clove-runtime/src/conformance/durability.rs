//! Checks on replicas, restarts and crashes. A bus that lives in its process skips the last two.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::probe::{Bench, Seen, expect, numbers};
use crate::Result;

fn sorted(replicas: [Vec<Seen>; 2]) -> Vec<u32> {
    let mut all = numbers(&replicas.concat());
    all.sort_unstable();
    all
}

async fn take(milliseconds: u64) -> Result<()> {
    sleep(Duration::from_millis(milliseconds)).await;
    Ok(())
}

pub(super) async fn replicas_share_a_subscription(bench: &Bench<'_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let one = bench.consume(subscription, None, |_| take(50)).await?;
    let two = bench.consume(subscription, None, |_| take(50)).await?;
    bench.publish("a", 0..40).await?;
    tokio::try_join!(one.wait_for(1), two.wait_for(1))?;
    let deadline = Instant::now() + bench.patience;
    while one.seen().len() + two.seen().len() < 40 && Instant::now() < deadline {
        take(20).await?;
    }
    expect(
        "what the replicas handled",
        sorted([one.stop().await, two.stop().await]),
        (0..40).collect(),
    )
}

pub(super) async fn a_slow_handler_keeps_its_message(bench: &Bench<'_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let slow = bench.consume(subscription, None, |_| take(3000)).await?;
    bench.publish("a", 0..1).await?;
    slow.wait_for(1).await?;
    let idle = bench.listen(subscription).await?;
    take(3000).await?;
    tokio::try_join!(slow.exactly(1), idle.exactly(0)).map(drop)
}

pub(super) async fn a_restart_loses_and_repeats_nothing(bench: &Bench<'_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let first = bench.consume(subscription, None, |_| take(2)).await?;
    if first.is_in_process() {
        return Ok(());
    }
    let stopping = async { first.wait_for(20).await.map(|()| first) };
    let (first, ()) = tokio::try_join!(stopping, bench.publish("a", 0..200))?;
    let before = first.stop().await;
    bench.publish("a", 200..210).await?;

    let after =
        bench.listen(subscription).await?.exactly(210_usize.saturating_sub(before.len())).await?;
    expect(
        "whether all were first attempts",
        after.iter().all(|seen| seen.message.attempt() == 1),
        true,
    )?;
    expect("what was handled", sorted([before, after]), (0..210).collect())
}

pub(super) async fn a_dead_replicas_message_comes_back(bench: &Bench<'_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let doomed = bench.consume(subscription, None, |_| std::future::pending()).await?;
    if doomed.is_in_process() {
        return Ok(());
    }
    bench.publish("a", 0..1).await?;
    doomed.wait_for(1).await?;
    drop(doomed);
    let seen = bench.listen(subscription).await?.exactly(1).await?;
    expect("the attempt after a crash", seen[0].message.attempt(), 1)
}
