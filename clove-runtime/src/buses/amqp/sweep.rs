//! Goes through the messages that a queue has now, a page at a time.
//!
//! RabbitMQ shows a message only by delivering it, and counts each return against a policy's
//! `delivery-limit`. So a caller that wants to leave a message writes it again, and removes the original.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use tokio::time::{Instant, timeout};

use super::broker::Broker;
use super::channel::{Channels, QueueChannel};
use super::error::{Refusal, from_client};
use super::link::Link;
use super::sender::Publish;
use super::topology::Lane;
use super::wire;
use super::writer::Writer;
use crate::adapter::Backoff;
use crate::buses::shared::stable_hash;
use crate::{BrokerError, Headers, Result};

const LOCK_PATIENCE: Duration = Duration::from_secs(60);
/// How long a page waits for a message before it asks whether someone else has taken the rest.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
const FIRST_PAGE: usize = 8;
const LARGEST_PAGE: usize = 128;
const PAGE_BYTES: usize = 4 * 1024 * 1024;

/// Has a connection of its own, so that nothing it meets can disturb a consumer.
pub(super) struct Sweep<'a> {
    pub(super) link: Link,
    pub(super) writer: Writer,
    broker: &'a Broker,
    channels: Channels,
}

pub(super) struct Item {
    pub(super) tag: u64,
    pub(super) key: String,
    pub(super) body: Bytes,
    pub(super) properties: Arc<BasicProperties>,
}

impl Item {
    pub(super) fn copy_to(&self, queue: &str, headers: Headers) -> Publish {
        Publish::to_queue(
            queue,
            self.body.clone(),
            wire::copy(&self.properties, headers),
        )
    }

    /// The message as it is, with its routing key.
    pub(super) fn republish_to(&self, exchange: &str) -> Publish {
        Publish::new(
            exchange,
            &self.key,
            self.body.clone(),
            (*self.properties).clone(),
        )
    }
}

impl<'a> Sweep<'a> {
    pub(super) fn new(broker: &'a Broker) -> Self {
        let link = broker.consuming.another();
        let writer = Writer::new(&broker.publishing);
        Self {
            channels: Channels::new(&link),
            link,
            writer,
            broker,
        }
    }

    /// Keeps other sweeps of `queue` waiting until this one's connection closes, since each would hide
    /// messages from the other. The lock is an exclusive queue.
    pub(super) async fn lock(&self, queue: &str) -> Result<()> {
        if !self.broker.options.declare {
            return Ok(());
        }
        let name = format!("clove.lock.{:016x}", stable_hash(queue));
        let exclusive = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        let mut classic = FieldTable::default();
        classic.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("classic".into()),
        );
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            let channel = self.link.channel().await?;
            let locking = channel.queue_declare(name.as_str().into(), exclusive, classic.clone());
            match self.link.request(locking).await {
                Err(error) if Refusal::of(&error) == Some(Refusal::Locked) => {}
                // A user who may not declare goes on without it. No message is at risk.
                _ => return Ok(()),
            }
            if Instant::now() > deadline || !self.broker.sleep(Backoff::RECONNECT.delay(3)).await {
                let problem = format!("someone else is reading {queue:?}: try again later");
                return Err(BrokerError::refused(problem).into());
            }
        }
    }

    /// The first `count` messages of `queue`.
    pub(super) async fn pages(&self, lane: Lane, queue: &str, count: u32) -> Result<Pages> {
        // A message that the client cannot parse breaks the connection, and its whole page with it.
        let largest_page = if lane == Lane::Unreadable {
            1
        } else {
            LARGEST_PAGE
        };
        Ok(Pages {
            link: self.link.clone(),
            channel: self.channels.open(queue).await?,
            remaining: count as usize,
            size: FIRST_PAGE.min(largest_page),
            largest_page,
        })
    }

    /// Waits for its [`Pages`], which must have been dropped.
    pub(super) async fn close(&self) {
        self.channels.all_closed().await;
        self.link.close().await;
    }
}

pub(super) struct Pages {
    link: Link,
    channel: Arc<QueueChannel>,
    remaining: usize,
    size: usize,
    largest_page: usize,
}

impl Pages {
    pub(super) fn remaining(&self) -> usize {
        self.remaining
    }

    /// Empty at the end.
    pub(super) async fn next(&mut self, limit: usize) -> Result<Vec<Item>> {
        let wanted = self.size.min(self.remaining).min(limit);
        let page = match wanted {
            0 => Vec::new(),
            1 => Vec::from_iter(self.channel.get().await?.map(|sent| self.item(sent))),
            _ => self.consume(wanted).await?,
        };
        self.remaining = if page.len() < wanted {
            0
        } else {
            self.remaining - wanted
        };
        let largest = page.iter().map(|item| item.body.len()).max().unwrap_or(0);
        self.size = (PAGE_BYTES / largest.max(1))
            .min(self.size * 4)
            .clamp(1, self.largest_page);
        Ok(page)
    }

    /// Each page has a consumer of its own, whose prefetch is the page's size.
    async fn consume(&self, size: usize) -> Result<Vec<Item>> {
        let mut consumer = self.channel.consume(size as u16).await?;
        let mut page = Vec::new();
        let mut last_arrival = Instant::now();
        while page.len() < size {
            if let Ok(sent) = timeout(LONGEST_SILENCE, consumer.next()).await {
                let sent = sent.ok_or_else(|| BrokerError::refused("the queue was deleted"))?;
                page.push(self.item(sent.map_err(from_client)?));
                last_arrival = Instant::now();
            } else if self.channel.length().await? == 0 {
                break;
            } else if last_arrival.elapsed() > self.link.timeout {
                return Err(self.link.no_answer());
            }
        }
        self.channel.cancel(&consumer).await?;
        Ok(page)
    }

    fn item(&self, sent: lapin::message::Delivery) -> Item {
        let receipt = self.channel.receipt(sent.delivery_tag, sent.properties);
        let key = sent.routing_key.to_string();
        Item {
            tag: receipt.tag,
            key,
            body: sent.data.into(),
            properties: receipt.properties,
        }
    }

    pub(super) async fn remove(&self, tags: Vec<u64>) -> Result<()> {
        self.channel.ack(tags).await
    }

    /// Writes each copy, and removes the originals of those that were stored. Fails if any was not.
    pub(super) async fn replace(&self, writer: &Writer, copies: Vec<(u64, Publish)>) -> Result<()> {
        let write = async |(tag, copy)| writer.store(copy).await.map(|()| tag);
        let results = join_all(copies.into_iter().map(write).collect::<Vec<_>>()).await;
        self.remove(results.iter().flatten().copied().collect())
            .await?;
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Puts back what was not removed.
    pub(super) async fn finish(self) -> Result<()> {
        self.channel.requeue(&self.channel.unacked()).await
    }
}
