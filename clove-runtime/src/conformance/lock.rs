//! Checks on the lock that makes one replica the active one.

use std::time::Duration;

use tokio::time::sleep;

use super::bench::{Bench, expect};
use super::replica::{Replica, sorted};
use crate::adapter::Subscription;
use crate::{Result, State};

/// Longer than the lease that the suite asks for, so that the lock has to be renewed.
const LONG_TURN: Duration = Duration::from_secs(3);

/// A replica that has handled message 0, and one that came later.
async fn active_and_standby(bench: &Bench<'_, '_>) -> Result<(Replica, Replica)> {
    let subscription = Subscription {
        exclusive: true,
        ..bench.subscription("a", "one")
    };
    let active = bench.listen(subscription).await?;
    bench.publish("a", 0..1).await?;
    active.wait_for(1).await?;
    active.received().await?;
    Ok((active, bench.listen(subscription).await?))
}

pub(super) async fn one_replica_holds_the_lock_at_a_time(bench: &Bench<'_, '_>) -> Result<()> {
    let (active, standby) = active_and_standby(bench).await?;
    for number in 1..20 {
        sleep(LONG_TURN / 20).await;
        bench.publish("a", number..number + 1).await?;
    }
    expect("the number handled on standby", standby.seen().len(), 0)?;
    bench.wait_for_state(&standby, State::Standby).await?;
    active.exactly(20).await?;

    bench.publish("a", 20..25).await?;
    expect(
        "what the second handled",
        sorted(&[standby.exactly(5).await?]),
        (20..25).collect(),
    )
}

pub(super) async fn a_dead_replicas_lock_is_freed(bench: &Bench<'_, '_>) -> Result<()> {
    let (doomed, standby) = active_and_standby(bench).await?;
    drop(doomed);
    bench.publish("a", 1..2).await?;
    // A crash may repeat messages, so the deliveries are not counted.
    standby.wait_for_number(1).await?;
    standby.stop().await;
    Ok(())
}
