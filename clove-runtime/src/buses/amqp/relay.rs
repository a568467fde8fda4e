//! Takes messages whose delay is over to their own queues or exchanges, for every application on the virtual host.
//!
//! RabbitMQ could do that itself, but a delay queue moves nothing more while a few of its messages are
//! refused. Here a refused message is delayed again, and holds up no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lapin::BasicProperties;
use lapin::types::ShortString;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::broker::Broker;
use super::channel::{Channels, Receipt};
use super::delay::{self, Ticket};
use super::error::{Refusal, from_client, is_missing};
use super::sender::Publish;
use super::writer::Writer;
use super::{topology, wire};
use crate::adapter::Backoff;
use crate::{BrokerError, Error, Result};

const PREFETCH: u16 = 128;
/// How long a message waits after its queue has failed: a quarter of its lateness, within these.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long health shows a failure, beyond the pause that follows it.
const SHOWN_FOR: Duration = Duration::from_secs(5);

pub(super) struct Relay {
    broker: Arc<Broker>,
    writer: Writer,
    /// For queues that have failed. One that does not answer can stall its whole channel.
    failing_writer: Writer,
    /// For delayed publishes. One whose exchange is missing closes its whole channel.
    exchange_writer: Writer,
    failing_queues: Mutex<HashMap<String, Failing>>,
    publish_failure: Mutex<Option<(String, Instant)>>,
    own_failure: Mutex<Option<(String, Instant)>>,
}

struct Failing {
    cause: String,
    shown_until: Instant,
    /// Held by the one message that is trying the queue.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Relay {
    pub(super) fn new(broker: &Arc<Broker>) -> Self {
        Self {
            broker: Arc::clone(broker),
            writer: Writer::new(&broker.publishing),
            failing_writer: Writer::new(&broker.publishing),
            exchange_writer: Writer::new(&broker.publishing),
            failing_queues: Mutex::default(),
            publish_failure: Mutex::default(),
            own_failure: Mutex::default(),
        }
    }

    /// Why messages are not reaching `queue`, if they are not.
    pub(super) fn problem(&self, queue: &str) -> Option<String> {
        let now = Instant::now();
        let mut failing = self.failing_queues.lock();
        failing.retain(|_, failing| now < failing.shown_until);
        let own = self
            .own_failure
            .lock()
            .clone()
            .filter(|(_, until)| now < *until);
        let cause = failing
            .get(queue)
            .map(|it| it.cause.clone())
            .or(own.map(|(cause, _)| cause))?;
        Some(format!("retries are late: {cause}"))
    }

    /// Makes a delayed publish. Returns `false` if it must wait for `pause` and come again.
    async fn publish(&self, publish: Publish, pause: Duration) -> bool {
        let exchange = publish.exchange.to_string();
        let mut stored = self.exchange_writer.store(publish.clone()).await;
        if stored
            .as_ref()
            .is_err_and(|error| Refusal::of(error) == Some(Refusal::NoRoute))
        {
            let exchange = ShortString::truncated(topology::fallback_exchange(&exchange));
            stored = self
                .exchange_writer
                .store(Publish {
                    exchange,
                    ..publish
                })
                .await;
        }
        if let Err(error) = &stored
            && exchange == self.broker.options.exchange
        {
            let problem = format!("delayed messages are late: {error}");
            *self.publish_failure.lock() = Some((problem, Instant::now() + pause + SHOWN_FOR));
        }
        stored.is_ok()
    }

    pub(super) fn publish_problem(&self) -> Option<String> {
        let (problem, until) = self.publish_failure.lock().clone()?;
        (Instant::now() < until).then_some(problem)
    }

    /// Returns `false` if the message must wait for `pause` and come again.
    async fn deliver(&self, message: Publish, pause: Duration) -> bool {
        let queue = message.key.to_string();
        let turn = self
            .failing_queues
            .lock()
            .get(&queue)
            .map(|it| Arc::clone(&it.turn));
        let stored = match &turn {
            None => self.writer.store(message).await,
            Some(turn) => {
                let Ok(_turn) = turn.try_lock() else {
                    return false;
                };
                self.failing_writer.store(message).await
            }
        };
        let Err(error) = stored else {
            if turn.is_some() {
                self.failing_queues.lock().remove(&queue);
            }
            return true;
        };
        let failing = Failing {
            cause: format!("the queue {queue:?} did not take one: {error}"),
            shown_until: Instant::now() + pause + SHOWN_FOR,
            turn: turn.unwrap_or_default(),
        };
        self.failing_queues.lock().insert(queue, failing);
        false
    }

