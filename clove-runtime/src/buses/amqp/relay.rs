//! Takes messages whose delay is over to their own queues, for every application on the virtual host.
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
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::declare::is_missing;
use super::delay::{self, Ticket};
use super::flow::{Flow, Receipt, tracker};
use super::link::Link;
use super::sender::Envelope;
use super::topology::Lane;
use super::writer::{Writer, is_unrouted};
use super::{Shared, wire};
use crate::adapter::Backoff;
use crate::{Error, Result};

const PREFETCH: u16 = 128;
/// How long a message waits after its queue has failed: a quarter of its lateness, within these.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long health shows a failure, beyond the pause that follows it.
const SHOWN_FOR: Duration = Duration::from_secs(5);

pub(super) struct Relay {
    writer: Writer,
    /// For queues that have failed. One that does not answer can stall its whole channel.
    wary_writer: Writer,
    failing_queues: Mutex<HashMap<String, Failing>>,
    own_failure: Mutex<Option<(String, Instant)>>,
}

struct Failing {
    cause: String,
    shown_until: Instant,
    /// Held by the one message that is trying the queue.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Relay {
    pub(super) fn new(link: &Link) -> Self {
        Self {
            writer: Writer::new(link),
            wary_writer: Writer::new(link),
            failing_queues: Mutex::default(),
            own_failure: Mutex::default(),
        }
    }

    /// Why messages are not reaching `queue`, if they are not.
    pub(super) fn problem(&self, queue: &str) -> Option<String> {
        let now = Instant::now();
        let mut failing = self.failing_queues.lock();
        failing.retain(|_, failing| now < failing.shown_until);
        let own = self.own_failure.lock().clone().filter(|(_, until)| now < *until);
        let cause = failing.get(queue).map(|it| it.cause.clone()).or(own.map(|(cause, _)| cause))?;
        Some(format!("retries are late: {cause}"))
    }

    /// Returns `false` if the message must wait for `pause` and come again.
    async fn deliver(&self, envelope: Envelope, pause: Duration) -> bool {
        let queue = envelope.key.to_string();
        let turn = self.failing_queues.lock().get(&queue).map(|it| Arc::clone(&it.turn));
        let stored = match &turn {
            None => self.writer.store(envelope).await,
            Some(turn) => {
                let Ok(_turn) = turn.try_lock() else { return false };
                self.wary_writer.store(envelope).await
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
}

pub(super) async fn run(bus: Arc<Shared>) {
    let flows = tracker();
    while let Err(error) = relay(&bus, &flows).await {
        let pause = Backoff::RECONNECT.delay(3);
        note_failure(&bus, &error, pause);
        if !bus.rest(pause).await {
            break;
        }
    }
    flows.wait().await;
}

fn note_failure(bus: &Shared, error: &Error, pause: Duration) {
    if is_missing(error) || is_unrouted(error) {
        bus.must_declare_delays.set();
    }
    *bus.relay.own_failure.lock() = Some((error.to_string(), Instant::now() + pause + SHOWN_FOR));
}

/// Returns `Ok` when the bus closes.
async fn relay(bus: &Shared, flows: &TaskTracker) -> Result<()> {
    let open = async {
        bus.declare_delays().await?;
        let flow = Flow::new(bus.consuming.channel().await?, Lane::Retry, delay::DUE, flows);
        let consumer = bus.consuming.ask(flow.consume(PREFETCH)).await?;
        Result::<_>::Ok((flow, consumer))
    };
    let Some(opened) = bus.stop.run_until_cancelled(open).await else { return Ok(()) };
    let (flow, mut consumer) = opened?;
    *bus.relay.own_failure.lock() = None;

    let mut moves = FuturesUnordered::new();
    let ended = loop {
        tokio::select! {
            biased;
            () = bus.stop.cancelled() => break Ok(()),
            Some(()) = moves.next() => {}
            sent = consumer.next() => match sent {
                Some(Ok(sent)) => {
                    let receipt = flow.receipt(sent.delivery_tag, sent.properties);
                    moves.push(move_on(bus, receipt, sent.data.into()));
                }
                Some(Err(error)) => break Err(error.into()),
                None => break Err(format!("RabbitMQ stopped sending from {:?}", delay::DUE).into()),
            },
        }
    };
    while moves.next().await.is_some() {}
    ended
}

async fn move_on(bus: &Shared, receipt: Receipt, body: Bytes) {
    let mut failures = 0_u32;
    while let Err(error) = forward(bus, &receipt.properties, &body).await {
        failures = failures.saturating_add(1);
        let pause = Backoff::RECONNECT.delay(failures);
        note_failure(bus, &error, pause);
        if !bus.rest(pause).await || !receipt.flow.is_open() {
            return;
        }
    }
    // If this fails the channel is going, and the message comes again.
    let _ = bus.consuming.ask(receipt.flow.settle(vec![receipt.tag], false)).await;
}

async fn forward(bus: &Shared, properties: &BasicProperties, body: &Bytes) -> Result<()> {
    let relay = &bus.relay;
    let mut headers = wire::headers(properties);
    let Some(ticket) = Ticket::take(&mut headers) else { return answer(relay, properties).await };

    let now = SystemTime::now();
    let pause = (ticket.lateness(now) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    let remaining = ticket.remaining(now);
    if remaining.is_none() {
        let copy = wire::copy(properties, headers.clone());
        if relay.deliver(Envelope::to_queue(&ticket.queue, body.clone(), copy), pause).await {
            return Ok(());
        }
    }
    ticket.write(&mut headers);
    let copy = wire::copy(properties, headers);
    bus.declare_delays().await?;
    relay.writer.store(delay::to_relay(remaining.unwrap_or(pause), body.clone(), copy)).await
}

/// A message with no ticket is a probe, and may ask to be told that it came.
async fn answer(relay: &Relay, probe: &BasicProperties) -> Result<()> {
    let (Some(address), Some(id)) = (probe.reply_to(), probe.correlation_id()) else {
        return Ok(());
    };
    let properties = BasicProperties::default().with_correlation_id(id.clone());
    relay.writer.store(Envelope::signal(address.as_str(), properties)).await
}
