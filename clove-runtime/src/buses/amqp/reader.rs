//! Reads a subscription's main queue or its retry queue.
//!
//! RabbitMQ pushes up to a prefetch that is fixed for each consumer. So to follow the handlers' pace,
//! a consumer is replaced when its prefetch is far from the inbox's window.
//!
//! A quorum queue sends what was under way after it has confirmed a cancel. The client drops that, and
//! the queue counts it as delivered. So a consumer is cancelled while its prefetch is full, if possible.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::stream::Fuse;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use tokio::sync::MutexGuard;
use tokio::time::Instant;

use super::channel::{Channels, QueueChannel, Receipt};
use super::error::{Refusal, from_client};
use super::link::Link;
use super::lock::Lock;
use super::topology::{Lane, Queues};
use super::wire;
use crate::adapter::{Delivery, Demand, Fetch, Inbox};
use crate::buses::shared::envelope;
use crate::{BrokerError, Result};

/// Handler times jump about, so a prefetch that is only a little off is kept for this long.
const RESIZE_AFTER: Duration = Duration::from_millis(200);
/// RabbitMQ has no prefetch in bytes, so when messages turn large this many arrive before that is known.
const MAX_READ_AHEAD: usize = 128;
/// It has to cover what waits behind blocked keys too.
const ORDERED_PREFETCH: usize = 1024;

pub(super) struct Reader {
    link: Link,
    queues: Arc<Queues>,
    lane: Lane,
    channels: Channels,
    /// Whether it has run before, and so has failed.
    has_run: AtomicBool,
    /// The inbox starts with no read-ahead, so this is how many messages the handlers take at once.
    first_window: OnceLock<usize>,
    starting: tokio::sync::Mutex<()>,
}

struct Consumer {
    channel: Arc<QueueChannel>,
    /// Fused, because it reports its end only once.
    deliveries: Fuse<lapin::Consumer>,
    prefetch: usize,
    keep_until: Instant,
}

impl Reader {
    pub(super) async fn new(link: &Link, queues: &Arc<Queues>, lane: Lane) -> Result<Self> {
        let channels = Channels::new(link);
        channels.reserve(1).await?;
        Ok(Self {
            link: link.clone(),
            queues: Arc::clone(queues),
            lane,
            channels,
            has_run: AtomicBool::new(false),
            first_window: OnceLock::new(),
            starting: tokio::sync::Mutex::default(),
        })
    }

    /// Runs until something fails.
    pub(super) async fn run(&self, inbox: &Inbox<Receipt>, lock: &Lock) -> Result<()> {
        if self.queues.subscription.ordered {
            return self.run_ordered(inbox, lock).await;
        }
        // If a message broke the connection, those behind it should not be charged with it again.
        let mut takes_one = self.has_run.swap(true, Relaxed);
        loop {
            // What an old channel gives back must not find newer messages started.
            if self.lane == Lane::Main && self.queues.subscription.max_in_flight == 1 {
                self.channels.all_closed().await;
            }
            inbox.room(0).await;
            let fetch = inbox.fetch().await;
            let Some(window) = self.window(inbox) else {
                continue;
            };
            let mut consumer = self.start(if takes_one { 1 } else { window }).await?;
            let channel = Arc::clone(&consumer.channel);
            let no_acks = tokio::select! {
                biased;
                () = fetch.interrupted() => None,
                no_acks = self.receive_until_resize(&mut consumer, &channel, inbox, takes_one) => {
                    takes_one = false;
                    Some(no_acks?)
                }
            };
            let _no_acks = match no_acks {
                Some(no_acks) => no_acks,
                None => self.run_dry(&mut consumer, &channel, inbox).await?,
            };
            self.cancel(consumer, inbox).await?;
        }
    }

