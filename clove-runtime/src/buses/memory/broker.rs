//! Routes each message to the queues that want it.

use std::time::SystemTime;

use tokio::time::Instant;

use super::queue::Queue;
use super::records::Records;
use super::routes::Routes;
use crate::Message;
use crate::adapter::{Outgoing, Subscription};

#[derive(Default)]
pub(super) struct Broker {
    /// Never removed, so an index names a queue for good.
    pub(super) queues: Vec<Queue>,
    routes: Routes,
    pub(super) records: Records,
    last_id: u64,
}

impl Broker {
    /// The subscription's queue, which takes no messages until a source joins it.
    pub(super) fn declare(&mut self, subscription: &Subscription) -> usize {
        let existing = self
            .queues
            .iter()
            .position(|queue| queue.subscription.is_same(subscription));
        existing.unwrap_or_else(|| {
            self.queues.push(Queue::new(*subscription));
            self.queues.len() - 1
        })
    }

    pub(super) fn join(&mut self, subscription: &Subscription) -> usize {
        let index = self.declare(subscription);
        self.queues[index].members += 1;
        self.routes = Routes::default();
        index
    }

    /// The subscription's queue, if a consumer is reading it.
    pub(super) fn queue_of(&self, subscription: &Subscription) -> Option<usize> {
        self.queues
            .iter()
            .position(|it| it.members > 0 && it.subscription.is_same(subscription))
    }

    pub(super) fn leave(&mut self, index: usize) {
        self.queues[index].leave();
        self.routes = Routes::default();
    }

    /// Gives the message in `slot` to every queue or to none. Fails with the name of a full one.
    pub(super) fn offer(
        &mut self,
        slot: &mut Option<Outgoing>,
        capacity: usize,
        has_headroom: impl Fn() -> bool,
    ) -> Result<(), &'static str> {
        let Some(outgoing) = slot else { return Ok(()) };
        let route = self.routes.of(outgoing.channel(), &self.queues);
        for queue in route.iter().map(|&index| &self.queues[index]) {
            if queue.is_full(capacity, 1) && (!has_headroom() || queue.is_full(capacity, 2)) {
                return Err(queue.subscription.name);
            }
        }
        self.last_id += 1;
        let mut serial = itoa::Buffer::new();
        let now = SystemTime::now();
        let mut body = outgoing.take_body();
        let id = outgoing.id().unwrap_or(serial.format(self.last_id));
        let length = body.len();
        self.records.add_body(&body);
        for (position, &index) in (1..).zip(route) {
            let queue = &mut self.queues[index];
            // The first clone of a body allocates, and most channels have one subscription.
            let body = if position == route.len() {
                std::mem::take(&mut body)
            } else {
                body.clone()
            };
            let mut message = Message::new(&queue.subscription, body)
                .with_channel(outgoing.channel())
                .with_id(Some(id))
                .with_key(outgoing.key())
                .with_timestamp(Some(now));
            if !outgoing.headers().is_empty() {
                message = message.with_headers(outgoing.headers().clone());
            }
            match outgoing.delay() {
                None => queue.push(message),
                Some(delay) => queue.delay(message, Instant::now() + delay),
            }
        }
        self.records.add_published(slot.take(), length);
        Ok(())
    }
}
