//! Checks on replicas, restarts, crashes and lost connections.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::bench::{Bench, expect};
use super::replica::{numbers, sorted};
use crate::adapter::Subscription;
use crate::{Bus, Result, Retries, State};

async fn take(milliseconds: u64) -> Result<()> {
    sleep(Duration::from_millis(milliseconds)).await;
    Ok(())
}

pub(super) async fn replicas_share_a_subscription(bench: &Bench<'_, '_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let one = bench.consume(subscription, None, |_| take(50)).await?;
    let two = bench.consume(subscription, None, |_| take(50)).await?;
    bench.publish("a", 0..40).await?;
    tokio::try_join!(one.wait_for(1), two.wait_for(1))?;
    let handled = || one.seen().len() + two.seen().len();
    bench
        .eventually(|| async { expect("the number handled", handled().min(40), 40) })
        .await?;
    expect(
        "what the replicas handled",
        sorted(&[one.stop().await, two.stop().await]),
        (0..40).collect(),
    )
}

pub(super) async fn a_slow_handler_keeps_its_message(bench: &Bench<'_, '_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let slow = bench.consume(subscription, None, |_| take(3000)).await?;
    bench.publish("a", 0..1).await?;
    slow.wait_for(1).await?;
    let idle = bench.listen(subscription).await?;
    take(3000).await?;
    tokio::try_join!(slow.exactly(1), idle.exactly(0)).map(drop)
}

pub(super) async fn a_restart_loses_and_repeats_nothing(bench: &Bench<'_, '_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let first = bench.consume(subscription, None, |_| take(2)).await?;
    let stopping = async { first.wait_for(20).await.map(|()| first) };
    let (first, ()) = tokio::try_join!(stopping, bench.publish("a", 0..200))?;
    let before = first.stop().await;
    bench.publish("a", 200..210).await?;

    let after = bench
        .listen(subscription)
        .await?
        .exactly(210_usize.saturating_sub(before.len()))
        .await?;
    expect(
        "whether all were first attempts",
        after.iter().all(|seen| seen.message.attempt() == 1),
        true,
    )?;
    expect(
        "what was handled",
        sorted(&[before, after]),
        (0..210).collect(),
    )
}

pub(super) async fn a_dead_replicas_message_comes_back(bench: &Bench<'_, '_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let doomed = bench
        .consume(subscription, None, |_| std::future::pending())
        .await?;
    bench.publish("a", 0..1).await?;
    doomed.wait_for(1).await?;
    drop(doomed);
    let seen = bench.listen(subscription).await?.exactly(1).await?;
    expect("the attempt after a crash", seen[0].message.attempt(), 1)
}

pub(super) async fn early_messages_wait_for_the_first_subscriptions(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let siblings = vec![
        bench.subscription("a", "one"),
        bench.subscription("a", "two"),
    ];
    let siblings: &[Subscription] = siblings.leak();
    bench.publish("a", 0..3).await?;
    // The second starts only when the first has acked everything.
    for subscription in siblings {
        let replica = bench
            .listen(Subscription {
                siblings,
                ..*subscription
            })
            .await?;
        expect(
            "what arrived",
            sorted(&[replica.exactly(3).await?]),
            vec![0, 1, 2],
        )?;
    }
    Ok(())
}

pub(super) async fn consuming_resumes_after_an_interruption(bench: &Bench<'_, '_>) -> Result<()> {
    const LATER: u32 = 5;
    let interrupt = bench
        .suite
        .interrupt
        .as_ref()
        .ok_or("the suite has no `interrupt`")?;
    let (finish, may_finish) = watch::channel(false);
    let handle = move |_: &_| {
        let mut may_finish = may_finish.clone();
        async move { Ok(may_finish.wait_for(|may| *may).await.map(drop)?) }
    };
    let replica = bench
        .consume(bench.subscription("a", "one"), None, handle)
        .await?;
    bench.publish("a", 0..LATER).await?;
    replica.wait_for(1).await?;
    interrupt().await;
    finish.send_replace(true);

    // A bus that keeps nothing drops what is published before the replica is back.
    let publish_and_look = || async {
        bench.publish("a", LATER..LATER + 1).await?;
        expect(
            "whether a new message arrived",
            numbers(&replica.seen()).contains(&LATER),
            true,
        )
    };
    bench.eventually(publish_and_look).await?;
    if bench.publisher.bus().capabilities().retries != Retries::None {
        let nothing_is_lost = || async {
            let mut handled = sorted(&[replica.seen()]);
            handled.dedup();
            expect("what was handled", handled, (0..=LATER).collect())
        };
        bench.eventually(nothing_is_lost).await?;
    }
    bench.wait_for_state(&replica, State::Consuming).await?;
    replica.received().await?;
    replica.stop().await;
    Ok(())
}
