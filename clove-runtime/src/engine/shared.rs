//! What all of one subscription's tasks share.

use std::sync::Arc;

use tokio::sync::Notify;

use super::delivery::Delivery;
use super::ledger::Ledger;
use super::monitor::{Monitor, Signal};
use super::poison::Policy;
use super::terms::{Release, Terms};
use super::write::Write;
use crate::delivery::Consumer;
use crate::{Outcome, text};

pub(super) struct Shared<R> {
    pub(super) consumer: Arc<Consumer>,
    pub(super) terms: Terms,
    pub(super) policy: Policy,
    pub(super) ledger: Monitor<R>,
    /// The source thinks that the quarantine has messages.
    pub(super) quarantine_hint: Notify,
    /// Held by the worker that is filling a batch.
    pub(super) collecting: tokio::sync::Mutex<()>,
}

impl<R: Clone> Shared<R> {
    pub(super) fn new(consumer: Arc<Consumer>, terms: Terms) -> Self {
        let workers = consumer.labels.subscription.max_in_flight;
        let slots = workers * consumer.batch.map_or(1, |batch| batch.size);
        Self {
            policy: Policy::new(&terms, workers, slots),
            ledger: Monitor::new(Ledger::new(slots, terms.release != Release::Never), workers),
            consumer,
            terms,
            quarantine_hint: Notify::new(),
            collecting: tokio::sync::Mutex::new(()),
        }
    }

    /// Dead-letters a message without running its handler.
    pub(super) fn reject(&self, delivery: Delivery<R>, reason: &str, failures: u32) {
        let reason = text::bounded(reason);
        let outcome = Outcome::Reject { reason: reason.clone(), failures };
        self.consumer.record(&delivery.message, &outcome, None);
        let write = Write::Reject { delivery, reason, failures };
        self.ledger.update(|ledger| ledger.unsettled_mut().add(write));
    }

    pub(super) fn held(&self) -> Vec<R> {
        self.ledger.read(|ledger| ledger.receipts().cloned().collect())
    }

    /// Waits until a message is held, so that an idle subscription sets no timer.
    pub(super) async fn busy(&self) {
        self.ledger.wait_until(Signal::Phase, |ledger| !ledger.is_empty()).await;
    }
}
