//! Where each message that this process holds for one subscription is.
//!
//! A message goes from `waiting` to a slot to the acks or the copies, and leaves when the broker has
//! confirmed its verdict.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use super::pace::{self, Pace};
use crate::adapter::Delivery;
use crate::{Headers, Outcome};

/// Reading pauses while this many verdicts, or copies of this many bytes, await the broker.
const MAX_UNSETTLED: usize = 4096;
const MAX_COPY_BYTES: usize = 16 * 1024 * 1024;

pub(super) struct Waiting<R> {
    pub(super) delivery: Delivery<R>,
    pub(super) since: Instant,
}

/// A message that a handler is running on.
pub(super) struct Slot<R> {
    pub(super) receipt: R,
    pub(super) id: Option<SmolStr>,
    pub(super) since: Instant,
}

/// A retry or a dead letter that has yet to be written.
pub(super) struct Copy<R> {
    pub(super) ticket: u64,
    pub(super) delivery: Delivery<R>,
    pub(super) kind: CopyKind,
}

pub(super) enum CopyKind {
    Retry { delay: Duration, headers: Box<Headers> },
    Dead { reason: String, failures: u32 },
    Suspect,
}

impl CopyKind {
    /// `None` for an ack.
    pub(super) fn of(outcome: Outcome) -> Option<Self> {
        match outcome {
            Outcome::Ack => None,
            Outcome::Retry { delay, headers, .. } => {
                Some(Self::Retry { delay, headers: Box::new(headers) })
            }
            Outcome::Reject { reason, failures } => Some(Self::Dead { reason, failures }),
        }
    }
}

pub(super) struct Ledger<R> {
    pub(super) waiting: VecDeque<Waiting<R>>,
    pub(super) waiting_bytes: usize,
    pub(super) slots: Vec<Option<Slot<R>>>,
    pub(super) running: usize,
    /// Handled, oldest first. They stay here until the broker confirms the ack.
    pub(super) acks: Vec<R>,
    pub(super) new_copies: Vec<Copy<R>>,
    copies: HashMap<u64, R>,
    copy_bytes: usize,
    /// On their way back to the broker, unstarted.
    pub(super) releases: Vec<R>,
    pub(super) handing_back: bool,
    /// A shutdown has begun, so a batch waits for nothing more.
    pub(super) closing: bool,
    /// Suspects are being run, so a batch waits for nothing more.
    pub(super) isolating: bool,
    /// Writes that the broker has refused and not yet accepted.
    pub(super) refusals: usize,
    /// Every message ever taken in, which lets a drain see that nothing moved.
    pub(super) received: u64,
    next_ticket: u64,
    pub(super) pace: Pace,
    /// Set while the reader waits for room: how many messages it has already asked for.
    pub(super) room_wanted: Option<usize>,
}

impl<R: Clone> Ledger<R> {
    pub(super) fn new(slots: usize) -> Self {
        Self {
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            slots: (0..slots).map(|_| None).collect(),
            running: 0,
            acks: Vec::new(),
            new_copies: Vec::new(),
            copies: HashMap::new(),
            copy_bytes: 0,
            releases: Vec::new(),
            handing_back: false,
            closing: false,
            isolating: false,
            refusals: 0,
            received: 0,
            next_ticket: 0,
            pace: Pace::default(),
            room_wanted: None,
        }
    }

    /// Returns how many there were.
    pub(super) fn receive(&mut self, deliveries: impl IntoIterator<Item = Delivery<R>>) -> usize {
        let (since, before, mut bytes) = (Instant::now(), self.waiting.len(), 0);
        self.waiting.extend(deliveries.into_iter().map(|delivery| {
            bytes += delivery.message.size();
            Waiting { delivery, since }
        }));
        let count = self.waiting.len() - before;
        if let Some(average) = bytes.checked_div(count) {
            self.pace.received(average);
        }
        self.waiting_bytes += bytes;
        self.received += count as u64;
        if self.handing_back {
            self.hand_back_waiting();
        }
        count
    }

