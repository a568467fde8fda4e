//! The adapter's way into the engine, and the signals between the engine's tasks.

use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::ledger::{CopyKind, Ledger};
use crate::adapter::{Delivery, Trouble};
use crate::delivery::Consumer;
use crate::{Outcome, State, text};

/// Where a [`Source`](crate::adapter::Source) puts what it reads.
pub struct Inbox<R> {
    pub(super) consumer: Arc<Consumer>,
    pub(super) ledger: Mutex<Ledger<R>>,
    pub(super) has_work: Notify,
    pub(super) has_acks: Notify,
    pub(super) has_copies: Notify,
    pub(super) has_suspect: Notify,
    has_room: Notify,
    /// The ledger went from empty to not, or back.
    pub(super) turned: Notify,
    /// Held by the worker that is filling a batch.
    pub(super) collecting: tokio::sync::Mutex<()>,
}

impl<R: Clone> Inbox<R> {
    /// Waits until more messages are wanted, and says how many. `requested` is how many the source
    /// has asked the broker for and not yet pushed. Safe to cancel.
    ///
    /// The answer follows the handlers' speed and the messages' size: about 20 ms of work, and at
    /// most 2,048 messages or 4 MiB beyond those that can start at once.
    pub async fn room(&self, requested: usize) -> usize {
        self.until(&self.has_room, |ledger| {
            let room = ledger.room(requested);
            if room == 0 {
                ledger.room_wanted =
                    Some(ledger.room_wanted.map_or(requested, |other| other.min(requested)));
            }
            (room > 0).then_some(room)
        })
        .await
    }

    /// Queues messages for the handlers, which start them in this order.
    pub fn push(&self, deliveries: impl IntoIterator<Item = Delivery<R>>) {
        let startable = self
            .update(|ledger| ledger.receive(deliveries).min(ledger.slots.len() - ledger.running));
        (0..startable.min(self.consumer.subscription.max_in_flight))
            .for_each(|_| self.has_work.notify_one());
    }

    /// Dead-letters a message that no handler should see.
    pub fn reject(&self, delivery: Delivery<R>, reason: &str, failures: u32) {
        let reason = text::bounded(reason);
        self.consumer.record(
            &delivery.message,
            &Outcome::Reject { reason: reason.clone(), failures },
            None,
        );
        self.update(|ledger| ledger.add_copy(delivery, CopyKind::Dead { reason, failures }));
        self.has_copies.notify_one();
    }

    /// Has [`Source::set_aside`](crate::adapter::Source::set_aside) move a suspect out of the way, and
    /// then has it run alone.
    pub fn set_aside(&self, delivery: Delivery<R>) {
        self.update(|ledger| ledger.add_copy(delivery, CopyKind::Suspect));
        self.has_copies.notify_one();
    }

    /// Asks Clove to pause the source and call [`Source::read_suspect`](crate::adapter::Source::read_suspect).
    pub fn found_suspect(&self) {
        self.has_suspect.notify_one();
    }

    /// The most messages that should be unsettled at once, for a broker that pushes up to a limit.
    pub fn window(&self) -> usize {
        self.ledger.lock().window()
    }

    /// Every message that was pushed and is not yet settled.
    pub fn held(&self) -> Vec<R> {
        self.ledger.lock().receipts()
    }

    /// How many messages wait for a handler, and their bytes: for a source that cannot hold the
    /// broker back, and must drop what does not fit.
    pub fn waiting(&self) -> (usize, usize) {
        let ledger = self.ledger.lock();
        (ledger.waiting.len(), ledger.waiting_bytes)
    }

    /// Waits until every message that was pushed is settled.
    pub async fn idle(&self) {
        self.until(&self.turned, |ledger| ledger.is_empty().then_some(())).await;
    }

    /// Reports that the broker answers, and that messages can arrive.
    pub fn connected(&self) {
        if self.consumer.status.set(State::Consuming, None) == State::Reconnecting {
            tracing::info!(
                bus = self.consumer.bus,
                consumer = self.consumer.name,
                "consuming again"
            );
        }
    }

    /// Counts messages that the source had to drop, for the metrics.
    pub fn count_dropped(&self, count: usize) {
        self.consumer.meters.dropped(count);
    }

    /// Logs a problem that does not stop reading, at a bounded rate, and shows it in health.
    pub fn report(&self, problem: &str) -> Trouble {
        self.consumer.status.warn(problem);
        self.consumer.status.show(problem)
    }

    pub(super) fn new(consumer: Arc<Consumer>) -> Self {
        Self {
            ledger: Mutex::new(Ledger::new(
                consumer.subscription.max_in_flight * consumer.batch.map_or(1, |batch| batch.size),
            )),
            consumer,
            has_work: Notify::new(),
            has_acks: Notify::new(),
            has_copies: Notify::new(),
            has_suspect: Notify::new(),
            has_room: Notify::new(),
            turned: Notify::new(),
            collecting: ().into(),
        }
    }

    /// Frees these slots and passes on their verdicts. `then` runs under the same lock.
    pub(super) fn finish<T>(
        &self,
        finished: impl IntoIterator<Item = (usize, Delivery<R>, Outcome)>,
        now: Instant,
        then: impl FnOnce(&mut Ledger<R>) -> T,
    ) -> T {
        let (first_ack, first_copy, result) = self.update(|ledger| {
            let (had_acks, had_copies) = (!ledger.acks.is_empty(), !ledger.new_copies.is_empty());
            for (slot, delivery, outcome) in finished {
                ledger.finish(slot, now, CopyKind::of(outcome).map(|kind| (delivery, kind)));
            }
            (
                !had_acks && !ledger.acks.is_empty(),
                !had_copies && !ledger.new_copies.is_empty(),
                then(ledger),
            )
        });
        if first_ack {
            self.has_acks.notify_one();
        }
        if first_copy {
            self.has_copies.notify_one();
        }
        result
    }

    /// Changes the ledger, and wakes whoever waits for room or for it to empty or fill.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Ledger<R>) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let was_empty = ledger.is_empty();
        let result = change(&mut ledger);
        let turned = was_empty != ledger.is_empty();
        let has_room = ledger.room_wanted.is_some_and(|requested| ledger.room(requested) > 0);
        if has_room {
            ledger.room_wanted = None;
        }
        drop(ledger);
        if has_room {
            self.has_room.notify_waiters();
        }
        if turned {
            self.turned.notify_waiters();
        }
        result
    }

    /// Waits until `check` gives a value, asking again at each `signal`.
    pub(super) async fn until<T>(
        &self,
        signal: &Notify,
        mut check: impl FnMut(&mut Ledger<R>) -> Option<T>,
    ) -> T {
        loop {
            let mut signalled = pin!(signal.notified());
            signalled.as_mut().enable();
            if let Some(value) = check(&mut self.ledger.lock()) {
                return value;
            }
            signalled.await;
        }
    }

    pub(super) async fn busy(&self) {
        self.until(&self.turned, |ledger| (!ledger.is_empty()).then_some(())).await;
    }
}
