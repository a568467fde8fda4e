//! Checks on an operator's pause.

use tokio::time::sleep;

use super::bench::{Bench, expect};
use super::replica::{QUIET, sorted};
use crate::{Result, State};

pub(super) async fn a_pause_and_a_resume_reach_a_running_replica(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let replica = bench.listen(subscription).await?;
    let bystander = bench.listen(bench.subscription("a", "two")).await?;
    bench.publish("a", 0..1).await?;
    replica.wait_for(1).await?;

    bench.admin()?.set_paused(&subscription, true).await?;
    bench.wait_for_state(&replica, State::Paused).await?;
    bench.publish("a", 1..5).await?;
    bystander.exactly(5).await?;
    expect(
        "the number handled by the end of the pause",
        replica.seen().len(),
        1,
    )?;

    bench.admin()?.set_paused(&subscription, false).await?;
    expect(
        "what was handled",
        sorted(&[replica.exactly(5).await?]),
        (0..5).collect(),
    )
}

/// The pause comes before the subscription exists, and lasts through a time with no replica.
pub(super) async fn a_new_replica_starts_paused(bench: &Bench<'_, '_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    bench.admin()?.set_paused(&subscription, true).await?;
    let first = bench.listen(subscription).await?;
    bench.wait_for_state(&first, State::Paused).await?;
    first.stop().await;

    let subscribed = bench.subscribe(subscription).await?;
    bench.publish("a", 0..5).await?;
    let second = subscribed.start(None, |_| async { Ok(()) });
    bench.wait_for_state(&second, State::Paused).await?;
    sleep(QUIET).await;
    expect(
        "the number handled by the end of the pause",
        second.seen().len(),
        0,
    )?;

    bench.admin()?.set_paused(&subscription, false).await?;
    expect(
        "what was handled",
        sorted(&[second.exactly(5).await?]),
        (0..5).collect(),
    )
}
