//! Where each message that this process holds for one subscription is.
//!
//! A message waits, runs in a slot, and is then unsettled until the broker accepts its verdict. The
//! ledger does no I/O and sets no timer.

use smol_str::SmolStr;
use tokio::time::Instant;

use super::delivery::Delivery;
use super::gate::{Demand, Event, Gate};
use super::pace::{self, Pace};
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
    can_release: bool,
    /// How many of the source's loops may be receiving messages from the broker.
    fetches: usize,
    waiting: Waiting<R>,
    /// Possible poison messages, which are to be moved to the quarantine.
    suspects: Vec<Delivery<R>>,
    slots: Vec<Option<Slot<R>>>,
    running: usize,
    unsettled: Unsettled<R>,
    /// Every message ever taken in, which lets a drain see that nothing moved.
    received: u64,
    pace: Pace,
}

impl<R: Clone> Ledger<R> {
    pub(super) fn new(slots: usize, can_release: bool) -> Self {
        Self {
            gate: Gate::Open,
            can_release,
            fetches: 0,
            waiting: Waiting::new(),
            suspects: Vec::new(),
            slots: (0..slots).map(|_| None).collect(),
            running: 0,
            unsettled: Unsettled::new(),
            received: 0,
            pace: Pace::default(),
        }
    }

    pub(super) fn apply(&mut self, event: Event) {
        self.gate = self.gate.after(event);
    }

    /// Does what the gate calls for. It follows every other change.
    pub(super) fn advance(&mut self) {
        // A broker that is still sending would send a released message straight back here.
        if self.gate.is_open() || self.fetches > 0 {
            return;
        }
        if !self.suspects.is_empty() {
            self.unsettled.add(Write::Quarantine(std::mem::take(&mut self.suspects)));
        }
        if self.is_releasing() && self.waiting.len() > 0 {
            self.unsettled.add(Write::Release(self.waiting.remove(|_| true)));
            self.pace.reset();
        }
        if !self.unsettled.has_moves() {
            self.apply(Event::Cleared);
        }
    }

    pub(super) fn begin_fetch(&mut self) {
        self.fetches += 1;
    }

    pub(super) fn end_fetch(&mut self) {
        self.fetches -= 1;
    }

    pub(super) fn receive(&mut self, deliveries: Vec<Delivery<R>>, now: Instant) {
        let count = deliveries.len();
        let bytes_before = self.waiting.bytes();
        for delivery in deliveries {
            self.waiting.push(delivery, now);
        }
        if let Some(average) = (self.waiting.bytes() - bytes_before).checked_div(count) {
            self.pace.received(average);
        }
        self.received += count as u64;
    }

    pub(super) fn receive_suspects(&mut self, suspects: Vec<Delivery<R>>) {
        if !suspects.is_empty() {
            self.suspects.extend(suspects);
            self.apply(Event::QuarantineDue);
        }
    }

    /// Forgets the messages that have not started and that the broker has taken back.
    pub(super) fn revoke(&mut self, is_lost: impl Fn(&R) -> bool) {
        self.suspects.retain(|suspect| !is_lost(&suspect.receipt));
        self.waiting.remove(is_lost);
    }

    pub(super) fn start(&mut self, slot: usize, now: Instant) -> Option<Delivery<R>> {
        if self.is_releasing() {
            return None;
        }
        let delivery = self.waiting.pop()?;
        self.slots[slot] = Some(Slot {
            receipt: delivery.receipt.clone(),
            id: delivery.message.shared_id(),
            since: now,
        });
        self.running += 1;
        Some(delivery)
    }

    pub(super) fn finish(
        &mut self,
        slot: usize,
        delivery: Delivery<R>,
        outcome: Outcome,
        now: Instant,
    ) {
        // The slot is empty if a shutdown gave up on a handler that it could not cancel.
        let Some(Slot { receipt, since, .. }) = self.slots[slot].take() else { return };
        self.running -= 1;
        self.pace.handled(now - since);
        match Write::for_outcome(delivery, outcome) {
            None => self.unsettled.add_ack(receipt),
            Some(write) => self.unsettled.add(write),
        }
    }

