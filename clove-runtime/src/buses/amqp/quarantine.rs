//! Reads a subscription's quarantine.
//!
//! RabbitMQ puts messages that were taken one by one back in any order. So those of an ordered
//! subscription are numbered, and the queue is written again in that order before it is read.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::broker::Broker;
use super::channel::{Channels, QueueChannel, Receipt};
use super::sender::Publish;
use super::topology::{Format, Lane, Queues};
use super::writer::Writer;
use super::{reader, wire};
use crate::adapter::Delivery;
use crate::{BrokerError, Headers, Result};

const POSITION_HEADER: &str = "x-clove-position";

pub(super) struct Quarantine {
    broker: Arc<Broker>,
    queues: Arc<Queues>,
    channels: Channels,
    /// Open for as long as a message that it took is unsettled.
    channel: Mutex<Weak<QueueChannel>>,
    /// Format 1's, until it is found to be missing. Clove 0.1 can fill it at any time.
    former: Mutex<Option<String>>,
    is_sorted: AtomicBool,
    created_at: Instant,
    /// The highest that has been read. New positions come after it.
    last_position: Mutex<u128>,
}

impl Quarantine {
    pub(super) async fn new(broker: &Arc<Broker>, queues: &Arc<Queues>) -> Result<Self> {
        let mut former = None;
        if queues.format == Format::Two && broker.has_seen_format_1().await? {
            let queues = broker.queues(&queues.subscription, Format::One);
            former = Some(queues.of(Lane::Quarantine).to_owned());
        }
        let channels = Channels::new(&broker.consuming);
        channels.reserve(1).await?;
        Ok(Self {
            broker: Arc::clone(broker),
            queues: Arc::clone(queues),
            channels,
            channel: Mutex::default(),
            former: Mutex::new(former),
            is_sorted: AtomicBool::new(false),
            created_at: Instant::now(),
            last_position: Mutex::new(0),
        })
    }

    pub(super) async fn has_messages(&self) -> Result<bool> {
        let length = self.broker.consuming.queue_length(self.name()).await?;
        Ok(length > 0 || self.former_with_messages().await?.is_some())
    }

    /// Takes up to `limit` messages from the front.
    pub(super) async fn read(
        &self,
        limit: usize,
        writer: &Writer,
    ) -> Result<Vec<Delivery<Receipt>>> {
        let is_ordered = self.queues.subscription.ordered;
        if is_ordered && !self.is_sorted.swap(true, Relaxed) {
            self.sort(writer).await?;
        }
        // Format 1's are read where they are, since a copy would not have their delivery counts.
        let channel = match self.former_with_messages().await? {
            Some(former) => self.channels.open(&former).await?,
            None => self.channel().await?,
        };
        let mut taken = Vec::new();
        while taken.len() < limit {
            match channel.get().await {
                Ok(Some(sent)) => {
                    taken.push(reader::delivery(
                        &self.queues,
                        Lane::Quarantine,
                        &channel,
                        sent,
                    ));
                }
                Ok(None) => break,
                Err(error) => {
                    // It may have taken a message, which goes back only when it closes.
                    *self.channel.lock() = Weak::new();
                    // The others have been charged with a delivery, so they should run.
                    return if taken.is_empty() || is_ordered {
                        Err(error)
                    } else {
                        Ok(taken)
                    };
                }
            }
        }
        Ok(taken)
    }

    /// Gives a copy its position: the one that it had here, or else the time of its arrival.
    pub(super) fn add_position(&self, original: &Receipt, headers: &mut Headers) {
        if self.queues.subscription.ordered {
            headers.insert(
                POSITION_HEADER.to_owned(),
                self.position(original).to_string(),
            );
        }
    }

    /// Has the next read sort the queue, after something has been added or put back.
    pub(super) fn mark_unsorted(&self) {
        self.is_sorted.store(false, Relaxed);
    }

    pub(super) async fn closed(&self) {
        self.channels.all_closed().await;
    }

    fn name(&self) -> &str {
        self.queues.of(Lane::Quarantine)
    }

    async fn channel(&self) -> Result<Arc<QueueChannel>> {
        let current = self.channel.lock().upgrade();
        match current {
            Some(channel) if channel.is_open() => Ok(channel),
            Some(_) if self.queues.subscription.ordered => {
                Err(BrokerError::unknown("RabbitMQ took back messages that were held").into())
            }
            _ => {
                let channel = self.channels.open(self.name()).await?;
                *self.channel.lock() = Arc::downgrade(&channel);
                Ok(channel)
            }
        }
    }

    async fn former_with_messages(&self) -> Result<Option<String>> {
        let Some(queue) = self.former.lock().clone() else {
            return Ok(None);
        };
        let Some(length) = self.broker.consuming.length_if_present(&queue).await? else {
            *self.former.lock() = None;
            return Ok(None);
        };
        Ok((length > 0).then_some(queue))
    }

    fn position(&self, receipt: &Receipt) -> u128 {
        stored_position(&receipt.properties).unwrap_or_else(|| {
            let arrival = (receipt.received_at - self.created_at).as_micros();
            self.last_position
                .lock()
                .saturating_add(arrival + u128::from(receipt.tag))
        })
    }

    async fn sort(&self, writer: &Writer) -> Result<()> {
        let channel = self.channels.open(self.name()).await?;
        let all = self.take_all(&channel, writer).await?;
        let highest = all
            .iter()
            .filter_map(|sent| stored_position(&sent.properties))
            .max();
        let last_position = highest.unwrap_or(0).max(*self.last_position.lock());
        *self.last_position.lock() = last_position;

        let mut copies = Vec::new();
        for sent in all {
            let earlier = wire::delivery_count(sent.redelivered, &sent.properties) - 1;
            let receipt = channel.receipt(sent.delivery_tag, sent.properties);
            let mut headers = wire::headers(&receipt.properties);
            headers.insert(wire::RETURNS_HEADER.to_owned(), earlier.to_string());
            self.add_position(&receipt, &mut headers);
            let properties = wire::copy(&receipt.properties, headers);
            let copy = Publish::to_queue(self.name(), sent.data.into(), properties);
            copies.push((self.position(&receipt), earlier, copy));
        }
        copies.sort_by_key(|(position, earlier, _)| (*position, *earlier));
        // A sort that was cut short has left some messages twice.
        copies.dedup_by(|(left, _, one), (right, _, other)| {
            left == right
                && one.body == other.body
                && one.properties.message_id() == other.properties.message_id()
        });
        let writes: Vec<_> = copies
            .into_iter()
            .map(|(_, _, copy)| writer.store(copy))
            .collect();
        try_join_all(writes).await?;
        channel.ack(channel.unacked()).await
    }

    async fn take_all(
        &self,
        channel: &QueueChannel,
        writer: &Writer,
    ) -> Result<Vec<lapin::message::Delivery>> {
        let mut all = Vec::new();
        let length = u16::try_from(channel.catch_up().await?).unwrap_or(u16::MAX);
        if length > 0 {
            writer.check_writable().await?;
            let mut consumer = channel.consume(length).await?;
            let arrivals = consumer.by_ref().take(length.into()).try_collect();
            all = self.broker.consuming.request(arrivals).await?;
            channel.cancel(&consumer).await?;
        }
        // A busy queue says that it is empty.
        while let Some(sent) = channel.get().await? {
            all.push(sent);
        }
        Ok(all)
    }
}

fn stored_position(properties: &lapin::BasicProperties) -> Option<u128> {
    wire::number(properties, POSITION_HEADER)
}
