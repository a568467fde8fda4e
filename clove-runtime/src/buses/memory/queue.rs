//! One subscription's queue.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::{Mutex, Notify, watch};
use tokio::time::Instant;

use crate::Message;
use crate::adapter::Subscription;

const MAX_BYTES: usize = 64 * 1024 * 1024;

pub(super) struct Queue {
    pub(super) subscription: Subscription,
    /// The sources that read it.
    pub(super) members: usize,
    pub(super) ready: VecDeque<Message>,
    /// Retries and delayed messages, by due time. The number keeps equal times apart.
    pub(super) delayed: BTreeMap<(Instant, u64), Message>,
    retries: u64,
    bytes: usize,
    pub(super) signals: Arc<Signals>,
}

/// What the queue's sources wait on, outside the broker's lock.
#[derive(Default)]
pub(super) struct Signals {
    pub(super) changed: Notify,
    pub(super) is_paused: watch::Sender<bool>,
    /// Held by the active replica of an exclusive subscription.
    pub(super) lock: Arc<Mutex<()>>,
}

impl Queue {
    pub(super) fn new(subscription: Subscription) -> Self {
        Self {
            subscription,
            members: 0,
            ready: VecDeque::new(),
            delayed: BTreeMap::new(),
            retries: 0,
            bytes: 0,
            signals: Arc::default(),
        }
    }

    pub(super) fn leave(&mut self) {
        self.members -= 1;
        if self.members == 0 {
            *self = Self {
                signals: Arc::clone(&self.signals),
                ..Self::new(self.subscription)
            };
        }
    }

    /// Whether it holds `times` its limit. Retries count, which is what bounds them.
    pub(super) fn is_full(&self, capacity: usize, times: usize) -> bool {
        (self.ready.len() + self.delayed.len()) / times >= capacity
            || self.bytes / times >= MAX_BYTES
    }

    pub(super) fn push(&mut self, message: Message) {
        self.bytes += message.size();
        self.ready.push_back(message);
        if self.ready.len() == 1 {
            self.signals.changed.notify_waiters();
        }
    }

    pub(super) fn push_front(&mut self, message: Message) {
        self.bytes += message.size();
        self.ready.push_front(message);
        self.signals.changed.notify_waiters();
    }

    pub(super) fn delay(&mut self, message: Message, due: Instant) {
        self.bytes += message.size();
        self.retries += 1;
        self.delayed.insert((due, self.retries), message);
        self.signals.changed.notify_waiters();
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.delayed.first_key_value().map(|((due, _), _)| *due)
    }

    /// Due retries go first, so that a long queue does not stretch their delay.
    pub(super) fn take(&mut self, now: Instant) -> Option<Message> {
        let due = self
            .delayed
            .first_entry()
            .filter(|entry| entry.key().0 <= now);
        let message = due
            .map(|entry| entry.remove())
            .or_else(|| self.ready.pop_front())?;
        self.bytes -= message.size();
        Some(message)
    }
}
