//! What a subscription does on a clock while it holds messages. An idle one sets no timer.

use std::time::Duration;

use tokio::time::sleep;

use super::Inbox;
use crate::adapter::Source;
use crate::error::catching;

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
            sleep((lease / 10).min(Duration::from_secs(1))).await;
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
