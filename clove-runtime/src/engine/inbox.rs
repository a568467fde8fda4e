//! An adapter's way into the engine.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::delivery::Delivery;
use super::gate::Demand;
use super::ledger::Ledger;
use super::monitor::Signal;
use super::shared::Shared;
use super::write::Write;
use crate::health::HealthGuard;

/// Where a source learns how many messages are wanted, and puts what it reads.
///
/// A source that pulls waits for [`room`](Self::room) before each request. If the broker can send
/// messages later, to a request that is still open or to a push consumer, the source also holds a
/// [`Fetch`] for that long.
pub struct Inbox<R>(pub(super) Arc<Shared<R>>);

impl<R: Clone> Inbox<R> {
    /// What the engine wants now.
    pub fn demand(&self) -> Demand {
        self.0.ledger.read(Ledger::demand)
    }

    /// Waits until more messages are wanted, and says how many. `requested` is how many the source
    /// has asked the broker for and not yet pushed. Safe to cancel.
    ///
    /// The answer follows the handlers' speed and the messages' size: about 20 ms of work, and at
    /// most 2,048 messages or 4 MiB beyond those that can start at once.
    pub async fn room(&self, requested: usize) -> usize {
        let room = |ledger: &Ledger<R>| Some(ledger.room(requested)).filter(|room| *room > 0);
        self.0.ledger.wait(Signal::Room(requested), room).await
    }

    /// Waits until the demand is open. The source may then have the broker send messages, until it
    /// drops the result. Safe to cancel.
    pub async fn fetch(&self) -> Fetch<'_, R> {
        let begin = |ledger: &mut Ledger<R>| ledger.gate().is_open().then(|| ledger.begin_fetch());
        self.0.ledger.take(Signal::Phase, begin).await;
        Fetch(&self.0)
    }

    /// Queues messages for the handlers, which start them in this order. It takes them whatever the
    /// demand is.
    pub fn push(&self, deliveries: impl IntoIterator<Item = Delivery<R>>) {
        let deliveries = Vec::from_iter(deliveries);
        let now = Instant::now();
        self.0
            .ledger
            .update(|ledger| ledger.receive(deliveries, now));
    }

    /// For a message that was published with a delay, and has arrived with `remaining` still to go by
    /// the broker's clock. Clove passes it to the source's `retry`, and no handler sees it yet.
    pub fn postpone(&self, delivery: Delivery<R>, remaining: Duration) {
        let headers = Box::new(delivery.message.headers().clone());
        let write = Write::Retry {
            delivery,
            delay: remaining,
            headers,
        };
        self.0
            .ledger
            .update(|ledger| ledger.unsettled_mut().add(write, None));
    }

    /// Reports whether an operator has paused the subscription: before the first fetch of each `read`,
    /// and within a few seconds of a change.
    pub fn set_paused(&self, is_paused: bool) {
        self.0.set_paused(is_paused);
    }

    /// Dead-letters a message that the source cannot make sense of.
    pub fn reject(&self, delivery: Delivery<R>, reason: &str) {
        self.0.reject(delivery, reason, 0);
    }

    /// Reports that the broker has taken back the messages for which `is_lost` is true, as in a
    /// rebalance. Those that have not started are dropped at once. `is_lost` must not use the inbox.
    ///
    /// Handlers that are running go on, and the source still gets their verdicts. The result ends
    /// when those are settled, and need not be awaited.
    pub fn revoke(&self, is_lost: impl Fn(&R) -> bool) -> impl Future<Output = ()> {
        self.0
            .ledger
            .update(|ledger| ledger.waiting_mut().remove(&is_lost));
        self.0
            .ledger
            .wait_until(Signal::Any, move |ledger| !ledger.receipts().any(&is_lost))
    }

    /// Reports that the quarantine may have messages that no replica is running. Clove then looks.
    pub fn check_quarantine(&self) {
        self.0.quarantine_hint.notify_one();
    }

    /// Every message that was pushed and is not yet settled.
    pub fn held(&self) -> Vec<R> {
        self.0.held()
    }

    /// How many messages wait for a handler, and their bytes: for a source that cannot hold the
    /// broker back, and must drop what does not fit.
    pub fn waiting(&self) -> (usize, usize) {
        self.0
            .ledger
            .read(|ledger| (ledger.waiting().ready_len(), ledger.waiting().ready_bytes()))
    }

    /// Counts messages that the source had to drop, for the metrics.
    pub fn count_dropped(&self, count: usize) {
        self.0.consumer.meters.dropped(count);
    }

    /// Reports that the broker answers, and that messages can arrive.
    pub fn connected(&self) {
        self.0.consumer.status.connected();
    }

    /// Logs a problem that does not stop reading, at a bounded rate, and shows it in health.
    pub fn report(&self, problem: &str) -> HealthGuard {
        self.0.consumer.status.report(problem)
    }
}

/// Held by a source while the broker may be sending it messages. Clove releases nothing until every
/// one is dropped, because the broker would send it straight back.
#[must_use = "hold it for as long as the broker may send messages"]
pub struct Fetch<'a, R: Clone>(pub(super) &'a Shared<R>);

impl<R: Clone> Fetch<'_, R> {
    /// Waits until the demand is no longer open. The source must then stop the broker from sending,
    /// push what was on its way, and drop this. Safe to cancel.
    pub async fn interrupted(&self) {
        self.0
            .ledger
            .wait_until(Signal::Phase, |ledger| !ledger.gate().is_open())
            .await;
    }
}

impl<R: Clone> Drop for Fetch<'_, R> {
    fn drop(&mut self) {
        self.0.ledger.update(Ledger::end_fetch);
    }
}
