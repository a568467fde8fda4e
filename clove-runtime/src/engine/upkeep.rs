//! What a subscription does on a clock while it holds messages. An idle one sets no timer.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::gate::Event;
use super::ledger::Ledger;
use super::monitor::Signal;
use super::shared::Shared;
use super::source::Source;
use crate::error::catching;

/// A delivery is reported once it has run for this long, or for a whole lease if that is shorter.
const LONG_RUNNING: Duration = Duration::from_secs(30);
const WAIT_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn renew_leases<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    let Some(lease) = shared.terms.lease else {
        return;
    };
    let mut _reported = None;
    loop {
        shared.busy().await;
        sleep(lease / 3).await;
        loop {
            let held = shared.held();
            let renewed = if held.is_empty() {
                Ok(())
            } else {
                catching(source.renew(&held)).await
            };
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
    if !shared.policy.can_release() || shared.consumer.labels.subscription.exclusive {
        return;
    }
    loop {
        shared.busy().await;
        sleep(WAIT_CHECK_INTERVAL).await;
        shared.ledger.update(|ledger| {
            if let Some((oldest, since)) = ledger.waiting().oldest_ready()
                && ledger.throttle().starts_allowed() > 0
                && since.elapsed() >= shared.policy.patience(&oldest.message)
            {
                ledger.apply(Event::WaitedTooLong);
            }
        });
    }
}

/// Lets an ordered consumer's retries start when they are due.
pub(super) async fn time_retries<R: Clone>(shared: &Shared<R>) {
    let ledger = &shared.ledger;
    while shared.policy.is_ordered() {
        let due = ledger
            .wait(Signal::Phase, |ledger| ledger.waiting().next_retry())
            .await;
        let changed = ledger.wait_until(Signal::Phase, |it| it.waiting().next_retry() != Some(due));
        let _ = timeout_at(due, changed).await;
        ledger.update(|ledger| ledger.waiting_mut().make_due_retries_ready(Instant::now()));
    }
}

/// Logs a pause, a standby or an open breaker as it begins and ends.
pub(super) async fn log_holds<R: Clone>(shared: &Shared<R>) {
    let mut logged = None;
    loop {
        let changed =
            |ledger: &Ledger<R>| Some(ledger.throttle().hold()).filter(|it| *it != logged);
        logged = shared.ledger.wait(Signal::Phase, changed).await;
        shared.show_hold();
    }
}

/// Logs each long delivery once. Health shows it for as long as it runs.
pub(super) async fn log_long_deliveries<R: Clone>(shared: &Shared<R>) {
    let mut logged = None;
    loop {
        shared
            .ledger
            .wait_until(Signal::Phase, |ledger| !ledger.is_idle())
            .await;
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
    shared
        .terms
        .lease
        .map_or(LONG_RUNNING, |lease| lease.min(LONG_RUNNING))
}