    pub(super) fn start(&mut self, slot: usize, now: Instant) -> Option<Delivery<R>> {
        let Waiting { delivery, .. } = self.waiting.pop_front()?;
        self.waiting_bytes -= delivery.message.size();
        let (receipt, id) = (delivery.receipt.clone(), delivery.message.shared_id());
        self.slots[slot] = Some(Slot { receipt, id, since: now });
        self.running += 1;
        Some(delivery)
    }

    /// Frees the slot. Without a copy to write, its message is acked.
    pub(super) fn finish(
        &mut self,
        slot: usize,
        now: Instant,
        copy: Option<(Delivery<R>, CopyKind)>,
    ) {
        let Some(Slot { receipt, since, .. }) = self.slots[slot].take() else { return };
        self.running -= 1;
        self.pace.handled(now - since);
        match copy {
            None => self.acks.push(receipt),
            Some((delivery, kind)) => self.add_copy(delivery, kind),
        }
    }

    pub(super) fn add_copy(&mut self, delivery: Delivery<R>, kind: CopyKind) {
        self.next_ticket += 1;
        self.copies.insert(self.next_ticket, delivery.receipt.clone());
        self.copy_bytes += delivery.message.size();
        self.new_copies.push(Copy { ticket: self.next_ticket, delivery, kind });
    }

    pub(super) fn copy_written(&mut self, copy: &Copy<R>) {
        self.copies.remove(&copy.ticket);
        self.copy_bytes -= copy.delivery.message.size();
    }

    /// Marks everything that waits, and everything that still arrives, to be handed back.
    pub(super) fn hand_back_waiting(&mut self) {
        self.handing_back = true;
        self.releases.extend(self.waiting.iter().map(|it| it.delivery.receipt.clone()));
        self.drop_waiting();
        self.pace.reset();
    }

    pub(super) fn drop_waiting(&mut self) {
        self.waiting.clear();
        self.waiting_bytes = 0;
    }

    /// How many more messages to fetch when `requested` are on their way. Zero until that is enough
    /// to be worth a round trip.
    pub(super) fn room(&self, requested: usize) -> usize {
        if self.is_backed_up() || !self.releases.is_empty() {
            return 0;
        }
        let slots = self.slots.len();
        let ahead = if self.waiting_bytes < pace::MAX_BYTES { self.pace.ahead(slots) } else { 0 };
        let room = (slots + ahead).saturating_sub(self.running + self.waiting.len() + requested);
        if room >= ahead / 4 { room } else { 0 }
    }

    /// The most messages to hold at once, at the present pace.
    pub(super) fn window(&self) -> usize {
        self.slots.len() + self.pace.ahead(self.slots.len())
    }

    pub(super) fn unsettled(&self) -> usize {
        self.acks.len() + self.copies.len()
    }

    pub(super) fn is_stalled_by_refusals(&self) -> bool {
        // A broker that pushes up to a limit sends no more while that many are unsettled.
        let is_blocked =
            self.unsettled() >= self.window() && self.running + self.waiting.len() == 0;
        self.refusals > 0
            && (is_blocked || self.isolating || self.is_backed_up() || !self.releases.is_empty())
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.unsettled() >= MAX_UNSETTLED || self.copy_bytes >= MAX_COPY_BYTES
    }

    /// Whether what was started from `since` on is done, as far as the broker lets it be.
    pub(super) fn is_done_since(&self, since: Option<Instant>) -> bool {
        let is_running =
            self.slots.iter().flatten().any(|slot| since.is_none_or(|since| slot.since >= since));
        !is_running && self.waiting.is_empty() && self.unsettled() <= self.refusals
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.len() + self.running + self.unsettled() + self.releases.len() == 0
    }

    /// When the longest-running delivery began, and its message's id.
    pub(super) fn oldest_running(&self) -> Option<(Instant, Option<SmolStr>)> {
        let oldest = self.slots.iter().flatten().min_by_key(|slot| slot.since)?;
        Some((oldest.since, oldest.id.clone()))
    }

    pub(super) fn receipts(&self) -> Vec<R> {
        let running = self.slots.iter().flatten().map(|slot| &slot.receipt);
        let waiting = self.waiting.iter().map(|it| &it.delivery.receipt);
        let settling = self.acks.iter().chain(self.copies.values()).chain(&self.releases);
        running.chain(waiting).chain(settling).cloned().collect()
    }
}
