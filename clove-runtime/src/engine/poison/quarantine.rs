//! Moves messages to and from the quarantine, and releases others without making suspects of them.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Policy;
use crate::Result;
use crate::engine::delivery::Delivery;
use crate::engine::gate::{Event, Gate};
use crate::engine::inbox::Fetch;
use crate::engine::ledger::Ledger;
use crate::engine::monitor::Signal;
use crate::engine::shared::Shared;
use crate::engine::source::Source;
use crate::engine::write::Write;
use crate::error::catching;

/// The longest that a handler which hangs can keep a suspect waiting, or the subscription to itself.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Releases by copy where the policy says so. Returns the messages that are left to release in place.
pub(in crate::engine) async fn release_by_copy<S: Source>(
    source: &S,
    policy: &Policy,
    deliveries: &[Delivery<S::Receipt>],
) -> Vec<Delivery<S::Receipt>> {
    let left = deliveries.iter().map(async |delivery| {
        let headers = || Policy::headers_for_release(&delivery.message);
        // A broker that is full still takes a release, which beats keeping the message here.
        let is_copied = policy.releases_by_copy()
            && catching(source.retry(delivery, Duration::ZERO, &headers())).await.is_ok();
        (!is_copied).then(|| delivery.clone())
    });
    join_all(left).await.into_iter().flatten().collect()
}

/// The suspects in rounds: a round is written side by side, once the one before it is stored.
pub(in crate::engine) fn rounds<'a, R>(
    policy: &Policy,
    suspects: &'a [Delivery<R>],
) -> impl Iterator<Item = &'a [Delivery<R>]> + use<'a, R> {
    suspects.chunks(if policy.keeps_order() { 1 } else { usize::MAX })
}

pub(in crate::engine) async fn store<S: Source>(
    source: &S,
    policy: &Policy,
    suspect: &Delivery<S::Receipt>,
) -> Result<()> {
    source.quarantine(suspect, &policy.headers_for_quarantine(&suspect.message)).await
}

/// Empties the quarantine whenever it has messages. It never returns for a source that has one.
pub(in crate::engine) async fn keep_empty<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    if !shared.policy.has_quarantine() {
        return;
    }
    let quarantine = Quarantine { source, shared };
    loop {
        let result = tokio::select! {
            biased;
            () = shared.ledger.wait_until(Signal::Phase, |it| it.gate() == Gate::Quarantine) => {
                let result = quarantine.empty().await;
                shared.ledger.update(|ledger| ledger.apply(Event::QuarantineEmpty));
                result
            }
            () = shared.quarantine_hint.notified() => quarantine.check().await,
        };
        if let Err(error) = result {
            let problem = format!("the quarantine could not be read: {error}");
            let _reported = shared.consumer.status.report(&problem);
            sleep(PAUSE_AFTER_ERROR).await;
        }
    }
}

struct Quarantine<'a, S: Source> {
    source: &'a S,
    shared: &'a Shared<S::Receipt>,
}

impl<S: Source> Quarantine<'_, S> {
    /// Follows up a hint. Closing the gate idles most handlers, so it first makes sure.
    async fn check(&self) -> Result<()> {
        let Shared { ledger, policy, .. } = self.shared;
        // Making sure sends the first message to the back.
        if policy.keeps_order() {
            ledger.update(|ledger| ledger.apply(Event::FoundSuspect));
        } else if let Some(_fetch) = self.begin_fetch(Gate::Open) {
            let suspects = self.read(1).await?;
            ledger.update(|ledger| ledger.receive_suspects(suspects));
        }
        Ok(())
    }

    async fn empty(&self) -> Result<()> {
        let Shared { consumer, ledger, policy, .. } = self.shared;
        let mut _reported = None;
        let mut since = None;
        loop {
            self.wait_for_handlers(&mut since).await;
            let _only_suspects = timeout(LONGEST_WAIT, consumer.isolation.lock()).await;
            let Some(fetch) = self.begin_fetch(Gate::Quarantine) else { return Ok(()) };
            let group = self.read_group().await?;
            let Some(first) = group.first() else { return Ok(()) };
            if policy.has_seen_a_crash(&first.message) {
                _reported = Some(consumer.status.report(&format!(
                    "looking for a poison message: running redelivered messages {} at a time",
                    policy.group_size(&first.message)
                )));
            }
            ledger.update(|ledger| ledger.receive(group, Instant::now()));
            drop(fetch);
            self.wait_for_handlers(&mut since).await;
        }
    }

    /// Takes the first message, and as many after it as all of them may run with.
    async fn read_group(&self) -> Result<Vec<Delivery<S::Receipt>>> {
        let Shared { ledger, policy, .. } = self.shared;
        let free_slots = ledger.read(Ledger::free_slots);
        let mut group = self.read(free_slots.min(1)).await?;
        let Some(first) = group.first() else { return Ok(group) };
        let mut size = policy.group_size(&first.message).min(free_slots);
        // After an error the first one still runs, since it has been charged with a delivery.
        let mut surplus = Vec::new();
        for next in self.read(size - 1).await.unwrap_or_default() {
            size = size.min(policy.group_size(&next.message));
            if group.len() < size {
                group.push(next);
            } else {
                surplus.push(next);
            }
        }
        if !surplus.is_empty() {
            ledger.update(|ledger| ledger.unsettled_mut().add(Write::Release(surplus)));
        }
        // Whatever is still held would be charged with this group's crash.
        let answered = ledger.wait_until(Signal::Any, |it| it.unsettled().is_answered());
        let _ = timeout(LONGEST_WAIT, answered).await;
        Ok(group)
    }

    /// Reads up to `limit` messages, and dead-letters those that have had their last delivery.
    async fn read(&self, limit: usize) -> Result<Vec<Delivery<S::Receipt>>> {
        let mut suspects = Vec::new();
        while suspects.len() < limit {
            let read = catching(self.source.read_quarantine(limit - suspects.len())).await;
            let deliveries = match read {
                Err(error) if suspects.is_empty() => return Err(error),
                read => read.unwrap_or_default(),
            };
            if deliveries.is_empty() {
                break;
            }
            for mut delivery in deliveries {
                self.shared.policy.complete_count(&mut delivery.message);
                if self.shared.policy.group_size(&delivery.message) > 0 {
                    suspects.push(delivery);
                } else {
                    let count = delivery.message.deliveries() - 1;
                    let reason = format!("Delivered {count} times without an acknowledgement");
                    self.shared.reject(delivery, &reason, count);
                }
            }
        }
        Ok(suspects)
    }

    /// `None` if the gate has moved on, as in a shutdown.
    fn begin_fetch(&self, gate: Gate) -> Option<Fetch<'_, S::Receipt>> {
        let begin = |ledger: &mut Ledger<_>| (ledger.gate() == gate).then(|| ledger.begin_fetch());
        self.shared.ledger.update(begin)?;
        Some(Fetch(self.shared))
    }

    /// Waits for what was started from `since` on. A handler that outlasts the wait is not waited
    /// for again.
    async fn wait_for_handlers(&self, since: &mut Option<Instant>) {
        let done = self.shared.ledger.wait_until(Signal::Any, |it| it.is_done_since(*since));
        if timeout(LONGEST_WAIT, done).await.is_err() {
            *since = Some(Instant::now());
        }
    }
}
