//! The task that runs one handler after another. A subscription has `max_in_flight` of them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::delivery::Delivery;
use super::monitor::Signal;
use super::shared::Shared;
use crate::Outcome;
use crate::delivery::{BatchPolicy, CallResult};
use crate::retry::Retries;

/// How long a worker runs handlers that never wait before it yields. A task that it wakes goes into
/// its thread's LIFO slot, from which tokio lets no other thread steal.
const TIME_SLICE: Duration = Duration::from_micros(250);

tokio::task_local!(static IN_HANDLER: ());

/// Whether the current task is running a consumer's handler.
pub fn in_handler() -> bool {
    IN_HANDLER.try_with(|()| ()).is_ok()
}

pub(super) async fn work<R: Clone>(shared: Arc<Shared<R>>, worker: usize) {
    match shared.consumer.batch {
        None => IN_HANDLER.scope((), run_singles(&shared, worker)).await,
        Some(policy) => {
            IN_HANDLER
                .scope((), Box::pin(run_batches(&shared, worker, policy)))
                .await
        }
    }
}

async fn run_singles<R: Clone>(shared: &Shared<R>, slot: usize) {
    loop {
        let mut began = Instant::now();
        let first = shared.ledger.take(Signal::Work, |ledger| {
            began = Instant::now();
            ledger.start(slot, began)
        });
        let mut next = Some(first.await);
        let mut slice_began = began;
        while let Some(delivery) = next {
            let messages = std::slice::from_ref(&delivery.message);
            let is_excused = |result: CallResult| shared.observe(result, messages, began);
            let outcome = shared.consumer.deliver(&delivery.message, is_excused).await;
            if let Some(delay) = delay_in_process(shared, &outcome) {
                sleep(delay).await;
            }
            began = Instant::now();
            next = shared.ledger.update(|ledger| {
                ledger.finish(slot, delivery, outcome, began);
                ledger.start(slot, began)
            });
            if began - slice_began > TIME_SLICE {
                tokio::task::yield_now().await;
                slice_began = Instant::now();
            }
        }
    }
}

async fn run_batches<R: Clone>(shared: &Shared<R>, worker: usize, policy: BatchPolicy) {
    let slots = worker * policy.size..(worker + 1) * policy.size;
    let finish = |finished: Vec<(usize, (Delivery<R>, Outcome))>| {
        let now = Instant::now();
        shared.ledger.update(|ledger| {
            for (slot, (delivery, outcome)) in finished {
                ledger.finish(slot, delivery, outcome, now);
            }
        });
    };
    loop {
        let deliveries = collect(shared, slots.clone(), policy.wait).await;
        if deliveries.is_empty() {
            continue;
        }
        let messages: Vec<_> = deliveries
            .iter()
            .map(|delivery| delivery.message.clone())
            .collect();
        let began = Instant::now();
        let is_excused = |result: CallResult| shared.observe(result, &messages, began);
        let outcomes = shared.consumer.deliver_batch(&messages, is_excused).await;
        let delay = outcomes
            .iter()
            .filter_map(|outcome| delay_in_process(shared, outcome))
            .max();
        let (at_once, later) = slots
            .clone()
            .zip(deliveries.into_iter().zip(outcomes))
            .partition(|(_, (_, outcome))| delay_in_process(shared, outcome).is_none());
        finish(at_once);
        if let Some(delay) = delay {
            sleep(delay).await;
            finish(later);
        }
        tokio::task::yield_now().await;
    }
}

/// Fills the slots until they are full, the first message has waited `wait`, or the gate says to hurry.
async fn collect<R: Clone>(
    shared: &Shared<R>,
    slots: Range<usize>,
    wait: Duration,
) -> Vec<Delivery<R>> {
    // Workers that collected side by side would each end up with part of a batch.
    let _collecting = shared.collecting.lock().await;
    let mut batch = Vec::new();
    let mut fill_to = async |wanted: usize| {
        let filled = shared.ledger.take(Signal::Work, |ledger| {
            let now = Instant::now();
            let free = slots.start + batch.len()..slots.end;
            batch.extend(free.map_while(|slot| ledger.start(slot, now)));
            // Messages that are behind their keys cannot join this batch, and are waiting for it.
            let is_hurried = ledger.gate().hurries_batches() || ledger.waiting().held_back() > 0;
            let enough = if is_hurried { 1 } else { wanted };
            (batch.len() >= enough).then_some(())
        });
        filled.await;
    };
    fill_to(1).await;
    let _ = timeout(wait, fill_to(slots.len())).await;
    shared
        .ledger
        .update(|ledger| ledger.recall_if_suspended(slots, &mut batch));
    batch
}

/// A `retry_after` on a bus that cannot delay is waited out here, holding the handler's place.
fn delay_in_process<R>(shared: &Shared<R>, outcome: &Outcome) -> Option<Duration> {
    let Outcome::Retry { delay, .. } = *outcome else {
        return None;
    };
    let waits_here = shared.consumer.retries != Retries::Delayed && !shared.policy.is_ordered();
    (waits_here && !delay.is_zero()).then_some(delay)
}
