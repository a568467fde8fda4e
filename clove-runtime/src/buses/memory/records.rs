//! The memory bus's record of what was published and what was dead-lettered.

use std::collections::VecDeque;
use std::time::SystemTime;

use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use crate::adapter::{Outgoing, Subscription};
use crate::{DeadLetter, Headers, Message};

const MIB: usize = 1024 * 1024;

/// A message that was published on a memory bus. The latest 10,000 are kept, up to 16 MiB.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Published {
    /// The channel.
    pub channel: String,
    /// The decoded body, or `Null` if it does not decode. An integer over 64 bits is a string here.
    pub payload: Value,
    /// The body as it was sent.
    #[serde(skip)]
    pub body: Bytes,
    /// The producer's id.
    pub id: Option<String>,
    /// The partition key.
    pub key: Option<String>,
    /// How long after the publish it is due.
    pub delay: Option<std::time::Duration>,
    /// The producer's headers.
    pub headers: Headers,
}

#[derive(Clone)]
pub(super) struct Dead {
    pub(super) serial: u64,
    pub(super) subscription: Subscription,
    pub(super) message: Message,
    reason: String,
    failures: u32,
    at: SystemTime,
}

impl Dead {
    pub(super) fn letter(&self) -> DeadLetter {
        DeadLetter::new(
            format!("dead-{}", self.serial),
            &self.message,
            &self.reason,
            self.failures,
            self.at,
        )
    }
}

pub(super) struct Records {
    /// Each with the length of its body. The bodies are copied end to end, which is quicker than sharing
    /// them and freeing them long after.
    published: Ring<(Outgoing, usize)>,
    bodies: VecDeque<u8>,
    dead: Ring<Dead>,
    last_serial: u64,
}

impl Default for Records {
    fn default() -> Self {
        Self {
            published: Ring::new(10_000, 16 * MIB),
            bodies: VecDeque::new(),
            dead: Ring::new(100_000, 64 * MIB),
            last_serial: 0,
        }
    }
}

impl Records {
    pub(super) fn add_body(&mut self, body: &[u8]) {
        self.bodies.extend(body);
    }

    /// Follows `add_body`.
    pub(super) fn add_published(&mut self, message: Option<Outgoing>, length: usize) {
        let Some(message) = message else { return };
        let forget = |(_, length)| drop(self.bodies.drain(..length));
        self.published
            .push(length + message.metadata_len(), (message, length), forget);
    }

    pub(super) fn add_dead(
        &mut self,
        subscription: Subscription,
        message: &Message,
        reason: &str,
        failures: u32,
    ) {
        self.last_serial += 1;
        let dead = Dead {
            serial: self.last_serial,
            subscription,
            message: message.clone(),
            reason: reason.to_owned(),
            failures,
            at: SystemTime::now(),
        };
        self.dead.push(message.size() + reason.len(), dead, drop);
    }

    /// Returns whether it was still there.
    pub(super) fn remove_dead(&mut self, serial: u64) -> bool {
        let index = self
            .dead
            .items
            .binary_search_by_key(&serial, |(_, dead)| dead.serial);
        let Some((size, _)) = index.ok().and_then(|index| self.dead.items.remove(index)) else {
            return false;
        };
        self.dead.bytes -= size;
        true
    }

    pub(super) fn published(&self, view: impl Fn(&[u8]) -> Value) -> Vec<Published> {
        let mut bodies = self.bodies.iter().copied();
        let record = |(_, (message, length)): &(_, (Outgoing, usize))| {
            let body: Bytes = bodies.by_ref().take(*length).collect();
            Published {
                channel: message.channel().to_owned(),
                payload: view(&body),
                body,
                id: message.id().map(str::to_owned),
                key: message.key().map(str::to_owned),
                delay: message.delay(),
                headers: message.headers().clone(),
            }
        };
        self.published.items.iter().map(record).collect()
    }

    pub(super) fn dead(&self) -> impl Iterator<Item = &Dead> {
        self.dead.items.iter().map(|(_, dead)| dead)
    }
}

/// The latest items, each with its size.
struct Ring<T> {
    items: VecDeque<(usize, T)>,
    bytes: usize,
    max_items: usize,
    max_bytes: usize,
}

impl<T> Ring<T> {
    fn new(max_items: usize, max_bytes: usize) -> Self {
        Self {
            items: VecDeque::new(),
            bytes: 0,
            max_items,
            max_bytes,
        }
    }

    fn push(&mut self, size: usize, item: T, mut forget: impl FnMut(T)) {
        self.bytes += size;
        while (self.items.len() >= self.max_items || self.bytes > self.max_bytes)
            && let Some((size, oldest)) = self.items.pop_front()
        {
            forget(oldest);
            self.bytes -= size;
        }
        self.items.push_back((size, item));
    }
}
