//! Where each message that this process holds for one subscription is.
//!
//! A message waits, runs in a slot, and is then unsettled until the broker accepts its verdict. The
//! ledger does no I/O and sets no timer.

use std::ops::Range;

use smol_str::SmolStr;
use tokio::time::Instant;

use super::delivery::Delivery;
use super::gate::{Demand, Event, Gate};
use super::keys::Keys;
use super::pace::{self, Pace};
use super::poison::Policy;
use super::throttle::Throttle;
use super::throttle::turn::Turn;
use super::unsettled::Unsettled;
use super::waiting::Waiting;
use super::write::Write;
use crate::Outcome;

/// A message that a handler is running on.
struct Slot<R> {
    receipt: R,
    id: Option<SmolStr>,
    since: Instant,
}

pub(super) struct Ledger<R> {
    gate: Gate,
    policy: Policy,
    throttle: Throttle,
    /// How many of the source's loops may be receiving messages from the broker.
    fetches: usize,
    waiting: Waiting<R>,
    slots: Vec<Option<Slot<R>>>,
    running: usize,
    unsettled: Unsettled<R>,
    /// Every message ever taken in, which lets a drain see that nothing moved.
    received: u64,
    pace: Pace,
}

/// Changes.
impl<R: Clone> Ledger<R> {
    pub(super) fn new(policy: Policy, throttle: Throttle) -> Self {
        Self {
            gate: if throttle.turn == Turn::Standby {
                Gate::Standby
            } else {
                Gate::Open
            },
            policy,
            throttle,
            fetches: 0,
            waiting: Waiting::new(policy, policy.is_ordered()),
            slots: (0..policy.slots()).map(|_| None).collect(),
            running: 0,
            unsettled: Unsettled::new(),
            received: 0,
            pace: Pace::default(),
        }
    }

    pub(super) fn apply(&mut self, event: Event) {
        self.gate = self.gate.after(event);
    }

    /// Does what the last change calls for. It follows every one.
    pub(super) fn advance(&mut self) {
        if self.is_steady() {
            return;
        }
        while let Some(key) = self.unsettled.pop_settled_key() {
            self.waiting.advance_key(&key, Instant::now());
        }
        if self.waiting.has_suspects() {
            self.apply(Event::QuarantineDue);
        }
        self.apply(if self.throttle.pauses_reading() {
            Event::Pause
        } else {
            Event::Resume
        });
        // A broker that is still sending would send a released message straight back here.
        if !self.gate.is_open() && self.fetches == 0 {
            self.move_unstarted();
            if !self.unsettled.has_moves() {
                self.apply(Event::Cleared);
            }
        }
    }

    /// Sends what waits to the quarantine, or back to the broker.
    fn move_unstarted(&mut self) {
        // Order is kept in the ledger, so an ordered consumer keeps its messages until it gives up
        // its turn. It then releases them in one go, when no head can come back for a retry.
        let is_leaving = self.policy.is_ordered() && self.gate.is_leaving();
        if self.waiting.has_suspects() && !is_leaving {
            self.unsettled
                .add(Write::Quarantine(self.waiting.take_suspects()), None);
        }
        let released = match self.gate {
            _ if !self.policy.can_release() || self.waiting.len() == 0 => return,
            _ if is_leaving && self.running + self.unsettled.len() == 0 => {
                self.waiting.remove(|_| true)
            }
            _ if self.policy.is_ordered() => return,
            Gate::Quarantine => self.waiting.remove_ready(),
            _ => self.waiting.remove(|_| true),
        };
        if !released.is_empty() {
            self.unsettled.add(Write::Release(released), None);
            self.pace.reset();
        }
    }

    pub(super) fn begin_fetch(&mut self) {
        self.fetches += 1;
    }

    pub(super) fn end_fetch(&mut self) {
        self.fetches -= 1;
    }

    /// `until` is when the turn lapses. What the last replica left in the quarantine comes first.
    pub(super) fn begin_turn(&mut self, until: Option<Instant>) {
        if self.throttle.turn == Turn::Active(None) {
            return;
        }
        self.throttle.turn = Turn::Active(until);
        self.waiting.forget_quarantined(Instant::now());
        self.apply(Event::BeginTurn);
        if self.policy.has_quarantine() {
            self.apply(Event::QuarantineDue);
        }
    }

    pub(super) fn extend_turn(&mut self, until: Instant) {
        if self.throttle.turn != Turn::Standby {
            self.throttle.turn = Turn::Active(Some(until));
        }
    }

    pub(super) fn end_turn(&mut self) {
        if self.throttle.turn != Turn::Shared {
            self.throttle.turn = Turn::Standby;
            self.apply(Event::EndTurn);
        }
    }

    pub(super) fn receive(&mut self, deliveries: Vec<Delivery<R>>, now: Instant) {
        let count = deliveries.len();
        let mut bytes = 0;
        for delivery in deliveries {
            bytes += delivery.message.size();
            self.waiting.push(delivery, now);
        }
        if let Some(average) = bytes.checked_div(count) {
            self.pace.received(average);
        }
        self.received += count as u64;
    }