    /// Gives up on what runs, and on what waits and cannot be released. Returns the ids of the
    /// first, and the number of the second.
    pub(super) fn abandon(&mut self) -> (Vec<Option<SmolStr>>, usize) {
        self.apply(Event::HandlersGone);
        self.running = 0;
        let ids = self.slots.iter_mut().filter_map(Option::take).map(|slot| slot.id).collect();
        let dropped = self.waiting.remove(|_| !self.can_release);
        (ids, dropped.len())
    }

    /// Reads nothing ahead until the handlers have shown their pace again.
    pub(super) fn slow_start(&mut self) {
        self.pace.reset();
    }

    pub(super) fn unsettled_mut(&mut self) -> &mut Unsettled<R> {
        &mut self.unsettled
    }

    pub(super) fn unsettled(&self) -> &Unsettled<R> {
        &self.unsettled
    }

    pub(super) fn waiting(&self) -> &Waiting<R> {
        &self.waiting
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
        if !self.gate.is_open() || self.unsettled.is_full() {
            return 0;
        }
        let slots = self.slots.len();
        let ahead = if self.waiting.bytes() < pace::MAX_BYTES { self.pace.ahead(slots) } else { 0 };
        let room = (slots + ahead).saturating_sub(self.running + self.waiting.len() + requested);
        if room >= ahead / 4 { room } else { 0 }
    }

    pub(super) fn free_slots(&self) -> usize {
        self.slots.len() - self.running
    }

    /// How many messages a free slot could take now.
    pub(super) fn startable(&self) -> usize {
        if self.is_releasing() { 0 } else { self.waiting.len().min(self.free_slots()) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.len() + self.suspects.len() + self.running + self.unsettled.len() == 0
    }

    /// Whether nothing is held, and nothing is on its way that would need a handler during a shutdown.
    pub(super) fn is_idle(&self) -> bool {
        self.is_empty() && (self.can_release || self.gate.is_open() || self.fetches == 0)
    }

    /// Whether the source can close.
    pub(super) fn is_finished(&self) -> bool {
        self.gate == Gate::Stopped && self.fetches == 0 && self.is_empty()
    }

    /// Whether no message can arrive until the broker accepts a write that it has refused.
    pub(super) fn is_stalled_by_refusals(&self) -> bool {
        // A broker that pushes up to a limit sends no more while that many are unsettled.
        let fills_the_window =
            self.unsettled.len() >= self.window() && self.running + self.waiting.len() == 0;
        self.unsettled.has_refusals()
            && (fills_the_window || self.unsettled.is_full() || self.unsettled.has_moves())
    }

    /// Whether nothing waits, and the broker has answered every verdict. Handlers that began before
    /// `since` are left out.
    pub(super) fn is_done_since(&self, since: Option<Instant>) -> bool {
        let is_running = match since {
            None => self.running > 0,
            Some(since) => self.slots.iter().flatten().any(|slot| slot.since >= since),
        };
        !is_running && self.waiting.len() == 0 && self.unsettled.is_answered()
    }

    /// When the longest-running delivery began, and its message's id.
    pub(super) fn oldest_running(&self) -> Option<(Instant, Option<SmolStr>)> {
        let oldest = self.slots.iter().flatten().min_by_key(|slot| slot.since)?;
        Some((oldest.since, oldest.id.clone()))
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &R> {
        let running = self.slots.iter().flatten().map(|slot| &slot.receipt);
        let suspects = self.suspects.iter().map(|suspect| &suspect.receipt);
        running.chain(self.waiting.receipts()).chain(suspects).chain(self.unsettled.receipts())
    }

    fn is_releasing(&self) -> bool {
        self.can_release && self.gate.releases()
    }

    /// The most messages to hold at once, at the present pace.
    fn window(&self) -> usize {
        self.slots.len() + self.pace.ahead(self.slots.len())
    }
}

#[cfg(test)]
mod tests;
