//! The acks and other writes that the broker has yet to accept.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::write::Write;

/// Reading pauses while this many messages, or copies of this many bytes, await the broker.
const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: usize = 16 * 1024 * 1024;

/// Names one [`Write`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Ticket(u64);

pub(super) struct Unsettled<R> {
    /// Oldest first. They stay here until the broker answers.
    acks: Vec<R>,
    writes: HashMap<Ticket, Arc<Write<R>>>,
    unsent: Vec<(Ticket, Arc<Write<R>>)>,
    refused: HashSet<Ticket>,
    last_ticket: u64,
    /// Totals over `writes`.
    messages: usize,
    bytes: usize,
    /// The writes that reading waits for.
    moves: HashSet<Ticket>,
}

impl<R: Clone> Unsettled<R> {
    pub(super) fn new() -> Self {
        Self {
            acks: Vec::new(),
            writes: HashMap::new(),
            unsent: Vec::new(),
            refused: HashSet::new(),
            last_ticket: 0,
            messages: 0,
            bytes: 0,
            moves: HashSet::new(),
        }
    }

    pub(super) fn add_ack(&mut self, receipt: R) {
        self.acks.push(receipt);
    }

    pub(super) fn acks(&self) -> &[R] {
        &self.acks
    }

    /// The broker has answered for the oldest `count` acks, and has accepted all but `failed`.
    pub(super) fn acks_answered(&mut self, count: usize, failed: Vec<R>) {
        self.acks.drain(..count);
        if !failed.is_empty() {
            self.add(Write::Ack(failed));
        }
    }

    pub(super) fn add(&mut self, write: Write<R>) {
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.messages += write.receipts().count();
        self.bytes += write.bytes();
        if write.is_move() {
            self.moves.insert(ticket);
        }
        let write = Arc::new(write);
        self.unsent.push((ticket, Arc::clone(&write)));
        self.writes.insert(ticket, write);
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn take_unsent(&mut self) -> Vec<(Ticket, Arc<Write<R>>)> {
        std::mem::take(&mut self.unsent)
    }

    pub(super) fn mark_refused(&mut self, ticket: Ticket) {
        self.refused.insert(ticket);
        // The broker may be full, and then only consuming makes room for the copy.
        if self.writes.get(&ticket).is_some_and(|write| matches!(**write, Write::Quarantine(_))) {
            self.moves.remove(&ticket);
        }
    }

    pub(super) fn is_refused(&self, ticket: Ticket) -> bool {
        self.refused.contains(&ticket)
    }

    pub(super) fn mark_accepted(&mut self, ticket: Ticket) {
        let Some(write) = self.writes.remove(&ticket) else { return };
        self.refused.remove(&ticket);
        self.messages -= write.receipts().count();
        self.bytes -= write.bytes();
        self.moves.remove(&ticket);
    }

    /// In messages.
    pub(super) fn len(&self) -> usize {
        self.acks.len() + self.messages
    }

    pub(super) fn is_full(&self) -> bool {
        self.len() >= MAX_MESSAGES || self.bytes >= MAX_BYTES
    }

    pub(super) fn has_moves(&self) -> bool {
        !self.moves.is_empty()
    }

    pub(super) fn has_refusals(&self) -> bool {
        !self.refused.is_empty()
    }

    /// Whether the broker has answered everything, if only with a refusal.
    pub(super) fn is_answered(&self) -> bool {
        self.acks.is_empty() && self.writes.len() == self.refused.len()
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &R> {
        self.acks.iter().chain(self.writes.values().flat_map(|write| write.receipts()))
    }
}
