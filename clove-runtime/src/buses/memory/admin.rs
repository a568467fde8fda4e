//! The memory bus's dead letters and counts.

use std::future::ready;
use std::sync::Arc;

use super::Shared;
use super::records::Dead;
use crate::adapter::{Admin, BoxFuture, Counts, Cursor, Subscription};
use crate::{BrokerError, DeadLetter, Result};

pub(super) struct MemoryAdmin(pub(super) Arc<Shared>);

impl Admin for MemoryAdmin {
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>> {
        let broker = self.0.broker.lock();
        let mut counts = Counts::absent();
        if let Some(index) = broker.queue_of(subscription) {
            counts = Counts::default();
            counts.backlog = Some(broker.queues[index].ready.len() as u64);
            counts.delayed = Some(broker.queues[index].delayed.len() as u64);
        }
        let dead = broker
            .records
            .dead()
            .filter(|dead| dead.subscription.is_same(subscription));
        counts.dead = Some(dead.count() as u64);
        Box::pin(ready(Ok(counts)))
    }

    fn set_paused<'a>(
        &'a self,
        subscription: &'a Subscription,
        is_paused: bool,
    ) -> BoxFuture<'a, Result<()>> {
        let mut broker = self.0.broker.lock();
        let index = broker.declare(subscription);
        broker.queues[index]
            .signals
            .is_paused
            .send_replace(is_paused);
        Box::pin(ready(Ok(())))
    }

    fn dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
    ) -> BoxFuture<'a, Result<Vec<Box<dyn Cursor + 'a>>>> {
        let is_wanted = |dead: &&Dead| {
            subscriptions
                .iter()
                .any(|it| it.is_same(&dead.subscription))
        };
        let letters: Vec<_> = self
            .0
            .broker
            .lock()
            .records
            .dead()
            .filter(is_wanted)
            .cloned()
            .collect();
        let cursor = Snapshot {
            shared: &self.0,
            unread: letters.into_iter(),
            page: Vec::new(),
        };
        Box::pin(ready(Ok(vec![Box::new(cursor) as Box<dyn Cursor>])))
    }
}

struct Snapshot<'a> {
    shared: &'a Shared,
    unread: std::vec::IntoIter<Dead>,
    page: Vec<Dead>,
}

impl Cursor for Snapshot<'_> {
    fn next_page(
        &mut self,
        limit: usize,
    ) -> BoxFuture<'_, Result<Vec<(Subscription, DeadLetter)>>> {
        self.page = self.unread.by_ref().take(limit).collect();
        let letters = self
            .page
            .iter()
            .map(|dead| (dead.subscription, dead.letter()));
        Box::pin(ready(Ok(letters.collect())))
    }

    fn redrive<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            let mut broker = self.shared.broker.lock();
            for dead in positions.iter().map(|&position| &self.page[position]) {
                let index = broker.queue_of(&dead.subscription).ok_or_else(|| {
                    BrokerError::refused("a memory bus can only redrive to a running consumer")
                })?;
                if broker.records.remove_dead(dead.serial) {
                    broker.queues[index].push(dead.message.clone().redriven());
                }
            }
            Ok(())
        })
    }

    fn purge<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        let mut broker = self.shared.broker.lock();
        for &position in positions {
            broker.records.remove_dead(self.page[position].serial);
        }
        Box::pin(ready(Ok(())))
    }
}
