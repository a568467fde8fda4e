//! The memory bus's dead letters and counts.

use super::MemoryBus;
use crate::Result;
use crate::adapter::{Counts, Decide, Fate, Subscription};

impl MemoryBus {
    pub(super) fn visit(&self, subscriptions: &[Subscription], decide: Decide<'_>) -> Result<()> {
        // A copy, because `decide` may use the bus.
        let letters: Vec<_> = self.shared.broker.lock().records.dead().cloned().collect();
        for dead in letters {
            let Some(subscription) = subscriptions.iter().find(|it| it.is_same(&dead.subscription))
            else {
                continue;
            };
            let fate = decide(subscription, dead.letter());
            let mut broker = self.shared.broker.lock();
            let queue = broker
                .queues
                .iter()
                .position(|it| it.subscription.is_same(subscription) && it.members > 0);
            match (fate, queue) {
                (Fate::Stop, _) => break,
                (Fate::Keep, _) => {}
                (Fate::Purge, _) => drop(broker.records.remove_dead(dead.serial)),
                (Fate::Redrive, None) => {
                    return Err("a memory bus can only redrive to a running consumer".into());
                }
                (Fate::Redrive, Some(index)) => {
                    if broker.records.remove_dead(dead.serial) {
                        broker.queues[index].push(dead.message.with_failures(0));
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn count(&self, subscription: &Subscription) -> Counts {
        let broker = self.shared.broker.lock();
        let queue = broker.queues.iter().find(|queue| queue.subscription.is_same(subscription));
        let (ready, delayed) =
            queue.map_or((0, 0), |queue| (queue.ready.len(), queue.delayed.len()));
        Counts { backlog: Some(ready as u64), delayed: Some(delayed as u64), ..Counts::default() }
    }
}
