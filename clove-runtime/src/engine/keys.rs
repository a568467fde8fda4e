//! Order by key: of the messages with one key, only the oldest, the *head*, may run. The next
//! follows once the broker has accepted the head's verdict, so that a crash can repeat only the
//! latest message of a key, and never an earlier one after it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use smol_str::SmolStr;
use tokio::time::Instant;

use super::delivery::Delivery;
use crate::retry::LONGEST_DELAY;

/// Reading pauses while this many messages, or this many bytes, are held back.
const MAX_MESSAGES: usize = 10_000;
const MAX_BYTES: usize = 16 * 1024 * 1024;

/// Messages with no key share the empty one.
pub(super) type Key = SmolStr;

/// The messages that are held back: behind their key's head, or until their retry is due.
pub(super) struct Keys<R> {
    /// Each key that has a head in this process, and the messages behind that, oldest first.
    behind: HashMap<Key, VecDeque<Delivery<R>>>,
    /// Heads that wait for a retry, by due time. The number keeps equal times apart.
    retries: BTreeMap<(Instant, u64), Delivery<R>>,
    last_retry: u64,
    /// Keys whose head has gone to the quarantine, and is to come back from there.
    quarantined: HashSet<Key>,
    len: usize,
    bytes: usize,
}

impl<R> Keys<R> {
    pub(super) fn new() -> Self {
        Self {
            behind: HashMap::new(),
            retries: BTreeMap::new(),
            last_retry: 0,
            quarantined: HashSet::new(),
            len: 0,
            bytes: 0,
        }
    }

    /// Takes a message that has arrived. Returns it if it is its key's head.
    pub(super) fn admit(&mut self, delivery: Delivery<R>) -> Option<Delivery<R>> {
        self.admit_with(delivery, VecDeque::push_back)
    }

    /// Like [`admit`](Self::admit), for a message from the quarantine, which only heads go to.
    pub(super) fn readmit(&mut self, delivery: Delivery<R>) -> Option<Delivery<R>> {
        if self.quarantined.remove(&delivery.message.order_key()) {
            return Some(delivery);
        }
        self.admit_with(delivery, VecDeque::push_front)
    }

    fn admit_with(
        &mut self,
        delivery: Delivery<R>,
        enqueue: fn(&mut VecDeque<Delivery<R>>, Delivery<R>),
    ) -> Option<Delivery<R>> {
        match self.behind.entry(delivery.message.order_key()) {
            Entry::Vacant(entry) => {
                entry.insert(VecDeque::new());
                Some(delivery)
            }
            Entry::Occupied(entry) => {
                self.len += 1;
                self.bytes += delivery.message.size();
                enqueue(entry.into_mut(), delivery);
                None
            }
        }
    }

    /// The key's head is done with. Returns the next one.
    pub(super) fn advance(&mut self, key: &Key) -> Option<Delivery<R>> {
        let Some(next) = self.behind.get_mut(key)?.pop_front() else {
            self.behind.remove(key);
            return None;
        };
        Some(self.uncount(next))
    }

    pub(super) fn mark_quarantined(&mut self, head: &Delivery<R>) {
        self.quarantined.insert(head.message.order_key());
    }

    /// The keys whose head went to the quarantine and was not found there, as after a dead letter.
    pub(super) fn take_quarantined(&mut self) -> HashSet<Key> {
        std::mem::take(&mut self.quarantined)
    }

    pub(super) fn retry_at(&mut self, due: Instant, head: Delivery<R>) {
        self.len += 1;
        self.bytes += head.message.size();
        self.last_retry += 1;
        self.retries.insert((due, self.last_retry), head);
    }

    /// Keeps a head whose retry another replica has scheduled. Returns one that may start.
    pub(super) fn hold_until_due(&mut self, head: Delivery<R>) -> Option<Delivery<R>> {
        let Some(wait) = head.message.remaining_wait() else {
            return Some(head);
        };
        self.retry_at(Instant::now() + wait.min(LONGEST_DELAY), head);
        None
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.retries.first_key_value().map(|((due, _), _)| *due)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Delivery<R>> {
        let head = self
            .retries
            .first_entry()
            .filter(|entry| entry.key().0 <= now)?
            .remove();
        Some(self.uncount(head))
    }

    /// Removes the messages that `is_chosen` says. Returns the heads among them, and the others in
    /// their keys' order.
    pub(super) fn remove(
        &mut self,
        is_chosen: impl Fn(&R) -> bool,
    ) -> (Vec<Delivery<R>>, Vec<Delivery<R>>) {
        let heads = self
            .retries
            .extract_if(.., |_, head| is_chosen(&head.receipt));
        let heads: Vec<_> = heads.map(|(_, head)| head).collect();
        let mut others = Vec::new();
        for queue in self.behind.values_mut() {
            let (removed, kept): (VecDeque<_>, _) =
                queue.drain(..).partition(|it| is_chosen(&it.receipt));
            others.extend(removed);
            *queue = kept;
        }
        self.len -= heads.len() + others.len();
        self.bytes -= heads
            .iter()
            .chain(&others)
            .map(|it| it.message.size())
            .sum::<usize>();
        (heads, others)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_full(&self) -> bool {
        self.len >= MAX_MESSAGES || self.bytes >= MAX_BYTES
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &R> {
        self.retries
            .values()
            .chain(self.behind.values().flatten())
            .map(|it| &it.receipt)
    }

    fn uncount(&mut self, delivery: Delivery<R>) -> Delivery<R> {
        self.len -= 1;
        self.bytes -= delivery.message.size();
        delivery
    }
}
