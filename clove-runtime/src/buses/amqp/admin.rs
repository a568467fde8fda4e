//! The counts, the `check` command, and where the dead letters are.

use std::sync::Arc;

use super::broker::Broker;
use super::cursor::{DeadQueue, LetterCursor};
use super::link::Link;
use super::pause::PauseFlag;
use super::sweep::Sweep;
use super::topology::{Format, LANES, Lane, quorum};
use crate::Result;
use crate::adapter::{Admin, BoxFuture, Counts, Cursor, Subscription};

pub(super) struct RabbitAdmin(pub(super) Arc<Broker>);

/// One of a subscription's queues that exists.
struct Found {
    lane: Lane,
    name: String,
    length: u32,
}

impl Found {
    fn is_dead(&self) -> bool {
        matches!(self.lane, Lane::Dead | Lane::Unreadable)
    }
}

impl RabbitAdmin {
    /// Format 1's come before format 2's.
    async fn find_queues(&self, link: &Link, subscription: &Subscription) -> Result<Vec<Found>> {
        let former = self.0.queues(subscription, Format::One);
        let current = self.0.queues(subscription, Format::Two);
        let mut candidates = Vec::new();
        if self.0.has_seen_format_1().await? {
            let lanes = [Lane::Dead, Lane::Quarantine, Lane::Retry];
            candidates.extend(lanes.map(|lane| (lane, former.of(lane))));
        }
        candidates.extend(LANES.map(|lane| (lane, current.of(lane))));

        let mut found = Vec::new();
        for (lane, name) in candidates {
            if let Some(length) = link.length_if_present(name).await? {
                found.push(Found {
                    lane,
                    name: name.to_owned(),
                    length,
                });
            }
        }
        Ok(found)
    }

    async fn lock_dead_queues(
        &self,
        sweep: &Sweep<'_>,
        subscriptions: &[Subscription],
    ) -> Result<Vec<DeadQueue>> {
        // In one order for everyone, so that two listings never wait for each other.
        let main_queue = |it| self.0.queues(it, Format::Two).of(Lane::Main).to_owned();
        let mut locks: Vec<_> = subscriptions.iter().map(main_queue).collect();
        locks.sort();
        for queue in &locks {
            sweep.lock(queue).await?;
        }

        let mut dead_queues = Vec::new();
        for subscription in subscriptions {
            let queues = self.find_queues(&sweep.link, subscription).await?;
            // With no such queue, a write finds no route.
            let newest = |lane| match queues.iter().rfind(|queue| queue.lane == lane) {
                Some(queue) => queue.name.clone(),
                None => String::new(),
            };
            for queue in queues
                .iter()
                .filter(|queue| queue.is_dead() && queue.length > 0)
            {
                dead_queues.push(DeadQueue {
                    subscription: *subscription,
                    lane: queue.lane,
                    name: queue.name.clone(),
                    length: queue.length,
                    keep_in: newest(Lane::Dead),
                    redrive_to: newest(Lane::Retry),
                });
            }
        }
        // These come last, because they can break the connection that holds the locks.
        dead_queues.sort_by_key(|queue| queue.lane == Lane::Unreadable);
        Ok(dead_queues)
    }
}

impl Admin for RabbitAdmin {
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>> {
        Box::pin(async move {
            let queues = self.find_queues(&self.0.consuming, subscription).await?;
            let total = |is_dead| {
                let counted = queues.iter().filter(|queue| queue.is_dead() == is_dead);
                counted.map(|queue| u64::from(queue.length)).sum()
            };
            let mut counts = Counts::absent();
            if !queues.is_empty() {
                counts.absent = false;
                counts.backlog = Some(total(false));
                counts.dead = Some(total(true));
            }
            Ok(counts)
        })
    }

    fn dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
    ) -> BoxFuture<'a, Result<Vec<Box<dyn Cursor + 'a>>>> {
        Box::pin(async move {
            let sweep = Sweep::new(&self.0);
            let queues = self.lock_dead_queues(&sweep, subscriptions).await?;
            Ok(vec![
                Box::new(LetterCursor::new(sweep, queues).await) as Box<dyn Cursor>
            ])
        })
    }

    fn set_paused<'a>(
        &'a self,
        subscription: &'a Subscription,
        is_paused: bool,
    ) -> BoxFuture<'a, Result<()>> {
        let flag = PauseFlag::new(&self.0, &self.0.queues(subscription, Format::Two));
        Box::pin(async move { flag.set(is_paused).await })
    }

    fn inspect<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let broker = &self.0;
            let queues = broker.queues_to_use(subscription).await?;
            if !broker.options.declare {
                if subscription.exclusive {
                    broker
                        .declarer()
                        .await?
                        .queue(&queues.lock(), quorum())
                        .await?;
                }
                return broker.declare_all(&queues).await;
            }
            // Only a declaration compares a queue's arguments. On one that exists, it changes nothing.
            for lane in LANES {
                if broker.consuming.has_queue(queues.of(lane)).await? {
                    broker
                        .declarer()
                        .await?
                        .queue(queues.of(lane), queues.arguments(lane))
                        .await?;
                }
            }
            Ok(())
        })
    }
}
