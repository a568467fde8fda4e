//! Empties the queues that no consumer reads: format 1's, and the one where RabbitMQ puts a message
//! that it has given up on.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::broker::Broker;
use super::error::is_unparsable;
use super::sender::Publish;
use super::sweep::{Item, Sweep};
use super::topology::{Format, Lane, Queues};
use super::{delay, letter, wire};
use crate::Result;
use crate::buses::shared::envelope;

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Leftovers {
    broker: Arc<Broker>,
    /// Subscriptions that the task has yet to pick up.
    added: Mutex<Vec<Watched>>,
    /// By the name of the subscription's main queue.
    problems: Mutex<HashMap<String, String>>,
}

struct Watched {
    queues: Weak<Queues>,
    /// Format 1's queues, until they are found to be missing. Clove 0.1 can fill them at any time.
    former: Vec<Lane>,
    /// The unreadable queue's length when its head could not be parsed. It is left alone until that
    /// changes.
    stuck_at: u32,
}

impl Leftovers {
    pub(super) fn new(broker: &Arc<Broker>) -> Self {
        Self {
            broker: Arc::clone(broker),
            added: Mutex::default(),
            problems: Mutex::default(),
        }
    }

    pub(super) async fn add(&self, queues: &Arc<Queues>) -> Result<()> {
        let mut former = Vec::new();
        if queues.format == Format::Two && self.broker.has_seen_format_1().await? {
            former = vec![Lane::Retry, Lane::Dead];
        }
        self.added.lock().push(Watched {
            queues: Arc::downgrade(queues),
            former,
            stuck_at: 0,
        });
        Ok(())
    }

    pub(super) fn problem(&self, main_queue: &str) -> Option<String> {
        self.problems.lock().get(main_queue).cloned()
    }

    pub(super) async fn run(self: Arc<Self>) {
        let mut all = Vec::new();
        // Only a start can have brought back the queue of a parked retry.
        let mut must_unpark = true;
        loop {
            all.append(&mut self.added.lock());
            let mut problems = HashMap::new();
            for watched in &mut all {
                if let Some(queues) = watched.queues.upgrade()
                    && let Err(error) = self.empty(watched, &queues).await
                {
                    let problem = format!("messages could not be moved on: {error}");
                    problems.insert(queues.of(Lane::Main).to_owned(), problem);
                }
            }
            *self.problems.lock() = problems;
            if !self.broker.sleep(INTERVAL).await {
                return;
            }
            must_unpark = must_unpark && self.unpark().await.is_err();
        }
    }

    async fn empty(&self, watched: &mut Watched, queues: &Queues) -> Result<()> {
        let link = &self.broker.consuming;
        let lock = Some(queues.of(Lane::Main));
        let former = self.broker.queues(&queues.subscription, Format::One);
        let mut moved = Ok(());
        for lane in watched.former.clone() {
            match link.length_if_present(former.of(lane)).await? {
                None => watched.former.retain(|known| *known != lane),
                Some(0) => {}
                Some(_) => {
                    // A listing reads only the dead letters.
                    let lock = lock.filter(|_| lane == Lane::Dead);
                    let copy = |item: &Item| {
                        item.copy_to(queues.of(lane), wire::headers(&item.properties))
                    };
                    moved = moved.and(self.move_all(lane, former.of(lane), lock, copy).await);
                }
            }
        }

        let unreadable = queues.of(Lane::Unreadable);
        let count = link.length_if_present(unreadable).await?.unwrap_or(0);
        if count == 0 || count == watched.stuck_at {
            return moved;
        }
        let copy = |item: &Item| copy_unreadable(queues, item);
        match self
            .move_all(Lane::Unreadable, unreadable, lock, copy)
            .await
        {
            Err(error) if is_unparsable(&error) => {
                watched.stuck_at = count;
                moved
            }
            result => moved.and(result),
        }
    }

    /// Routes format 1's parked retries again. Those that still have no queue are parked again.
    async fn unpark(&self) -> Result<()> {
        let broker = &self.broker;
        if !broker.has_seen_format_1().await?
            || broker
                .consuming
                .length_if_present(delay::PARKED)
                .await?
                .unwrap_or(0)
                == 0
        {
            return Ok(());
        }
        self.move_all(Lane::Retry, delay::PARKED, None, |item| {
            item.republish_to(delay::EXIT)
        })
        .await
    }

    async fn move_all(
        &self,
        lane: Lane,
        queue: &str,
        lock: Option<&str>,
        copy: impl Fn(&Item) -> Publish,
    ) -> Result<()> {
        let sweep = Sweep::new(&self.broker);
        let moving = async {
            sweep.writer.check_writable().await?;
            if let Some(lock) = lock {
                sweep.lock(lock).await?;
            }
            let count = sweep.link.length_if_present(queue).await?.unwrap_or(0);
            let mut pages = sweep.pages(lane, queue, count).await?;
            while pages.remaining() > 0 && !self.broker.stop.is_cancelled() {
                let page = pages.next(usize::MAX).await?;
                let copies = page.iter().map(|item| (item.tag, copy(item))).collect();
                pages.replace(&sweep.writer, copies).await?;
            }
            Ok(())
        };
        let moved = moving.await;
        sweep.close().await;
        moved
    }
}

fn copy_unreadable(queues: &Queues, item: &Item) -> Publish {
    let (message, headers) = letter::read(&queues.subscription, item);
    // Since it can be read after all, it was only requeued too often, as when restarts meet an alarm.
    if wire::death_reason(&item.properties).as_deref() == Some("delivery_limit") {
        let headers = envelope::copy(&message, message.headers());
        return item.copy_to(queues.of(Lane::Quarantine), headers);
    }
    item.copy_to(queues.of(Lane::Dead), headers)
}
