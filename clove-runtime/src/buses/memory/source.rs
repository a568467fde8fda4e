//! One consumer's side of a queue.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout_at};

use super::Shared;
use super::queue::{Queue, Signals};
use crate::adapter::{Delivery, Inbox, Release, Source, Subscription, Terms};
use crate::{Headers, Result};

/// Publishers wait while messages are moved to the inbox.
const MAX_MOVE: usize = 64;

pub(super) struct MemorySource {
    shared: Arc<Shared>,
    index: usize,
    signals: Arc<Signals>,
    delays: bool,
    lock: Mutex<Option<OwnedMutexGuard<()>>>,
}

impl MemorySource {
    pub(super) fn join(shared: Arc<Shared>, subscription: &Subscription, delays: bool) -> Self {
        let mut broker = shared.broker.lock();
        let index = broker.join(subscription);
        let signals = Arc::clone(&broker.queues[index].signals);
        drop(broker);
        Self {
            shared,
            index,
            signals,
            delays,
            lock: Mutex::default(),
        }
    }

    fn queue<T>(&self, work: impl FnOnce(&mut Queue) -> T) -> T {
        work(&mut self.shared.broker.lock().queues[self.index])
    }

    async fn report_pauses(&self, inbox: &Inbox<()>) -> Result<()> {
        let mut is_paused = self.signals.is_paused.subscribe();
        loop {
            inbox.set_paused(*is_paused.borrow_and_update());
            is_paused.changed().await?;
        }
    }

    async fn move_messages(&self, inbox: &Inbox<()>) -> Result<()> {
        loop {
            let room = inbox.room(0).await.min(MAX_MOVE);
            let changed = self.signals.changed.notified();
            let (emptied, next_due) = self.queue(|queue| {
                // Under the queue's lock, so that a drain finds each message in one place or the other.
                let now = Instant::now();
                let messages = std::iter::from_fn(|| queue.take(now)).take(room);
                inbox.push(messages.map(|message| Delivery {
                    message,
                    receipt: (),
                }));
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
}

impl Source for MemorySource {
    type Receipt = ();

    async fn read(&self, inbox: &Inbox<()>) -> Result<()> {
        inbox.connected();
        tokio::select! {
            biased;
            failure = self.report_pauses(inbox) => failure,
            failure = self.move_messages(inbox) => failure,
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
        broker
            .records
            .add_dead(subscription, &delivery.message, reason, failures);
        Ok(())
    }

    fn terms(&self) -> Terms {
        Terms::default().in_process().release(Release::Free)
    }

    async fn release(&self, deliveries: &[Delivery<()>]) -> Result<()> {
        self.queue(|queue| {
            for delivery in deliveries.iter().rev() {
                queue.push_front(delivery.message.clone());
            }
        });
        Ok(())
    }

    async fn lock(&self) -> Result<bool> {
        if self.lock.lock().is_none() {
            let guard = Arc::clone(&self.signals.lock).lock_owned().await;
            *self.lock.lock() = Some(guard);
        }
        Ok(true)
    }

    async fn unlock(&self) -> Result<()> {
        *self.lock.lock() = None;
        Ok(())
    }

    fn backlog(&self, due_by: Option<Instant>) -> usize {
        self.queue(|queue| {
            let delayed = due_by.map_or(queue.delayed.len(), |by| {
                queue.delayed.range(..(by, u64::MAX)).count()
            });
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
