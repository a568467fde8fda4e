//! The messages that no handler has started, and which of them is next.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::delivery::Delivery;
use super::keys::{Key, Keys};
use super::poison::Policy;
use crate::Message;

pub(super) struct Waiting<R> {
    policy: Policy,
    /// Free to start, each with when it became so, oldest first.
    ready: VecDeque<(Delivery<R>, Instant)>,
    ready_bytes: usize,
    /// Possible poison messages, which are to be moved to the quarantine.
    suspects: Vec<Delivery<R>>,
    /// The group from the quarantine that runs next.
    group: VecDeque<Delivery<R>>,
    /// For an ordered consumer.
    keys: Option<Keys<R>>,
}

impl<R> Waiting<R> {
    pub(super) fn new(policy: Policy, ordered: bool) -> Self {
        Self {
            policy,
            ready: VecDeque::new(),
            ready_bytes: 0,
            suspects: Vec::new(),
            group: VecDeque::new(),
            keys: ordered.then(Keys::new),
        }
    }

    /// Takes a message that has arrived.
    pub(super) fn push(&mut self, delivery: Delivery<R>, now: Instant) {
        let Some(keys) = &mut self.keys else {
            return self.push_head(delivery, now);
        };
        if let Some(head) = keys
            .admit(delivery)
            .and_then(|head| keys.hold_until_due(head))
        {
            self.push_head(head, now);
        }
    }

    /// Takes a message from the quarantine, to run in the next group.
    pub(super) fn push_to_group(&mut self, delivery: Delivery<R>) {
        let head = match &mut self.keys {
            Some(keys) => keys
                .readmit(delivery)
                .and_then(|head| keys.hold_until_due(head)),
            None => Some(delivery),
        };
        self.group.extend(head);
    }

    /// Takes messages that are to go to the quarantine, whatever their count.
    pub(super) fn push_suspects(&mut self, suspects: Vec<Delivery<R>>) {
        self.suspects.extend(suspects);
    }

    fn push_head(&mut self, delivery: Delivery<R>, now: Instant) {
        if self.policy.is_suspect(&delivery.message) {
            self.suspects.push(delivery);
        } else {
            self.ready_bytes += delivery.message.size();
            self.ready.push_back((delivery, now));
        }
    }

    /// Takes back messages that were taken to start, and did not.
    pub(super) fn put_back(&mut self, deliveries: Vec<Delivery<R>>, now: Instant) {
        for delivery in deliveries.into_iter().rev() {
            self.ready_bytes += delivery.message.size();
            self.ready.push_front((delivery, now));
        }
    }

    /// Where the first ready message that `is_wanted` is.
    pub(super) fn find_ready(&self, is_wanted: impl Fn(&Message) -> bool) -> Option<usize> {
        self.ready
            .iter()
            .position(|(delivery, _)| is_wanted(&delivery.message))
    }

    pub(super) fn take_ready(&mut self, position: usize) -> Option<Delivery<R>> {
        self.ready_bytes -= self.ready.get(position)?.0.message.size();
        let taken = if position == 0 {
            self.ready.pop_front()
        } else {
            self.ready.remove(position)
        };
        taken.map(|(delivery, _)| delivery)
    }

    pub(super) fn take_from_group(&mut self) -> Option<Delivery<R>> {
        self.group.pop_front()
    }

    /// For the move to the quarantine. Their keys stay held back.
    pub(super) fn take_suspects(&mut self) -> Vec<Delivery<R>> {
        if let Some(keys) = &mut self.keys {
            for suspect in &self.suspects {
                keys.mark_quarantined(suspect);
            }
        }
        std::mem::take(&mut self.suspects)
    }

    /// Lets go of the keys whose head will not come back from the quarantine.
    pub(super) fn forget_quarantined(&mut self, now: Instant) {
        for key in self
            .keys
            .as_mut()
            .map(Keys::take_quarantined)
            .unwrap_or_default()
        {
            self.advance_key(&key, now);
        }
    }

    /// The key's head is done with, so the message behind it may start.
    pub(super) fn advance_key(&mut self, key: &Key, now: Instant) {
        if let Some(next) = self.keys.as_mut().and_then(|keys| keys.advance(key)) {
            self.push_head(next, now);
        }
    }

    pub(super) fn make_due_retries_ready(&mut self, now: Instant) {
        while let Some(head) = self.keys.as_mut().and_then(|keys| keys.pop_due(now)) {
            self.push_head(head, now);
        }
    }

    /// Removes the messages that `is_chosen` says, each key's in order.
    pub(super) fn remove(&mut self, is_chosen: impl Fn(&R) -> bool) -> Vec<Delivery<R>> {
        let now = Instant::now();
        let (mut heads, behind) = self
            .keys
            .as_mut()
            .map(|keys| keys.remove(&is_chosen))
            .unwrap_or_default();
        heads.extend(self.suspects.extract_if(.., |it| is_chosen(&it.receipt)));
        for delivery in std::mem::take(&mut self.group) {
            if is_chosen(&delivery.receipt) {
                heads.push(delivery);
            } else {
                self.group.push_back(delivery);
            }
        }
        for (delivery, since) in std::mem::take(&mut self.ready) {
            if is_chosen(&delivery.receipt) {
                self.ready_bytes -= delivery.message.size();
                heads.push(delivery);
            } else {
                self.ready.push_back((delivery, since));
            }
        }
        for head in &heads {
            self.advance_key(&head.message.order_key(), now);
        }
        heads.extend(behind);
        heads
    }

    /// Removes the ready messages, and leaves the group. Not for an ordered consumer.
    pub(super) fn remove_ready(&mut self) -> Vec<Delivery<R>> {
        self.ready_bytes = 0;
        self.ready.drain(..).map(|(delivery, _)| delivery).collect()
    }

    pub(super) fn keys(&self) -> Option<&Keys<R>> {
        self.keys.as_ref()
    }

    pub(super) fn keys_mut(&mut self) -> Option<&mut Keys<R>> {
        self.keys.as_mut()
    }

    pub(super) fn oldest_ready(&self) -> Option<&(Delivery<R>, Instant)> {
        self.ready.front()
    }

    pub(super) fn ready_len(&self) -> usize {
        self.ready.len()
    }

    pub(super) fn ready_bytes(&self) -> usize {
        self.ready_bytes
    }

    pub(super) fn group_len(&self) -> usize {
        self.group.len()
    }

    pub(super) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// How many are behind their key's head, or wait for a retry.
    pub(super) fn held_back(&self) -> usize {
        self.keys.as_ref().map_or(0, Keys::len)
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.keys.as_ref()?.next_due()
    }

    pub(super) fn len(&self) -> usize {
        self.ready.len() + self.suspects.len() + self.group.len() + self.held_back()
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &R> {
        let ready = self.ready.iter().map(|(delivery, _)| delivery);
        let heads = ready
            .chain(&self.suspects)
            .chain(&self.group)
            .map(|it| &it.receipt);
        heads.chain(self.keys.iter().flat_map(Keys::receipts))
    }
}
