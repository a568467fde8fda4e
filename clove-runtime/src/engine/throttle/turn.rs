//! One active replica: the one that holds the subscription's lock has the *turn*, and the others are
//! on standby.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::engine::gate::Demand;
use crate::engine::ledger::Ledger;
use crate::engine::monitor::Signal;
use crate::engine::shared::Shared;
use crate::engine::source::Source;
use crate::error::catching;

const TRY_INTERVAL: Duration = Duration::from_millis(250);
/// A source on a bus without pauses reports none.
const PAUSE_REPORT_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::engine) enum Turn {
    /// All replicas consume at once.
    #[default]
    Shared,
    Standby,
    /// With when the lock lapses, unless it is renewed.
    Active(Option<Instant>),
}

impl Turn {
    /// A process that was frozen must notice before it starts a handler.
    pub(in crate::engine) fn has_lapsed(self, now: Instant) -> bool {
        matches!(self, Self::Active(Some(until)) if until <= now)
    }
}

/// Takes the turn whenever it is free, and keeps it for as long as it can.
pub(in crate::engine) async fn take_turns<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    if !shared.consumer.labels.subscription.exclusive {
        return;
    }
    let ledger = &shared.ledger;
    // A turn begins with the quarantine, which must not run if the subscription is paused.
    let _ = timeout(PAUSE_REPORT_TIME, shared.pause_reported.notified()).await;
    loop {
        let began = Instant::now();
        let until = tokio::select! {
            biased;
            () = ledger.wait_until(Signal::Phase, |it| it.demand() == Demand::Stopping) => return,
            until = acquire(source, shared) => until,
        };
        ledger.update(|ledger| {
            ledger.begin_turn(until);
            // Another replica has been active, and may have only just used its permit.
            if let Some(permits) = &mut ledger.throttle_mut().permits
                && began.elapsed() >= TRY_INTERVAL
            {
                permits.forfeit();
            }
        });
        // The lock is kept while handlers finish, or the next replica would run beside them.
        let wound_down = async {
            ledger
                .wait_until(Signal::Phase, |it| it.throttle().turn == Turn::Standby)
                .await;
            ledger.wait_until(Signal::Any, Ledger::is_settled).await;
        };
        let kept = async {
            keep(source, shared, until).await;
            ledger.update(Ledger::end_turn);
            std::future::pending().await
        };
        tokio::select! {
            () = wound_down => unlock(source, shared).await,
            never = kept => never,
        }
        // Whatever ended this turn may go on, so another replica gets the first try.
        sleep(TRY_INTERVAL * 2).await;
    }
}

/// Returns when the lock lapses.
async fn acquire<S: Source>(source: &S, shared: &Shared<S::Receipt>) -> Option<Instant> {
    loop {
        let asked_at = Instant::now();
        let _reported = match catching(source.lock()).await {
            Ok(true) => return shared.terms.lock_lease.map(|lease| asked_at + lease),
            Ok(false) => None,
            Err(error) => Some(
                shared
                    .consumer
                    .status
                    .report(&format!("the lock cannot be taken: {error}")),
            ),
        };
        sleep(TRY_INTERVAL).await;
    }
}

/// Renews the lock. Returns once it is lost.
async fn keep<S: Source>(source: &S, shared: &Shared<S::Receipt>, until: Option<Instant>) {
    let Some((lease, mut until)) = shared.terms.lock_lease.zip(until) else {
        return std::future::pending().await;
    };
    let mut wait = lease / 3;
    loop {
        sleep(wait).await;
        let asked_at = Instant::now();
        match timeout_at(until, catching(source.lock())).await {
            Ok(Ok(true)) if asked_at < until => {
                until = asked_at + lease;
                shared.ledger.update(|ledger| ledger.extend_turn(until));
                wait = lease / 3;
            }
            Ok(Err(_)) if Instant::now() < until => wait = lease / 10,
            _ => return,
        }
    }
}

pub(in crate::engine) async fn unlock<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    if let Err(error) = catching(source.unlock()).await {
        shared
            .consumer
            .status
            .warn(&format!("the lock is left to lapse: {error}"));
    }
}
