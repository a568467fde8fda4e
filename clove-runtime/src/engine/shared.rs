//! What all of one subscription's tasks share.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::delivery::Delivery;
use super::ledger::Ledger;
use super::monitor::{Monitor, Signal};
use super::poison::{Order, Policy};
use super::terms::Terms;
use super::throttle::{Hold, Throttle};
use super::write::Write;
use crate::delivery::{CallResult, Consumer};
use crate::{Message, Outcome, State, text};

pub(super) struct Shared<R> {
    pub(super) consumer: Arc<Consumer>,
    pub(super) terms: Terms,
    pub(super) policy: Policy,
    pub(super) ledger: Monitor<R>,
    /// The source thinks that the quarantine has messages.
    pub(super) quarantine_hint: Notify,
    pub(super) pause_reported: Notify,
    /// Held by the worker that is filling a batch.
    pub(super) collecting: tokio::sync::Mutex<()>,
}

impl<R: Clone> Shared<R> {
    pub(super) fn new(consumer: Arc<Consumer>, terms: Terms) -> Self {
        let subscription = consumer.labels.subscription;
        let workers = subscription.max_in_flight;
        let order = match workers {
            _ if subscription.ordered => Order::ByKey,
            // A breaker picks its probes out of turn.
            1 if consumer.breaker.is_none() => Order::Arrival,
            _ => Order::Any,
        };
        let slots = workers * consumer.batch.map_or(1, |batch| batch.size);
        let policy = Policy::new(&terms, order, slots);
        Self {
            policy,
            ledger: Monitor::new(Ledger::new(policy, Throttle::new(&consumer)), workers),
            consumer,
            terms,
            quarantine_hint: Notify::new(),
            pause_reported: Notify::new(),
            collecting: tokio::sync::Mutex::new(()),
        }
    }

    /// Dead-letters a message without running its handler.
    pub(super) fn reject(&self, delivery: Delivery<R>, reason: &str, failures: u32) {
        let reason = text::bounded(reason);
        let outcome = Outcome::Reject {
            reason: reason.clone(),
            failures,
        };
        self.consumer.record(&delivery.message, &outcome, None);
        let write = Write::Reject {
            delivery,
            reason,
            failures,
        };
        self.ledger
            .update(|ledger| ledger.unsettled_mut().add(write, None));
    }

    /// Tells the breaker how a call of the handler ended. Returns whether a failure is excused.
    pub(super) fn observe(&self, result: CallResult, messages: &[Message], began: Instant) -> bool {
        let observe = |ledger: &mut Ledger<R>| {
            let breaker = ledger.throttle_mut().breaker.as_mut();
            breaker.is_some_and(|breaker| breaker.observe(result, messages, began))
        };
        self.consumer.breaker.is_some() && self.ledger.update(observe)
    }

    pub(super) fn set_paused(&self, is_paused: bool) {
        self.ledger
            .update(|ledger| ledger.throttle_mut().is_paused = is_paused);
        self.pause_reported.notify_one();
    }

    /// Brings health up to date with the throttle.
    pub(super) fn show_hold(&self) {
        let hold = self.ledger.read(|ledger| {
            let throttle = ledger.throttle();
            Some(match throttle.hold()? {
                Hold::Paused => (State::Paused, "paused by an operator".to_owned()),
                Hold::Standby => (
                    State::Standby,
                    "waiting to be the active replica".to_owned(),
                ),
                Hold::BreakerOpen => {
                    let error = throttle.breaker.as_ref()?.last_error();
                    (State::Paused, format!("the breaker is open: {error}"))
                }
            })
        });
        self.consumer.status.set_hold(hold);
    }

    pub(super) fn held(&self) -> Vec<R> {
        self.ledger
            .read(|ledger| ledger.receipts().cloned().collect())
    }

    /// Waits until a message is held, so that an idle subscription sets no timer.
    pub(super) async fn busy(&self) {
        self.ledger
            .wait_until(Signal::Phase, |ledger| !ledger.is_empty())
            .await;
    }
}
