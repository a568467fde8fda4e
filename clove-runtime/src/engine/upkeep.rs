//! What a subscription does on a clock while it holds messages. An idle one sets no timer.

use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Inbox, settle};
use crate::adapter::Source;
use crate::error::catching;

/// How long a message may wait for a handler here before another replica gets the chance.
const PATIENCE: Duration = Duration::from_secs(1);
/// A delivery is reported once it has run for this long, or for a whole lease if that is shorter.
const LONG_RUNNING: Duration = Duration::from_secs(30);

pub(super) async fn renew_leases<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    let Some(lease) = source.lease() else { return };
    let mut _shown = None;
    loop {
        inbox.busy().await;
        sleep(lease / 3).await;
        loop {
            let held = inbox.held();
            let renewed =
                if held.is_empty() { Ok(()) } else { catching(source.renew(&held)).await };
            _shown = renewed
                .err()
                .map(|error| inbox.report(&format!("leases could not be renewed: {error}")));
            if _shown.is_none() {
                break;
            }
            sleep((lease / 10).min(PATIENCE)).await;
        }
    }
}

/// Hands back what has waited too long, and everything that waits once intake stops.
pub(super) async fn hand_back<S: Source>(
    source: &S,
    inbox: &Inbox<S::Receipt>,
    stop: &CancellationToken,
) {
    if source.lease().is_none() {
        return;
    }
    loop {
        let tick = async {
            inbox.busy().await;
            sleep(PATIENCE / 4).await;
        };
        let stopping = stop.run_until_cancelled(tick).await.is_none();
        let receipts = inbox.update(|ledger| {
            ledger.give_up_waiting(if stopping { Duration::ZERO } else { PATIENCE });
            ledger.releases.clone()
        });
        if !receipts.is_empty() {
            settle::persist(inbox, "a hand-back", || source.release(&receipts)).await;
            inbox.update(|ledger| drop(ledger.releases.drain(..receipts.len())));
        }
        if stopping {
            return;
        }
    }
}

pub(super) async fn report_long_deliveries<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    let threshold = threshold(source);
    let mut logged = None;
    loop {
        inbox.busy().await;
        sleep(threshold / 4).await;
        let oldest = inbox.ledger.lock().oldest_running();
        if let Some((since, id)) = oldest.filter(|(since, _)| since.elapsed() >= threshold) {
            // Once for each delivery. Health shows it for as long as it runs.
            if logged.replace(since) != Some(since) {
                inbox.consumer.status.warn(&describe_long(since.elapsed(), id.as_deref()));
            }
        }
    }
}

/// For health: the delivery that has run for too long, if there is one.
pub(super) fn long_delivery<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) -> Option<String> {
    let (since, id) = inbox.ledger.lock().oldest_running()?;
    (since.elapsed() >= threshold(source)).then(|| describe_long(since.elapsed(), id.as_deref()))
}

fn threshold(source: &impl Source) -> Duration {
    source.lease().map_or(LONG_RUNNING, |lease| lease.min(LONG_RUNNING))
}

fn describe_long(elapsed: Duration, id: Option<&str>) -> String {
    format!(
        "a handler has been running for {elapsed:.1?} on message {:.100}",
        id.unwrap_or("without an id")
    )
}
