//! The acks and other writes that the broker has yet to accept.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::keys::Key;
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
    /// For an ordered consumer: the key of each of `acks`, and the keys that wait for each write.
    ack_keys: Vec<Key>,
    write_keys: HashMap<Ticket, Vec<Key>>,
    /// Keys whose head has been settled since the ledger last looked.
    settled_keys: VecDeque<Key>,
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
            ack_keys: Vec::new(),
            write_keys: HashMap::new(),
            settled_keys: VecDeque::new(),
            writes: HashMap::new(),
            unsent: Vec::new(),
            refused: HashSet::new(),
            last_ticket: 0,
            messages: 0,
            bytes: 0,
            moves: HashSet::new(),
        }
    }

    pub(super) fn add_ack(&mut self, receipt: R, key: Option<Key>) {
        self.acks.push(receipt);
        self.ack_keys.extend(key);
    }

    pub(super) fn acks(&self) -> &[R] {
        &self.acks
    }

    /// The broker has answered for the oldest `count` acks, and has accepted all but those at the
    /// positions `failed`, which are in order.
    pub(super) fn acks_answered(&mut self, count: usize, failed: &[usize]) {
        let mut failed_keys = Vec::new();
        for (position, key) in self
            .ack_keys
            .drain(..count.min(self.ack_keys.len()))
            .enumerate()
        {
            match failed.binary_search(&position) {
                Ok(_) => failed_keys.push(key),
                Err(_) => self.settled_keys.push_back(key),
            }
        }
        if !failed.is_empty() {
            let receipts = failed
                .iter()
                .map(|&position| self.acks[position].clone())
                .collect();
            self.add(Write::Ack(receipts), failed_keys);
        }
        self.acks.drain(..count);
    }

    pub(super) fn pop_settled_key(&mut self) -> Option<Key> {
        self.settled_keys.pop_front()
    }

    /// The next message of each of `keys` waits for this write.
    pub(super) fn add(&mut self, write: Write<R>, keys: impl IntoIterator<Item = Key>) {
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.messages += write.receipts().count();
        self.bytes += write.bytes();
        if write.is_move() {
            self.moves.insert(ticket);
        }
        let keys = Vec::from_iter(keys);
        if !keys.is_empty() {
            self.write_keys.insert(ticket, keys);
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
    }

    /// Lets reading go on without this move.
    pub(super) fn stop_waiting_for(&mut self, ticket: Ticket) {
        self.moves.remove(&ticket);
    }

    pub(super) fn is_refused(&self, ticket: Ticket) -> bool {
        self.refused.contains(&ticket)
    }

    pub(super) fn mark_accepted(&mut self, ticket: Ticket) {
        let Some(write) = self.writes.remove(&ticket) else {
            return;
        };
        self.refused.remove(&ticket);
        self.settled_keys
            .extend(self.write_keys.remove(&ticket).into_iter().flatten());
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
        self.acks
            .iter()
            .chain(self.writes.values().flat_map(|write| write.receipts()))
    }
}