    /// The quarantine has been found empty.
    pub(super) fn leave_quarantine(&mut self) {
        if self.gate == Gate::Quarantine {
            self.apply(Event::QuarantineEmpty);
            self.waiting.forget_quarantined(Instant::now());
        }
    }

    pub(super) fn start(&mut self, slot: usize, now: Instant) -> Option<Delivery<R>> {
        let next = if self.gate == Gate::Open && self.throttle.is_unused() {
            self.waiting.take_ready(0)
        } else {
            self.take_permitted(now)
        };
        if let Some(Delivery { message, receipt }) = &next {
            let id = message.shared_id();
            self.slots[slot] = Some(Slot {
                receipt: receipt.clone(),
                id,
                since: now,
            });
            self.running += 1;
        }
        next
    }

    fn take_permitted(&mut self, now: Instant) -> Option<Delivery<R>> {
        if self.throttle.turn.has_lapsed(now) {
            self.end_turn();
        }
        if self.throttle.starts_allowed() == 0 {
            return None;
        }
        let delivery = match self.gate {
            Gate::Quarantine => self.waiting.take_from_group()?,
            _ => self.waiting.take_ready(self.next_ready()?)?,
        };
        self.throttle.count_start(now);
        Some(delivery)
    }

    /// Undoes the [`start`](Self::start) of a batch that has yet to reach its handler, if the turn has
    /// ended or a pause has begun while it filled. `slots` are its messages'.
    pub(super) fn recall_if_suspended(
        &mut self,
        slots: Range<usize>,
        batch: &mut Vec<Delivery<R>>,
    ) {
        let now = Instant::now();
        if self.throttle.turn.has_lapsed(now) {
            self.end_turn();
        }
        if self.throttle.is_suspended() {
            self.running -= self.slots[slots]
                .iter_mut()
                .filter_map(Option::take)
                .count();
            self.waiting.put_back(std::mem::take(batch), now);
            self.throttle.cancel_probe();
        }
    }

    pub(super) fn finish(
        &mut self,
        slot: usize,
        mut delivery: Delivery<R>,
        outcome: Outcome,
        now: Instant,
    ) {
        // The slot is empty if a shutdown gave up on a handler that it could not cancel.
        let Some(Slot { receipt, since, .. }) = self.slots[slot].take() else {
            return;
        };
        self.running -= 1;
        self.pace.handled(now - since);
        let key = self
            .policy
            .is_ordered()
            .then(|| delivery.message.order_key());
        match (self.waiting.keys_mut(), outcome) {
            (_, Outcome::Ack) => self.unsettled.add_ack(receipt, key),
            // A copy would go behind the key's later messages, so the message stays here.
            (Some(keys), Outcome::Retry { delay, headers, .. }) => {
                delivery.message = delivery.message.retried_in_place(delay, headers);
                keys.retry_at(now + delay, delivery);
                self.waiting.make_due_retries_ready(now);
            }
            (None, Outcome::Retry { delay, headers, .. }) => {
                let headers = Box::new(headers);
                self.unsettled.add(
                    Write::Retry {
                        delivery,
                        delay,
                        headers,
                    },
                    None,
                );
            }
            (_, Outcome::Reject { reason, failures }) => {
                self.unsettled.add(
                    Write::Reject {
                        delivery,
                        reason,
                        failures,
                    },
                    key,
                );
            }
        }
    }

    /// Gives up on what runs, and on what waits and cannot be released. Returns the ids of the
    /// first, and the number of the second.
    pub(super) fn abandon(&mut self) -> (Vec<Option<SmolStr>>, usize) {
        self.apply(Event::HandlersGone);
        self.running = 0;
        let ids = self
            .slots
            .iter_mut()
            .filter_map(Option::take)
            .map(|slot| slot.id)
            .collect();
        let dropped = self.waiting.remove(|_| !self.policy.can_release());
        (ids, dropped.len())
    }

    /// Reads nothing ahead until the handlers have shown their pace again.
    pub(super) fn slow_start(&mut self) {
        self.pace.reset();
    }

    pub(super) fn waiting_mut(&mut self) -> &mut Waiting<R> {
        &mut self.waiting
    }

    pub(super) fn unsettled_mut(&mut self) -> &mut Unsettled<R> {
        &mut self.unsettled
    }

    pub(super) fn throttle_mut(&mut self) -> &mut Throttle {
        &mut self.throttle
    }
}

/// Questions.
impl<R: Clone> Ledger<R> {
    pub(super) fn waiting(&self) -> &Waiting<R> {
        &self.waiting
    }

    pub(super) fn unsettled(&self) -> &Unsettled<R> {
        &self.unsettled
    }

    pub(super) fn throttle(&self) -> &Throttle {
        &self.throttle
    }

    pub(super) fn gate(&self) -> Gate {
        self.gate
    }

    pub(super) fn received(&self) -> u64 {
        self.received
    }

    pub(super) fn demand(&self) -> Demand {
        self.gate.demand(self.window())
    }

