//! The task that runs one handler after another. A subscription has `max_in_flight` of them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Inbox;
use crate::Outcome;

/// Handlers that never wait would keep their thread, and their own acks, from everything else.
const TIME_SLICE: Duration = Duration::from_micros(250);

tokio::task_local!(static IN_HANDLER: ());

/// Whether the current task is running a consumer's handler.
pub fn in_handler() -> bool {
    IN_HANDLER.try_with(|()| ()).is_ok()
}

pub(super) async fn work<R: Clone>(inbox: Arc<Inbox<R>>, slot: usize) {
    IN_HANDLER.scope((), run(&inbox, slot)).await;
}

async fn run<R: Clone>(inbox: &Inbox<R>, slot: usize) {
    loop {
        let (mut delivery, mut slice_start) = inbox
            .until(&inbox.has_work, |ledger| {
                let now = Instant::now();
                Some((ledger.start(slot, now)?, now))
            })
            .await;
        loop {
            let outcome = inbox.consumer.deliver(&delivery.message).await;
            let copy = (outcome != Outcome::Ack).then_some((delivery, outcome));
            let signal = if copy.is_some() { &inbox.has_copies } else { &inbox.has_acks };
            let now = Instant::now();
            let (first_of_its_kind, next) = inbox.update(|ledger| {
                let first = if copy.is_some() {
                    ledger.new_copies.is_empty()
                } else {
                    ledger.acks.is_empty()
                };
                ledger.finish(slot, now, copy);
                (first, ledger.start(slot, now))
            });
            if first_of_its_kind {
                signal.notify_one();
            }
            let Some(next) = next else { break };
            delivery = next;
            if now - slice_start > TIME_SLICE {
                tokio::task::yield_now().await;
                slice_start = Instant::now();
            }
        }
    }
}
