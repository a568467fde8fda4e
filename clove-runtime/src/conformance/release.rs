//! Checks on messages that were read ahead, and that no handler has started.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::bench::{Bench, expect};
use super::replica::{QUIET, Replica, Seen, numbers, sorted};
use crate::Result;
use crate::adapter::Release;

/// Clove reads ahead by at most as many as it has handled, so some messages stay on the broker.
const MESSAGES: u32 = 150;
const BEFORE_THE_STALL: u32 = 60;
/// Well over the time that Clove lets a message wait before it pauses the source and releases it.
const LONG_STALL: Duration = Duration::from_secs(3);

/// A replica that was quick, and so has read ahead, and whose handler is now stuck.
struct Stalled {
    replica: Replica,
    /// How many handlers may finish.
    allowed: watch::Sender<u32>,
}

impl Stalled {
    async fn start(bench: &Bench<'_, '_>) -> Result<Self> {
        let (allowed, watched) = watch::channel(BEFORE_THE_STALL);
        let started = AtomicU32::new(0);
        let handle = move |_: &_| {
            let earlier = started.fetch_add(1, Ordering::Relaxed);
            let mut allowed = watched.clone();
            async move {
                Ok(allowed
                    .wait_for(|allowed| earlier < *allowed)
                    .await
                    .map(drop)?)
            }
        };
        let subscribed = bench.subscribe(bench.subscription("a", "one")).await?;
        bench.publish("a", 0..MESSAGES).await?;
        let replica = subscribed.start(None, handle);
        replica.wait_for(BEFORE_THE_STALL as usize + 1).await?;
        sleep(QUIET).await;
        Ok(Self { replica, allowed })
    }

    fn resume(&self) {
        self.allowed.send_replace(u32::MAX);
    }

    /// Fails if nothing was released, since the check would then prove nothing.
    async fn stop(self) -> Result<Vec<Seen>> {
        self.replica.stop_intake();
        self.resume();
        let received = self.replica.received().await?;
        let seen = self.replica.stop().await;
        expect(
            "whether anything was read ahead and released",
            received > seen.len() as u64,
            true,
        )?;
        Ok(seen)
    }
}

/// Starts another replica, for the messages that are not among `before`.
async fn handle_the_rest(bench: &Bench<'_, '_>, before: &[Seen]) -> Result<Vec<Seen>> {
    let successor = bench.listen(bench.subscription("a", "one")).await?;
    successor
        .exactly((MESSAGES as usize).saturating_sub(before.len()))
        .await
}

pub(super) async fn a_release_loses_nothing_and_counts_as_declared(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let stalled = Stalled::start(bench).await?;
    let release = stalled.replica.terms.release;
    let before = stalled.stop().await?;
    let after = handle_the_rest(bench, &before).await?;
    for Seen { message, .. } in &after {
        expect("the attempt after a release", message.attempt(), 1)?;
        if release == Release::Free {
            expect(
                "the delivery count after a free release",
                message.deliveries(),
                1,
            )?;
        }
    }
    expect(
        "what was handled",
        sorted(&[before, after]),
        (0..MESSAGES).collect(),
    )
}

/// A message that had to wait for its lease to run out would be overtaken by those on the broker.
pub(super) async fn released_messages_come_back_at_once_and_in_order(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let before = Stalled::start(bench).await?.stop().await?;
    let after = handle_the_rest(bench, &before).await?;
    expect(
        "the order",
        numbers(&[before, after].concat()),
        (0..MESSAGES).collect(),
    )
}

pub(super) async fn a_pause_keeps_the_read_alive_and_loses_nothing(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let stalled = Stalled::start(bench).await?;
    let before = stalled.replica.health();
    sleep(LONG_STALL).await;
    stalled.resume();
    stalled.replica.wait_for(MESSAGES as usize).await?;

    // The state changes whenever `read` returns.
    let after = stalled.replica.health();
    expect(
        "the state and its start",
        (after.state, after.since),
        (before.state, before.since),
    )?;
    let seen = stalled.stop().await?;
    if bench.is_fifo() {
        expect("the order", numbers(&seen), (0..MESSAGES).collect())?;
    }
    expect("what was handled", sorted(&[seen]), (0..MESSAGES).collect())
}

/// A broker that gives the newcomer what the first has read ahead must revoke it from the first.
pub(super) async fn a_replica_that_joins_repeats_nothing(bench: &Bench<'_, '_>) -> Result<()> {
    let first = Stalled::start(bench).await?;
    let second = bench.listen(bench.subscription("a", "one")).await?;
    sleep(QUIET / 2).await;
    first.resume();
    let all_are_handled = || async {
        let mut handled = sorted(&[first.replica.seen(), second.seen()]);
        handled.dedup();
        expect("the number handled", handled.len(), MESSAGES as usize)
    };
    bench.eventually(all_are_handled).await?;
    sleep(QUIET).await;
    let seen = [first.replica.stop().await, second.stop().await];
    expect("what was handled", sorted(&seen), (0..MESSAGES).collect())
}