    /// How many more messages to fetch when `requested` are on their way. Zero until that is enough
    /// to be worth a round trip.
    pub(super) fn room(&self, requested: usize) -> usize {
        if !self.gate.is_open() || self.unsettled.is_full() || self.has_held_back_enough() {
            return 0;
        }
        let coming = self.waiting.ready_len() + requested;
        if let Some(candidates) = self.probe_candidates() {
            return candidates.saturating_sub(coming);
        }
        let slots = self.slots.len();
        let has_space = self.waiting.ready_bytes() < pace::MAX_BYTES;
        let ahead = if has_space { self.pace.ahead(slots) } else { 0 };
        let room = (slots + ahead).saturating_sub(self.running + coming);
        let permitted = self.throttle.starts_allowed().saturating_sub(coming);
        if room >= ahead / 4 {
            room.min(permitted)
        } else {
            0
        }
    }

    /// The most messages to hold at once.
    fn window(&self) -> usize {
        let held_back = self.waiting.held_back();
        if self.has_held_back_enough() {
            return held_back;
        }
        let by_pace = self.slots.len() + self.pace.ahead(self.slots.len());
        let by_rate = self
            .throttle
            .permits
            .as_ref()
            .map(|permits| self.running + permits.burst());
        held_back
            + self
                .probe_candidates()
                .unwrap_or(by_pace.min(by_rate.unwrap_or(by_pace)))
    }

    pub(super) fn has_held_back_enough(&self) -> bool {
        self.waiting.keys().is_some_and(Keys::is_full)
    }

    fn probe_candidates(&self) -> Option<usize> {
        self.throttle.breaker.as_ref()?.candidates()
    }

    /// Where the message that starts next is among the ready ones, if the gate lets one start.
    fn next_ready(&self) -> Option<usize> {
        if !self.gate.is_open() && self.policy.can_release() {
            return None;
        }
        let breaker = self.throttle.breaker.as_ref();
        self.waiting
            .find_ready(|message| breaker.is_none_or(|breaker| breaker.accepts(message)))
    }

    /// The usual state under load: handlers are running, and only their pace limits anything. The
    /// engine skips most of its checks then.
    pub(super) fn is_steady(&self) -> bool {
        self.gate == Gate::Open
            && self.running > 0
            && self.throttle.is_unused()
            && !self.waiting.has_suspects()
    }

    pub(super) fn free_slots(&self) -> usize {
        self.slots.len() - self.running
    }

    /// How many messages a free slot could take now.
    pub(super) fn startable(&self) -> usize {
        let candidates = match self.gate {
            _ if self.is_steady() => return self.waiting.ready_len().min(self.free_slots()),
            Gate::Quarantine => self.waiting.group_len(),
            _ => self.next_ready().map_or(0, |_| self.waiting.ready_len()),
        };
        candidates
            .min(self.free_slots())
            .min(self.throttle.starts_allowed())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.len() + self.running + self.unsettled.len() == 0
    }

    /// Whether nothing is held, and nothing is on its way.
    pub(super) fn is_settled(&self) -> bool {
        self.fetches == 0 && self.is_empty()
    }

    /// Whether nothing happens until a message arrives, a retry comes due, or a pause ends.
    pub(super) fn is_idle(&self) -> bool {
        let is_next_far_off =
            self.waiting.len() == self.waiting.held_back() || self.throttle.is_suspended();
        // In a shutdown, what is still on its way needs a handler unless it can be released.
        let needs_handlers =
            !self.policy.can_release() && self.gate.is_leaving() && self.fetches > 0;
        self.running + self.unsettled.len() == 0 && is_next_far_off && !needs_handlers
    }

    /// Whether no message can arrive until the broker accepts a write that it has refused.
    pub(super) fn is_stalled_by_refusals(&self) -> bool {
        // A broker that pushes up to a limit sends no more while that many are unsettled.
        let fills_the_window =
            self.unsettled.len() >= self.window() && self.running + self.waiting.len() == 0;
        self.unsettled.has_refusals()
            && (fills_the_window || self.unsettled.is_full() || self.unsettled.has_moves())
    }

    /// Whether no handler runs, and the broker has answered every verdict. Handlers that began before
    /// `since` are left out.
    pub(super) fn is_done_since(&self, since: Option<Instant>) -> bool {
        let is_running = match since {
            None => self.running > 0,
            Some(since) => self.slots.iter().flatten().any(|slot| slot.since >= since),
        };
        !is_running && self.unsettled.is_answered()
    }

    /// When the longest-running delivery began, and its message's id.
    pub(super) fn oldest_running(&self) -> Option<(Instant, Option<SmolStr>)> {
        let oldest = self.slots.iter().flatten().min_by_key(|slot| slot.since)?;
        Some((oldest.since, oldest.id.clone()))
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &R> {
        let running = self.slots.iter().flatten().map(|slot| &slot.receipt);
        running
            .chain(self.waiting.receipts())
            .chain(self.unsettled.receipts())
    }
}

#[cfg(test)]
mod tests;
