//! The task that runs one handler after another. A subscription has `max_in_flight` of them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Inbox;
use crate::Outcome;
use crate::adapter::Delivery;
use crate::delivery::BatchPolicy;

/// Handlers that never wait would keep their thread from their own reads and acks: tokio lets no other
/// thread take the task that was woken last.
pub(super) const BROKER_SLICE: Duration = Duration::from_micros(40);
/// With no broker to keep busy, fewer switches are quicker.
pub(super) const IN_PROCESS_SLICE: Duration = Duration::from_micros(250);

tokio::task_local!(static IN_HANDLER: ());

/// Whether the current task is running a consumer's handler.
pub fn in_handler() -> bool {
    IN_HANDLER.try_with(|()| ()).is_ok()
}

pub(super) async fn work<R: Clone>(inbox: Arc<Inbox<R>>, worker: usize, slice: Duration) {
    match inbox.consumer.batch {
        None => IN_HANDLER.scope((), run_singles(&inbox, worker, slice)).await,
        Some(policy) => IN_HANDLER.scope((), Box::pin(run_batches(&inbox, worker, policy))).await,
    }
}

async fn run_singles<R: Clone>(inbox: &Inbox<R>, slot: usize, slice: Duration) {
    loop {
        let (mut delivery, mut slice_start) = inbox
            .until(&inbox.has_work, |ledger| {
                let now = Instant::now();
                Some((ledger.start(slot, now)?, now))
            })
            .await;
        loop {
            let outcome = inbox.consumer.deliver(&delivery.message).await;
            if let Some(delay) = delay_to_keep(inbox, &outcome) {
                sleep(delay).await;
            }
            let now = Instant::now();
            let Some(next) =
                inbox.finish([(slot, delivery, outcome)], now, |ledger| ledger.start(slot, now))
            else {
                break;
            };
            delivery = next;
            if now - slice_start > slice {
                tokio::task::yield_now().await;
                slice_start = Instant::now();
            }
        }
    }
}

async fn run_batches<R: Clone>(
    inbox: &Inbox<R>,
    worker: usize,
    BatchPolicy { size, wait }: BatchPolicy,
) {
    let slots = worker * size..(worker + 1) * size;
    loop {
        let deliveries = collect(inbox, slots.clone(), wait).await;
        let outcomes = inbox
            .consumer
            .deliver_batch(deliveries.iter().map(|it| it.message.clone()).collect())
            .await;
        let delay = outcomes.iter().filter_map(|outcome| delay_to_keep(inbox, outcome)).max();
        let finished = slots
            .clone()
            .zip(deliveries)
            .zip(outcomes)
            .map(|((slot, delivery), outcome)| (slot, delivery, outcome));
        let (at_once, later): (Vec<_>, Vec<_>) =
            finished.partition(|(.., outcome)| delay_to_keep(inbox, outcome).is_none());
        inbox.finish(at_once, Instant::now(), |_| ());
        if let Some(delay) = delay {
            sleep(delay).await;
            inbox.finish(later, Instant::now(), |_| ());
        }
        tokio::task::yield_now().await;
    }
}

/// Fills the slots until they are full, the first message has waited `wait`, or there is a reason to hurry.
async fn collect<R: Clone>(
    inbox: &Inbox<R>,
    slots: Range<usize>,
    wait: Duration,
) -> Vec<Delivery<R>> {
    // Workers that collected side by side would each end up with part of a batch.
    let _turn = inbox.collecting.lock().await;
    let mut batch = Vec::new();
    let mut take_until = async |enough: usize, or_hurried: bool| {
        let taken = inbox.until(&inbox.has_work, |ledger| {
            let (now, free) = (Instant::now(), slots.start + batch.len()..slots.end);
            batch.extend(free.map_while(|slot| ledger.start(slot, now)));
            (batch.len() >= enough || (or_hurried && (ledger.closing || ledger.isolating)))
                .then_some(())
        });
        taken.await;
    };
    take_until(1, false).await;
    let _ = timeout_at(Instant::now() + wait, take_until(slots.len(), true)).await;
    batch
}

/// A `retry_after` on a bus that cannot delay is waited out here, holding the handler's place.
fn delay_to_keep<R>(inbox: &Inbox<R>, outcome: &Outcome) -> Option<Duration> {
    let Outcome::Retry { delay, .. } = *outcome else { return None };
    (!inbox.consumer.bus_delays && !delay.is_zero()).then_some(delay)
}
