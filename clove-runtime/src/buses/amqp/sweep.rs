//! Goes through the messages that a queue has now, a page at a time.
//!
//! RabbitMQ shows a message only by delivering it, and counts each return against a policy's
//! `delivery-limit`. So a caller that wants to leave a message writes it again, and removes the original.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use lapin::options::{BasicCancelOptions, BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, ErrorKind};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::Shared;
use super::declare::length;
use super::flow::{Flow, tracker};
use super::link::Link;
use super::sender::Envelope;
use super::topology::Lane;
use super::writer::Writer;
use crate::adapter::Backoff;
use crate::buses::shared::stable_hash;
use crate::{Error, Result};

const LOCK_PATIENCE: Duration = Duration::from_secs(60);
/// How long a page waits for a message before it asks whether someone else has taken the rest.
const LULL: Duration = Duration::from_millis(500);
const FIRST_PAGE: usize = 8;
const LARGEST_PAGE: usize = 128;
const PAGE_BYTES: usize = 4 * 1024 * 1024;

/// Has a connection of its own, so that nothing it meets can disturb a consumer.
pub(super) struct Sweep<'a> {
    bus: &'a Shared,
    pub(super) link: Link,
    pub(super) writer: Writer,
    flows: TaskTracker,
}

pub(super) struct Item {
    pub(super) tag: u64,
    pub(super) key: String,
    pub(super) body: Bytes,
    pub(super) properties: Arc<BasicProperties>,
}

impl<'a> Sweep<'a> {
    pub(super) fn new(bus: &'a Shared) -> Self {
        let writer = Writer::new(&bus.publishing);
        Self { bus, link: bus.consuming.another(), writer, flows: tracker() }
    }

    /// Keeps other sweeps of `queue` waiting until this one's connection closes, since each would hide
    /// messages from the other. The lock is an exclusive queue.
    pub(super) async fn lock(&self, queue: &str) -> Result<()> {
        if !self.bus.options.declare {
            return Ok(());
        }
        let name = format!("clove.lock.{:016x}", stable_hash(queue));
        let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
        let mut classic = FieldTable::default();
        classic.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            let channel = self.link.channel().await?;
            let locking = channel.queue_declare(name.as_str().into(), exclusive, classic.clone());
            match self.link.ask(locking).await {
                Err(error) if error.to_string().contains("RESOURCE_LOCKED") => {}
                // A user who may not declare goes on without it. No message is at risk.
                _ => return Ok(()),
            }
            if Instant::now() > deadline || !self.bus.rest(Backoff::RECONNECT.delay(3)).await {
                return Err(format!("someone else is reading {queue:?}: try again later").into());
            }
        }
    }

    /// Fails during an alarm. A copy that was sent then would arrive long after its original went back.
    pub(super) async fn check_writable(&self) -> Result<()> {
        let link = &self.bus.publishing;
        let writing = self.writer.store(Envelope::signal("", BasicProperties::default()));
        link.unless_blocked(writing).await.transpose()?;
        link.check_unblocked()
    }

    /// The first `count` messages of `queue`.
    pub(super) async fn pages(&self, lane: Lane, queue: &str, count: u32) -> Result<Pages<'_>> {
        let flow = Flow::new(self.link.channel().await?, lane, queue, &self.flows);
        Ok(Pages { sweep: self, flow, remaining: count as usize, size: FIRST_PAGE })
    }

    pub(super) async fn close(self) {
        self.flows.wait().await;
        self.link.close().await;
    }
}

pub(super) struct Pages<'a> {
    sweep: &'a Sweep<'a>,
    flow: Arc<Flow>,
    pub(super) remaining: usize,
    size: usize,
}

impl Pages<'_> {
    /// Empty at the end. In the unreadable queue, see [`is_unparsable`].
    pub(super) async fn next(&mut self) -> Result<Vec<Item>> {
        if self.remaining == 0 {
            return Ok(Vec::new());
        }
        let wanted =
            if self.flow.lane == Lane::Unreadable { 1 } else { self.size.min(self.remaining) };
        let page = if wanted == 1 { self.get().await? } else { self.consume(wanted).await? };
        self.remaining = if page.len() < wanted { 0 } else { self.remaining - wanted };
        let largest = page.iter().map(|item| item.body.len()).max().unwrap_or(0);
        self.size = (PAGE_BYTES / largest.max(1)).min(self.size * 4).clamp(1, LARGEST_PAGE);
        Ok(page)
    }

    async fn get(&self) -> Result<Vec<Item>> {
        let queue = self.flow.queue.as_str().into();
        let got =
            self.sweep.link.ask(self.flow.channel.basic_get(queue, BasicGetOptions::default()));
        Ok(got.await?.map(|got| self.item(got.delivery)).into_iter().collect())
    }

    /// Each page has a consumer of its own, whose prefetch is the page's size.
    async fn consume(&self, size: usize) -> Result<Vec<Item>> {
        let link = &self.sweep.link;
        let mut consumer = link.ask(self.flow.consume(size as u16)).await?;
        let mut page = Vec::new();
        let mut last_arrival = Instant::now();
        while page.len() < size {
            if let Ok(sent) = timeout(LULL, consumer.next()).await {
                page.push(self.item(sent.ok_or("the queue was deleted")??));
                last_arrival = Instant::now();
            } else if last_arrival.elapsed() > link.timeout.min(LULL * 4)
                && self.length().await? == 0
            {
                break;
            } else if last_arrival.elapsed() > link.timeout {
                return Err(link.no_answer());
            }
        }
        link.ask(self.flow.channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()))
            .await?;
        Ok(page)
    }

    fn item(&self, sent: lapin::message::Delivery) -> Item {
        let receipt = self.flow.receipt(sent.delivery_tag, sent.properties);
        let key = sent.routing_key.to_string();
        Item { tag: receipt.tag, key, body: sent.data.into(), properties: receipt.properties }
    }

    async fn length(&self) -> Result<u32> {
        self.sweep.link.ask(length(&self.flow.channel, &self.flow.queue)).await
    }

    pub(super) async fn remove(&self, tags: Vec<u64>) -> Result<()> {
        self.sweep.link.ask(self.flow.settle(tags, false)).await
    }

    /// Writes each copy, and removes the originals of those that were stored. Fails if any was not.
    pub(super) async fn replace(&self, copies: Vec<(u64, Envelope)>) -> Result<()> {
        let write = async |(tag, copy)| self.sweep.writer.store(copy).await.map(|()| tag);
        let results = join_all(copies.into_iter().map(write).collect::<Vec<_>>()).await;
        self.remove(results.iter().flatten().copied().collect()).await?;
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Returns what was not removed, and waits a little for the queue to show it again.
    pub(super) async fn finish(self) -> Result<()> {
        let left = self.flow.unsettled_tags();
        if left.is_empty() || !self.flow.is_open() {
            return Ok(());
        }
        let link = &self.sweep.link;
        let expected = self.length().await? as usize + left.len();
        let deadline = Instant::now() + link.timeout.min(LULL * 4);
        link.ask(self.flow.settle(left, true)).await?;
        while (self.length().await? as usize) < expected && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }
}

/// Whether the next message has a routing key or a property that is not UTF-8. `lapin` has then dropped
/// the connection, and the message is back at the head of its queue.
pub(super) fn is_unparsable(error: &Error) -> bool {
    error.find::<lapin::Error>().is_some_and(|it| matches!(it.kind(), ErrorKind::ParsingError(_)))
}
