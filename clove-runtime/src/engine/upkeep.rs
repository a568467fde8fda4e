//! What a subscription does on a clock while it holds messages. An idle one sets no timer.

use std::time::Duration;

use tokio::time::sleep;

use super::gate::Event;
use super::ledger::Ledger;
use super::shared::Shared;
use super::source::Source;
use super::terms::Release;
use crate::error::catching;

/// A delivery is reported once it has run for this long, or for a whole lease if that is shorter.
const LONG_RUNNING: Duration = Duration::from_secs(30);
const WAIT_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn renew_leases<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    let Some(lease) = shared.terms.lease else { return };
    let mut _reported = None;
    loop {
        shared.busy().await;
        sleep(lease / 3).await;
        loop {
            let held = shared.held();
            let renewed =
                if held.is_empty() { Ok(()) } else { catching(source.renew(&held)).await };
            let Err(error) = renewed else { break };
            let problem = format!("leases could not be renewed: {error}");
            _reported = Some(shared.consumer.status.report(&problem));
            sleep((lease / 10).min(Duration::from_secs(1))).await;
        }
        _reported = None;
    }
}

/// When handlers turn slow, what was read ahead goes back, for replicas that have room.
pub(super) async fn release_long_waits<R: Clone>(shared: &Shared<R>) {
    if shared.terms.release == Release::Never {
        return;
    }
    loop {
        shared.busy().await;
        sleep(WAIT_CHECK_INTERVAL).await;
        shared.ledger.update(|ledger| {
            if let Some((oldest, since)) = ledger.waiting().oldest()
                && since.elapsed() >= shared.policy.patience(&oldest.message)
            {
                ledger.apply(Event::WaitedTooLong);
            }
        });
    }
}

/// Logs each long delivery once. Health shows it for as long as it runs.
pub(super) async fn log_long_deliveries<R: Clone>(shared: &Shared<R>) {
    let mut logged = None;
    loop {
        shared.busy().await;
        sleep(threshold(shared) / 4).await;
        let oldest = shared.ledger.read(Ledger::oldest_running);
        if let Some(description) = long_delivery(shared)
            && logged != oldest
        {
            shared.consumer.status.warn(&description);
            logged = oldest;
        }
    }
}

/// Describes the delivery that has run for too long, if there is one.
pub(super) fn long_delivery<R: Clone>(shared: &Shared<R>) -> Option<String> {
    let (since, id) = shared.ledger.read(Ledger::oldest_running)?;
    let elapsed = since.elapsed();
    let id = id.as_deref().unwrap_or("without an id");
    (elapsed >= threshold(shared))
        .then(|| format!("a handler has been running for {elapsed:.1?} on message {id:.100}"))
}

fn threshold<R>(shared: &Shared<R>) -> Duration {
    shared.terms.lease.map_or(LONG_RUNNING, |lease| lease.min(LONG_RUNNING))
}