    /// RabbitMQ puts back one consumer's messages in order, but behind any that were put back earlier.
    /// So one consumer holds all that is unsettled, and the next has the prefetch to take it all again.
    async fn run_ordered(&self, inbox: &Inbox<Receipt>, lock: &Lock) -> Result<()> {
        loop {
            self.channels.all_closed().await;
            inbox.room(0).await;
            let fetch = inbox.fetch().await;
            let turn = lock.turn();
            if turn.is_cancelled() || self.window(inbox).is_none() {
                fetch.interrupted().await;
                continue;
            }
            let consumer = self.start(self.ordered_prefetch()).await?;
            consumer
                .channel
                .keep_until_closed(consumer.deliveries.get_ref());
            let receiving = self.receive_ordered(consumer, inbox, fetch);
            turn.run_until_cancelled(receiving).await.transpose()?;
        }
    }

    /// Returns at a pause during which nothing is unsettled. In any other, deliveries wait in the client.
    async fn receive_ordered<'a>(
        &self,
        mut consumer: Consumer,
        inbox: &'a Inbox<Receipt>,
        mut fetch: Fetch<'a, Receipt>,
    ) -> Result<()> {
        loop {
            tokio::select! {
                biased;
                () = fetch.interrupted() => self.push_arrived(&mut consumer, None, inbox),
                received = self.push_next(&mut consumer, inbox) => {
                    received?;
                    continue;
                }
            }
            if consumer.channel.unacked().is_empty() {
                return Ok(());
            }
            drop(fetch);
            fetch = inbox.fetch().await;
        }
    }

    /// Why an ordered subscription gets no more messages from this queue, if it does not.
    pub(super) fn problem(&self, held: &[Receipt], inbox: &Inbox<Receipt>) -> Option<String> {
        let queue = self.queues.of(self.lane);
        let count = held
            .iter()
            .filter(|receipt| receipt.channel.queue() == queue)
            .count();
        let (ready, _) = inbox.waiting();
        (count >= self.ordered_prefetch() && ready == 0).then(|| {
            format!("{count} messages are held back behind their keys, so other keys wait too")
        })
    }

    /// Waits for a consumer that is being started.
    pub(super) async fn started(&self) {
        drop(self.starting.lock().await);
    }

    pub(super) async fn closed(&self) {
        self.channels.all_closed().await;
    }

    /// `None` if no messages are wanted.
    fn window(&self, inbox: &Inbox<Receipt>) -> Option<usize> {
        let Demand::Open { window, .. } = inbox.demand() else {
            return None;
        };
        let slots = self
            .first_window
            .get_or_init(|| window.max(self.queues.subscription.max_in_flight));
        // A prefetch of zero would mean no limit.
        Some(window.clamp(1, slots + MAX_READ_AHEAD))
    }

    fn ordered_prefetch(&self) -> usize {
        ORDERED_PREFETCH.max(self.first_window.get().map_or(0, |slots| slots * 2))
    }

    async fn start(&self, prefetch: usize) -> Result<Consumer> {
        let _starting = self.starting.lock().await;
        let prefetch = u16::try_from(prefetch).unwrap_or(u16::MAX);
        let channel = self.channels.open(self.queues.of(self.lane)).await?;
        let deliveries = channel.consume(prefetch).await?.fuse();
        Ok(Consumer {
            channel,
            deliveries,
            prefetch: prefetch.into(),
            keep_until: Instant::now(),
        })
    }

    /// Returns when the consumer needs another prefetch and is full, with its acks held. One that does
    /// not fill up is not limited by its prefetch, and is kept.
    async fn receive_until_resize<'a>(
        &self,
        consumer: &mut Consumer,
        channel: &'a QueueChannel,
        inbox: &Inbox<Receipt>,
        takes_one: bool,
    ) -> Result<MutexGuard<'a, ()>> {
        loop {
            self.receive(consumer, inbox, takes_one).await?;
            let no_acks = channel.hold_acks().await;
            if self.fill(consumer, inbox, || channel.length()).await? {
                return Ok(no_acks);
            }
            consumer.keep_until = Instant::now() + RESIZE_AFTER;
        }
    }

    /// Holds the acks, and returns once the consumer is full or nothing has come for a whole write of
    /// the queue's log.
    async fn run_dry<'a>(
        &self,
        consumer: &mut Consumer,
        channel: &'a QueueChannel,
        inbox: &Inbox<Receipt>,
    ) -> Result<MutexGuard<'a, ()>> {
        let no_acks = channel.hold_acks().await;
        self.fill(consumer, inbox, || channel.catch_up()).await?;
        Ok(no_acks)
    }

    /// Receives until the prefetch is full. Returns `false` if the queue runs out of messages first.
    async fn fill<F: Future<Output = Result<u32>>>(
        &self,
        consumer: &mut Consumer,
        inbox: &Inbox<Receipt>,
        length: impl Fn() -> F,
    ) -> Result<bool> {
        let deadline = Instant::now() + self.link.timeout / 4;
        let mut received = consumer.channel.unacked().len();
        while received < consumer.prefetch {
            let is_empty = length().await? == 0;
            self.push_arrived(consumer, None, inbox);
            let before = std::mem::replace(&mut received, consumer.channel.unacked().len());
            if (is_empty && received == before) || Instant::now() > deadline {
                break;
            }
        }
        Ok(received >= consumer.prefetch)
    }

    /// Returns when the consumer needs another prefetch.
    async fn receive(
        &self,
        consumer: &mut Consumer,
        inbox: &Inbox<Receipt>,
        takes_one: bool,
    ) -> Result<()> {
        let prefetch = consumer.prefetch;
        let mut fitted_at = Instant::now();
        loop {
            self.push_next(consumer, inbox).await?;
            let Some(window) = self.window(inbox).filter(|_| !takes_one) else {
                return Ok(());
            };
            let now = Instant::now();
            let is_due = window >= prefetch * 8 || now - fitted_at >= RESIZE_AFTER;
            if (prefetch / 4..=prefetch + prefetch / 8).contains(&window) {
                fitted_at = now;
            } else if is_due && now >= consumer.keep_until {
                return Ok(());
            }
        }
    }

    /// Cancels the consumer, and pushes what it had been sent.
    async fn cancel(&self, consumer: Consumer, inbox: &Inbox<Receipt>) -> Result<()> {
        let channel = consumer.channel;
        channel.cancel(consumer.deliveries.get_ref()).await?;
        let rest: Vec<_> = self.link.request(consumer.deliveries.try_collect()).await?;
        inbox.push(
            rest.into_iter()
                .map(|sent| delivery(&self.queues, self.lane, &channel, sent)),
        );
        Ok(())
    }

    /// Waits for a delivery. Safe to cancel.
    async fn push_next(&self, consumer: &mut Consumer, inbox: &Inbox<Receipt>) -> Result<()> {
        let Some(first) = consumer.deliveries.next().await else {
            let cancelled = BrokerError::refused("RabbitMQ cancelled the consumer");
            return Err(cancelled.with_source(Refusal::Missing).into());
        };
        self.push_arrived(consumer, Some(first.map_err(from_client)?), inbox);
        Ok(())
    }

    /// Pushes `first`, and every delivery that has come since.
    fn push_arrived(
        &self,
        consumer: &mut Consumer,
        first: Option<lapin::message::Delivery>,
        inbox: &Inbox<Receipt>,
    ) {
        let Consumer {
            channel,
            deliveries,
            ..
        } = consumer;
        let arrived = std::iter::from_fn(|| deliveries.next().now_or_never()??.ok());
        let all = first.into_iter().chain(arrived);
        inbox.push(all.map(|sent| delivery(&self.queues, self.lane, channel, sent)));
    }
}

/// Turns what RabbitMQ sent from one of a subscription's queues into the engine's form.
pub(super) fn delivery(
    queues: &Queues,
    lane: Lane,
    channel: &Arc<QueueChannel>,
    sent: lapin::message::Delivery,
) -> Delivery<Receipt> {
    let count = wire::delivery_count(sent.redelivered, &sent.properties);
    let key = sent.routing_key.as_str();
    let (message, headers) = wire::incoming(&queues.subscription, key, sent.data, &sent.properties);
    // What was kept for a first subscription is copied straight to its main queue.
    let was_kept = sent.exchange.as_str().is_empty() && headers.contains_key(envelope::CHANNEL);
    let message = envelope::restore(message, headers, lane != Lane::Main || was_kept);
    Delivery {
        message: message.with_delivery_count(count),
        receipt: channel.receipt(sent.delivery_tag, sent.properties),
    }
}
