//! Takes verdicts and releases to the broker, and keeps at it until the broker accepts them.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::delivery::Delivery;
use super::monitor::Signal;
use super::poison::moves;
use super::shared::Shared;
use super::source::{PartialAck, Source};
use super::unsettled::Ticket;
use super::write::Write;
use crate::error::catching;
use crate::retry::Backoff;
use crate::{Error, Result};

/// Each call carries whatever finished during the one before, so batches form without a timer.
pub(super) async fn send_acks<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    let mut batch = Vec::new();
    loop {
        let copy_acks = shared.ledger.wait(Signal::Acks, |ledger| {
            batch.extend_from_slice(ledger.unsettled().acks());
            (!batch.is_empty()).then_some(())
        });
        copy_acks.await;
        let failed = match catching(async { source.ack(&batch).await }).await {
            Ok(()) => Vec::new(),
            Err(error) => not_acked(batch.len(), &error),
        };
        shared
            .ledger
            .update(|ledger| ledger.unsettled_mut().acks_answered(batch.len(), &failed));
        batch.clear();
    }
}

/// The positions in a batch of `count` acks that `error` failed, in order.
fn not_acked(count: usize, error: &Error) -> Vec<usize> {
    let failed: Option<HashSet<_>> = error
        .find()
        .map(|it: &PartialAck| it.failed.iter().collect());
    (0..count)
        .filter(|at| failed.as_ref().is_none_or(|failed| failed.contains(at)))
        .collect()
}

/// Writes go side by side, so one that is refused holds up no other.
pub(super) async fn send_writes<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    let mut sending = FuturesUnordered::new();
    loop {
        let unsent = shared.ledger.take(Signal::Writes, |ledger| {
            Some(ledger.unsettled_mut().take_unsent()).filter(|unsent| !unsent.is_empty())
        });
        let progress = async {
            while sending.next().await.is_some() {}
            std::future::pending().await
        };
        let unsent = tokio::select! {
            biased;
            unsent = unsent => unsent,
            never = progress => never,
        };
        for (ticket, write) in unsent {
            sending.push(
                Sender {
                    source,
                    shared,
                    ticket,
                }
                .send(write),
            );
        }
    }
}

/// Sends one write.
struct Sender<'a, S: Source> {
    source: &'a S,
    shared: &'a Shared<S::Receipt>,
    ticket: Ticket,
}

impl<S: Source> Sender<'_, S> {
    async fn send(self, write: Arc<Write<S::Receipt>>) {
        let source = self.source;
        let policy = &self.shared.policy;
        match &*write {
            Write::Retry {
                delivery,
                delay,
                headers,
            } => {
                self.repeat("a retry", || source.retry(delivery, *delay, headers))
                    .await;
            }
            Write::Reject {
                delivery,
                reason,
                failures,
            } => {
                self.repeat("a dead letter", || {
                    source.reject(delivery, reason, *failures)
                })
                .await;
            }
            Write::Ack(receipts) => {
                let left = Mutex::new(receipts.clone());
                let ack = || async {
                    let batch = left.lock().clone();
                    let result = source.ack(&batch).await;
                    if let Err(error) = &result {
                        let failed = not_acked(batch.len(), error).into_iter();
                        *left.lock() = failed.map(|at| batch[at].clone()).collect();
                    }
                    result
                };
                Box::pin(self.repeat("an ack", ack)).await;
            }
            Write::Release(deliveries) => {
                let left = moves::release_by_copy(source, policy, deliveries).await;
                if !left.is_empty() {
                    Box::pin(self.repeat("a release", || source.release(&left))).await;
                }
            }
            Write::Quarantine(suspects) => {
                for round in suspects.chunks(policy.suspects_at_once()) {
                    join_all(round.iter().map(|suspect| self.quarantine(suspect))).await;
                }
                // The gate does not wait for a move that was refused at first.
                if self
                    .shared
                    .ledger
                    .read(|ledger| ledger.unsettled().is_refused(self.ticket))
                {
                    self.shared.quarantine_hint.notify_one();
                }
            }
        }
        self.shared
            .ledger
            .update(|ledger| ledger.unsettled_mut().mark_accepted(self.ticket));
    }

    async fn quarantine(&self, suspect: &Delivery<S::Receipt>) {
        let Shared { ledger, policy, .. } = self.shared;
        let write = || async {
            let result = moves::to_quarantine(self.source, policy, suspect).await;
            // The broker may be full, and then only consuming makes room for the copy.
            if result.is_err() && !policy.is_ordered() {
                ledger.update(|ledger| ledger.unsettled_mut().stop_waiting_for(self.ticket));
            }
            result
        };
        self.repeat("a quarantined message", write).await;
    }

    /// Repeats `write` until it succeeds, with its last error in health meanwhile.
    async fn repeat<F: Future<Output = Result<()>>>(&self, what: &str, write: impl Fn() -> F) {
        let mut failures = 0_u32;
        let mut _reported = None;
        while let Err(error) = catching(async { write().await }).await {
            self.shared
                .ledger
                .update(|ledger| ledger.unsettled_mut().mark_refused(self.ticket));
            let problem = format!("{what} could not be written, and will be tried again: {error}");
            _reported = Some(self.shared.consumer.status.report(&problem));
            failures = failures.saturating_add(1);
            tokio::time::sleep(Backoff::RECONNECT.delay(failures)).await;
        }
    }
}
