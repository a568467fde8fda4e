//! The task that runs one handler after another. A subscription has `max_in_flight` of them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::delivery::Delivery;
use super::monitor::Signal;
use super::shared::Shared;
use crate::Outcome;
use crate::delivery::BatchPolicy;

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
        Some(policy) => IN_HANDLER.scope((), Box::pin(run_batches(&shared, worker, policy))).await,
    }
}

async fn run_singles<R: Clone>(shared: &Shared<R>, slot: usize) {
    loop {
        let first = shared.ledger.take(Signal::Work, |it| it.start(slot, Instant::now())).await;
        let mut next = Some(first);
        let mut slice_began = Instant::now();
        while let Some(delivery) = next {
            let outcome = shared.consumer.deliver(&delivery.message).await;
            if let Some(delay) = delay_in_process(shared, &outcome) {
                sleep(delay).await;
            }
            let now = Instant::now();
            next = shared.ledger.update(|ledger| {
                ledger.finish(slot, delivery, outcome, now);
                ledger.start(slot, now)
            });
            if now - slice_began > TIME_SLICE {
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
        let messages = deliveries.iter().map(|delivery| delivery.message.clone()).collect();
        let outcomes = shared.consumer.deliver_batch(messages).await;
        let delay = outcomes.iter().filter_map(|outcome| delay_in_process(shared, outcome)).max();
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
            let enough = if ledger.gate().hurries_batches() { 1 } else { wanted };
            (batch.len() >= enough).then_some(())
        });
        filled.await;
    };
    fill_to(1).await;
    let _ = timeout(wait, fill_to(slots.len())).await;
    batch
}

/// A `retry_after` on a bus that cannot delay is waited out here, holding the handler's place.
fn delay_in_process<R>(shared: &Shared<R>, outcome: &Outcome) -> Option<Duration> {
    let Outcome::Retry { delay, .. } = *outcome else { return None };
    (!shared.consumer.bus_delays && !delay.is_zero()).then_some(delay)
}
