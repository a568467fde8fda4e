//! Counts, pauses and dead letters.

use std::future::ready;
use std::time::Duration;

use clove_runtime::adapter::{Admin, BoxFuture, Counts, Cursor, Subscription};
use clove_runtime::{DeadLetter, Message, Result};

use super::{Flaw, Toy};

impl Admin for Toy {
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>> {
        let mut counts = Counts::default();
        counts.dead = self.queue(subscription, |queue| queue.dead.len() as u64);
        counts.absent = counts.dead.is_none() && !self.has(Flaw::NeverSaysAbsent);
        Box::pin(ready(Ok(counts)))
    }

    fn set_paused<'a>(
        &'a self,
        subscription: &'a Subscription,
        is_paused: bool,
    ) -> BoxFuture<'a, Result<()>> {
        let key = (subscription.channel, subscription.name);
        if is_paused {
            self.broker().paused.insert(key);
        } else {
            self.broker().paused.remove(&key);
        }
        Box::pin(ready(Ok(())))
    }

    fn dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
    ) -> BoxFuture<'a, Result<Vec<Box<dyn Cursor + 'a>>>> {
        let cursor = |subscription: &Subscription| {
            let unread = self
                .queue(subscription, |queue| queue.dead.clone())?
                .into_iter();
            let letters = Letters {
                toy: self,
                subscription: *subscription,
                unread,
                page: vec![],
            };
            Some(Box::new(letters) as Box<dyn Cursor>)
        };
        Box::pin(ready(Ok(subscriptions.iter().filter_map(cursor).collect())))
    }
}

struct Letters<'a> {
    toy: &'a Toy,
    subscription: Subscription,
    unread: std::vec::IntoIter<(DeadLetter, Message)>,
    page: Vec<(DeadLetter, Message)>,
}

impl Cursor for Letters<'_> {
    fn next_page(
        &mut self,
        limit: usize,
    ) -> BoxFuture<'_, Result<Vec<(Subscription, DeadLetter)>>> {
        self.page = self.unread.by_ref().take(limit).collect();
        let letters = self
            .page
            .iter()
            .map(|(letter, _)| (self.subscription, letter.clone()));
        Box::pin(ready(Ok(letters.collect())))
    }

    fn redrive<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        for (_, message) in positions.iter().map(|&position| &self.page[position]) {
            self.toy.queue(&self.subscription, |it| {
                it.push(message.clone().redriven(), Duration::ZERO)
            });
        }
        self.purge(positions)
    }

    fn purge<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        for (letter, _) in positions.iter().map(|&position| &self.page[position]) {
            self.toy.queue(&self.subscription, |it| {
                it.dead.retain(|(dead, _)| dead != letter)
            });
        }
        Box::pin(ready(Ok(())))
    }
}