    pub(super) async fn run(self: Arc<Self>) {
        let channels = Channels::new(&self.broker.consuming);
        while let Err(error) = self.relay(&channels).await {
            let pause = Backoff::RECONNECT.delay(3);
            self.note_failure(&error, pause);
            if !self.broker.sleep(pause).await {
                break;
            }
        }
        channels.all_closed().await;
    }

    fn note_failure(&self, error: &Error, pause: Duration) {
        if is_missing(error) {
            self.broker.delays_are_missing();
        }
        *self.own_failure.lock() = Some((error.to_string(), Instant::now() + pause + SHOWN_FOR));
    }

    /// Returns `Ok` when the bus closes.
    async fn relay(&self, channels: &Channels) -> Result<()> {
        let open = async {
            self.broker.declare_delays().await?;
            let channel = channels.open(delay::DUE).await?;
            let consumer = channel.consume(PREFETCH).await?;
            Result::<_>::Ok((channel, consumer))
        };
        let Some(opened) = self.broker.stop.run_until_cancelled(open).await else {
            return Ok(());
        };
        let (channel, mut consumer) = opened?;
        *self.own_failure.lock() = None;

        let mut moves = FuturesUnordered::new();
        let ended = loop {
            tokio::select! {
                biased;
                () = self.broker.stop.cancelled() => break Ok(()),
                Some(()) = moves.next() => {}
                sent = consumer.next() => match sent {
                    Some(Ok(sent)) => {
                        let receipt = channel.receipt(sent.delivery_tag, sent.properties);
                        moves.push(self.move_on(receipt, sent.data.into()));
                    }
                    Some(Err(error)) => break Err(from_client(error)),
                    None => {
                        let problem = format!("RabbitMQ stopped sending from {:?}", delay::DUE);
                        break Err(BrokerError::refused(problem).into());
                    }
                },
            }
        };
        while moves.next().await.is_some() {}
        ended
    }

    async fn move_on(&self, receipt: Receipt, body: Bytes) {
        let mut failures = 0_u32;
        while let Err(error) = self.forward(&receipt.properties, &body).await {
            failures = failures.saturating_add(1);
            let pause = Backoff::RECONNECT.delay(failures);
            self.note_failure(&error, pause);
            if !self.broker.sleep(pause).await || !receipt.channel.is_open() {
                return;
            }
        }
        // If this fails the channel is going, and the message comes again.
        let _ = receipt.channel.ack(vec![receipt.tag]).await;
    }

    async fn forward(&self, properties: &BasicProperties, body: &Bytes) -> Result<()> {
        let mut headers = wire::headers(properties);
        let Some(ticket) = Ticket::take(&mut headers) else {
            return self.answer(properties).await;
        };

        let now = SystemTime::now();
        let pause = (ticket.lateness(now) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let remaining = ticket.remaining(now);
        if remaining.is_none() {
            let copy = wire::copy(properties, headers.clone());
            let copy = Publish::new(&ticket.exchange, &ticket.key, body.clone(), copy);
            let is_stored = if ticket.exchange.is_empty() {
                self.deliver(copy, pause).await
            } else {
                self.publish(copy, pause).await
            };
            if is_stored {
                return Ok(());
            }
        }
        ticket.write(&mut headers);
        let copy = wire::copy(properties, headers);
        self.broker.declare_delays().await?;
        self.writer
            .store(delay::to_relay(
                remaining.unwrap_or(pause),
                body.clone(),
                copy,
            ))
            .await
    }

    /// A message with no ticket is a probe, and may ask to be told that it came.
    async fn answer(&self, probe: &BasicProperties) -> Result<()> {
        let (Some(address), Some(id)) = (probe.reply_to(), probe.correlation_id()) else {
            return Ok(());
        };
        let properties = BasicProperties::default().with_correlation_id(id.clone());
        self.writer
            .store(Publish::empty(address.as_str(), properties))
            .await
    }
}
