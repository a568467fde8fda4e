//! The messages that wait for a handler.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::delivery::Delivery;

pub(super) struct Waiting<R> {
    /// Each with when it arrived, oldest first.
    queue: VecDeque<(Delivery<R>, Instant)>,
    bytes: usize,
}

impl<R> Waiting<R> {
    pub(super) fn new() -> Self {
        Self { queue: VecDeque::new(), bytes: 0 }
    }

    pub(super) fn push(&mut self, delivery: Delivery<R>, now: Instant) {
        self.bytes += delivery.message.size();
        self.queue.push_back((delivery, now));
    }

    /// The next message to start.
    pub(super) fn pop(&mut self) -> Option<Delivery<R>> {
        let (delivery, _) = self.queue.pop_front()?;
        self.bytes -= delivery.message.size();
        Some(delivery)
    }

    /// Removes those that `is_chosen` says, oldest first.
    pub(super) fn remove(&mut self, is_chosen: impl Fn(&R) -> bool) -> Vec<Delivery<R>> {
        let mut removed = Vec::new();
        for (delivery, since) in std::mem::replace(self, Self::new()).queue {
            if is_chosen(&delivery.receipt) {
                removed.push(delivery);
            } else {
                self.push(delivery, since);
            }
        }
        removed
    }

    pub(super) fn oldest(&self) -> Option<&(Delivery<R>, Instant)> {
        self.queue.front()
    }

    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &R> {
        self.queue.iter().map(|(delivery, _)| &delivery.receipt)
    }
}
