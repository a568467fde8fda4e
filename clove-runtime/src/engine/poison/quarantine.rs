//! Runs the messages in the quarantine, group by group.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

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
/// The same for a last delivery, where a neighbour's crash would dead-letter the wrong message.
const LONGEST_LAST_DELIVERY: Duration = Duration::from_secs(15 * 60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Empties the quarantine whenever it has messages. It never returns for a source that has one.
pub(in crate::engine) async fn run<S: Source>(source: &S, shared: &Shared<S::Receipt>) {
    if !shared.policy.has_quarantine() {
        return;
    }
    let quarantine = Quarantine { source, shared };
    loop {
        let result = tokio::select! {
            biased;
            () = shared.ledger.wait_until(Signal::Phase, |it| it.gate() == Gate::Quarantine) => {
                quarantine.run_until_empty().await
            }
            () = shared.quarantine_hint.notified() => quarantine.follow_hint().await,
        };
        if let Err(error) = result {
            let problem = format!("the quarantine could not be read: {error}");
            let _reported = shared.consumer.status.report(&problem);
            // Other messages go on meanwhile, unless they could overtake one of their own key.
            if !shared.policy.is_ordered() {
                shared.ledger.update(Ledger::leave_quarantine);
            }
            sleep(PAUSE_AFTER_ERROR).await;
            shared.quarantine_hint.notify_one();
        }
    }
}

struct Quarantine<'a, S: Source> {
    source: &'a S,
    shared: &'a Shared<S::Receipt>,
}

impl<S: Source> Quarantine<'_, S> {
    /// Closing the gate idles all handlers until the slowest ends. So where several are running, it
    /// first checks the hint, by taking one message and sending it back to the quarantine.
    async fn follow_hint(&self) -> Result<()> {
        let Shared { ledger, policy, .. } = self.shared;
        let is_busy = !policy.keeps_order() && !ledger.read(Ledger::is_empty);
        match self.begin_fetch(Gate::Open).filter(|_| is_busy) {
            Some(_fetch) => {
                let suspects = self.read(1).await?;
                ledger.update(|ledger| ledger.waiting_mut().push_suspects(suspects));
            }
            None => ledger.update(|ledger| ledger.apply(Event::QuarantineDue)),
        }
        Ok(())
    }

    async fn run_until_empty(&self) -> Result<()> {
        let Shared {
            consumer,
            ledger,
            policy,
            ..
        } = self.shared;
        let mut _reported = None;
        let mut hung_before = None;
        loop {
            self.wait_for_handlers(LONGEST_WAIT, &mut hung_before).await;
            ledger
                .wait_until(Signal::Any, |it| {
                    it.free_slots() > 0 || it.gate() != Gate::Quarantine
                })
                .await;
            let _only_suspects = timeout(LONGEST_WAIT, consumer.isolation.lock()).await;
            let Some(fetch) = self.begin_fetch(Gate::Quarantine) else {
                return Ok(());
            };
            let group = self.read_group().await?;
            let Some(first) = group.first().map(|first| &first.message) else {
                // Still under `fetch`, so nothing has been added since the read.
                ledger.update(Ledger::leave_quarantine);
                return Ok(());
            };
            if policy.has_seen_a_crash(first) {
                _reported = Some(consumer.status.report(&format!(
                    "looking for a poison message: running redelivered messages {} at a time",
                    policy.group_size(first)
                )));
            }
            let limit = if policy.is_last_delivery(first) {
                LONGEST_LAST_DELIVERY
            } else {
                LONGEST_WAIT
            };
            ledger.update(|ledger| {
                for delivery in group {
                    ledger.waiting_mut().push_to_group(delivery);
                }
            });
            drop(fetch);
            self.wait_for_handlers(limit, &mut hung_before).await;
        }
    }

    /// Takes the first message, and as many after it as all of them may run with.
    async fn read_group(&self) -> Result<Vec<Delivery<S::Receipt>>> {
        let Shared { ledger, policy, .. } = self.shared;
        let mut group = self.read(1).await?;
        let Some(first) = group.first() else {
            return Ok(group);
        };
        let mut size = policy
            .group_size(&first.message)
            .min(ledger.read(Ledger::free_slots));
        let mut surplus = Vec::new();
        // After an error the first one still runs, since it has been charged with a delivery.
        for next in self.read(size.saturating_sub(1)).await.unwrap_or_default() {
            size = size.min(policy.group_size(&next.message));
            if group.len() < size {
                group.push(next);
            } else {
                surplus.push(next);
            }
        }
        if !surplus.is_empty() {
            ledger.update(|ledger| ledger.unsettled_mut().add(Write::Release(surplus), None));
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
                self.shared.policy.mark_quarantined(&mut delivery.message);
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

    /// `None` if the gate is elsewhere, as in a shutdown.
    fn begin_fetch(&self, gate: Gate) -> Option<Fetch<'_, S::Receipt>> {
        let begin = |ledger: &mut Ledger<_>| (ledger.gate() == gate).then(|| ledger.begin_fetch());
        self.shared.ledger.update(begin)?;
        Some(Fetch(self.shared))
    }

    /// Waits until the handlers have ended and the broker has answered their verdicts. Those that
    /// began before `hung_before` have outlasted a wait already, and are not waited for again.
    async fn wait_for_handlers(&self, limit: Duration, hung_before: &mut Option<Instant>) {
        let ledger = &self.shared.ledger;
        // A rate limit can keep a group from starting for a while.
        ledger
            .wait_until(Signal::Any, |it| {
                it.waiting().group_len() == 0 || it.gate() != Gate::Quarantine
            })
            .await;
        let done = ledger.wait_until(Signal::Any, |it| it.is_done_since(*hung_before));
        if timeout(limit, done).await.is_err() {
            *hung_before = Some(Instant::now());
        }
    }
}
