//! Routes each message to the queues that want it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use smol_str::{SmolStr, ToSmolStr};

use super::queue::Queue;
use super::records::Records;
use crate::Message;
use crate::adapter::{Outgoing, Subscription, topic_matches};

/// Channel names can be endless, as in `user.<id>`.
const MAX_CACHED_ROUTES: usize = 4096;

#[derive(Default)]
pub(super) struct Broker {
    /// Never removed, so an index names a queue for good.
    pub(super) queues: Vec<Queue>,
    /// The indices of the queues for each channel that was recently published to.
    routes: HashMap<SmolStr, Arc<[usize]>>,
    pub(super) records: Records,
    last_id: u64,
}

impl Broker {
    pub(super) fn join(&mut self, subscription: &Subscription) -> usize {
        let existing =
            self.queues.iter().position(|queue| queue.subscription.is_same(subscription));
        let index = existing.unwrap_or_else(|| {
            self.queues.push(Queue::new(*subscription));
            self.queues.len() - 1
        });
        self.queues[index].members += 1;
        self.routes.clear();
        index
    }

    pub(super) fn leave(&mut self, index: usize) {
        self.queues[index].leave();
        self.routes.clear();
    }

    /// Gives the message in `slot` to every queue or to none. Fails with the name of a full one.
    pub(super) fn offer(
        &mut self,
        slot: &mut Option<Outgoing>,
        capacity: usize,
        has_headroom: impl Fn() -> bool,
    ) -> Result<(), &'static str> {
        let Some(outgoing) = slot else { return Ok(()) };
        let route = self.route(outgoing.channel());
        for queue in route.iter().map(|&index| &self.queues[index]) {
            if queue.is_full(capacity, 1) && (!has_headroom() || queue.is_full(capacity, 2)) {
                return Err(queue.subscription.name);
            }
        }
        self.last_id += 1;
        let (serial, now) = (self.last_id.to_smolstr(), SystemTime::now());
        for &index in route.iter() {
            let queue = &mut self.queues[index];
            let mut message = Message::new(&queue.subscription, outgoing.body().clone())
                .with_channel(outgoing.channel())
                .with_id(outgoing.id().or(Some(&serial)))
                .with_key(outgoing.key())
                .with_timestamp(Some(now));
            if !outgoing.headers().is_empty() {
                message = message.with_headers(outgoing.headers().clone());
            }
            queue.push(message);
        }
        self.records.add_published(slot.take());
        Ok(())
    }

    fn route(&mut self, channel: &str) -> Arc<[usize]> {
        if let Some(route) = self.routes.get(channel) {
            return Arc::clone(route);
        }
        let wants = |Queue { subscription, members, .. }: &Queue| match subscription.pattern {
            _ if *members == 0 => false,
            true => topic_matches(subscription.channel, channel),
            false => subscription.channel == channel,
        };
        let route: Arc<[usize]> =
            (0..self.queues.len()).filter(|&index| wants(&self.queues[index])).collect();
        if self.routes.len() == MAX_CACHED_ROUTES {
            self.routes.clear();
        }
        self.routes.insert(channel.into(), Arc::clone(&route));
        route
    }
}
