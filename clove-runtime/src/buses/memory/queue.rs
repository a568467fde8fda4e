//! One subscription's queue, and the source that reads it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::Shared;
use crate::adapter::{Delivery, Inbox, Source, Subscription, Terms};
use crate::{Headers, Message, Result};

const MAX_BYTES: usize = 64 * 1024 * 1024;
/// Publishers wait while messages are moved to the inbox.
const MAX_MOVE: usize = 64;

pub(super) struct Queue {
    pub(super) subscription: Subscription,
    /// The sources that read it.
    pub(super) members: usize,
    pub(super) ready: VecDeque<Message>,
    /// Retries by due time. The number keeps equal times apart.
    pub(super) delayed: BTreeMap<(Instant, u64), Message>,
    retries: u64,
    bytes: usize,
    changed: Arc<Notify>,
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
            changed: Arc::default(),
        }
    }

    pub(super) fn leave(&mut self) {
        self.members -= 1;
        if self.members == 0 {
            *self = Self::new(self.subscription);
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
            self.changed.notify_waiters();
        }
    }

    fn delay(&mut self, message: Message, due: Instant) {
        self.bytes += message.size();
        self.retries += 1;
        self.delayed.insert((due, self.retries), message);
        self.changed.notify_waiters();
    }

    fn next_due(&self) -> Option<Instant> {
        self.delayed.first_key_value().map(|((due, _), _)| *due)
    }

    /// Due retries go first, so that a long queue does not stretch their delay.
    fn take(&mut self, now: Instant) -> Option<Message> {
        let due = self.delayed.first_entry().filter(|entry| entry.key().0 <= now);
        let message = due.map(|entry| entry.remove()).or_else(|| self.ready.pop_front())?;
        self.bytes -= message.size();
        Some(message)
    }
}

pub(super) struct MemorySource {
    shared: Arc<Shared>,
    index: usize,
    changed: Arc<Notify>,
    delays: bool,
}

impl MemorySource {
    pub(super) fn join(shared: Arc<Shared>, subscription: &Subscription, delays: bool) -> Self {
        let mut broker = shared.broker.lock();
        let index = broker.join(subscription);
        let changed = Arc::clone(&broker.queues[index].changed);
        drop(broker);
        Self { shared, index, changed, delays }
    }

    fn queue<T>(&self, work: impl FnOnce(&mut Queue) -> T) -> T {
        work(&mut self.shared.broker.lock().queues[self.index])
    }
}

impl Source for MemorySource {
    type Receipt = ();

    async fn read(&self, inbox: &Inbox<()>) -> Result<()> {
        inbox.connected();
        loop {
            let room = inbox.room(0).await.min(MAX_MOVE);
            let changed = self.changed.notified();
            let (emptied, next_due) = self.queue(|queue| {
                // Under the queue's lock, so that a drain finds each message in one place or the other.
                let now = Instant::now();
                let messages = std::iter::from_fn(|| queue.take(now)).take(room);
                inbox.push(messages.map(|message| Delivery { message, receipt: () }));
                (queue.ready.is_empty(), queue.next_due())
            });
            self.shared.has_room.notify_waiters();
            match next_due {
                _ if !emptied => {}
                Some(due) => drop(timeout_at(due, changed).await),
                None => changed.await,
            }
        }
    }

    async fn ack(&self, _receipts: &[()]) -> Result<()> {
        Ok(())
    }

    async fn retry(
        &self,
        delivery: &Delivery<()>,
        delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        let message = delivery.message.clone().with_headers(headers.clone());
        if self.delays && !delay.is_zero() {
            self.queue(|queue| queue.delay(message, Instant::now() + delay));
        } else {
            self.queue(|queue| queue.push(message));
        }
        Ok(())
    }

    async fn reject(&self, delivery: &Delivery<()>, reason: &str, failures: u32) -> Result<()> {
        let mut broker = self.shared.broker.lock();
        let subscription = broker.queues[self.index].subscription;
        broker.records.add_dead(subscription, &delivery.message, reason, failures);
        Ok(())
    }

    fn terms(&self) -> Terms {
        Terms::default().in_process()
    }

    fn backlog(&self, due_by: Option<Instant>) -> usize {
        self.queue(|queue| {
            let delayed = due_by
                .map_or(queue.delayed.len(), |by| queue.delayed.range(..(by, u64::MAX)).count());
            queue.ready.len() + delayed
        })
    }
}

impl Drop for MemorySource {
    fn drop(&mut self) {
        self.shared.broker.lock().leave(self.index);
        self.shared.has_room.notify_waiters();
    }
}
