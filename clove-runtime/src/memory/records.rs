//! The memory bus's record of what was published and what was dead-lettered.

use std::collections::VecDeque;
use std::time::SystemTime;

use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use crate::adapter::{Outgoing, Subscription};
use crate::codec::Format;
use crate::{DeadLetter, Headers, Message};

const MIB: usize = 1024 * 1024;

/// A message that was published on a memory bus. The latest 10,000 are kept, up to 16 MiB.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Published {
    /// The channel.
    pub channel: String,
    /// The decoded body, or `Null` if it does not decode.
    pub payload: Value,
    /// The body as it was sent.
    #[serde(skip)]
    pub body: Bytes,
    /// The producer's id.
    pub id: Option<String>,
    /// The partition key.
    pub key: Option<String>,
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
    published: Ring<Outgoing>,
    dead: Ring<Dead>,
    last_serial: u64,
}

impl Default for Records {
    fn default() -> Self {
        Self {
            published: Ring::new(10_000, 16 * MIB),
            dead: Ring::new(100_000, 64 * MIB),
            last_serial: 0,
        }
    }
}

impl Records {
    pub(super) fn add_published(&mut self, message: Option<Outgoing>) {
        if let Some(message) = message {
            self.published.push(message.body().len() + message.metadata_len(), message);
        }
    }

    pub(super) fn add_dead(
        &mut self,
        subscription: Subscription,
        message: &Message,
        reason: &str,
        failures: u32,
    ) {
        self.last_serial += 1;
        let (serial, message, reason) = (self.last_serial, message.clone(), reason.to_owned());
        let size = message.size() + reason.len();
        self.dead.push(
            size,
            Dead { serial, subscription, message, reason, failures, at: SystemTime::now() },
        );
    }

    /// Returns whether it was still there.
    #[cfg(feature = "dead-letters")]
    pub(super) fn remove_dead(&mut self, serial: u64) -> bool {
        let index = self.dead.items.binary_search_by_key(&serial, |(_, dead)| dead.serial);
        let removed = index.ok().and_then(|index| self.dead.items.remove(index));
        removed.inspect(|(size, _)| self.dead.bytes -= size).is_some()
    }

    pub(super) fn published(&self, format: &Format) -> Vec<Published> {
        let record = |(_, message): &(_, Outgoing)| Published {
            channel: message.channel().to_owned(),
            payload: format.decode(message.body()).unwrap_or_default(),
            body: message.body().clone(),
            id: message.id().map(str::to_owned),
            key: message.key().map(str::to_owned),
            headers: message.headers().clone(),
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
        Self { items: VecDeque::new(), bytes: 0, max_items, max_bytes }
    }

    fn push(&mut self, size: usize, item: T) {
        self.bytes += size;
        while (self.items.len() >= self.max_items || self.bytes > self.max_bytes)
            && let Some((size, _)) = self.items.pop_front()
        {
            self.bytes -= size;
        }
        self.items.push_back((size, item));
    }
}
