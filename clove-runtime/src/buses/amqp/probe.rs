//! Finds two faults that RabbitMQ does not report, by sending it empty messages: a cluster that has lost
//! its majority, and delay queues that have stalled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use lapin::options::BasicConsumeOptions;
use lapin::types::{FieldTable, ShortString};
use lapin::{BasicProperties, Consumer};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::sender::{Answer, Envelope, Sender};
use super::{Shared, delay};
use crate::Result;
use crate::adapter::Backoff;

/// RabbitMQ's address for replies that need no queue.
const REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// One can be missed during an election.
const MISSES_TO_FAIL: u32 = 2;
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const LATE_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Probe {
    /// Writes in a row that were not confirmed.
    misses: AtomicU32,
    /// A delay that a retry has been given, until a probe has come through it.
    delay: Mutex<Option<Duration>>,
    is_late: AtomicBool,
}

impl Probe {
    pub(super) fn expect(&self, delay: Duration) {
        self.delay.lock().get_or_insert(delay.min(LONGEST_DELAY));
    }

    pub(super) fn check_majority(&self) -> Result<()> {
        if self.misses.load(Relaxed) >= MISSES_TO_FAIL {
            return Err("RabbitMQ stores nothing: most of its nodes may be down".into());
        }
        Ok(())
    }

    pub(super) fn problem(&self) -> Option<String> {
        let problem = "retries are late: RabbitMQ's `clove.delay` queues have stalled, as they can \
                       for 3 minutes after a node is lost or a policy refuses a write";
        self.is_late.load(Relaxed).then(|| problem.to_owned())
    }
}

pub(super) async fn run(bus: Arc<Shared>) {
    let probing = async {
        loop {
            // Its own errors are a lost connection or an alarm, which health shows anyway.
            let _ = bus.publishing.unless_blocked(probe(&bus)).await;
            if bus.publishing.is_blocked() {
                bus.probe.misses.store(0, Relaxed);
            }
            sleep(Backoff::RECONNECT.delay(4)).await;
        }
    };
    bus.stop.run_until_cancelled(probing).await;
}

async fn probe(bus: &Shared) -> Result<()> {
    let channel = bus.publishing.confirming_channel().await?;
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let replies = channel.basic_consume(REPLY_TO.into(), "".into(), no_ack, FieldTable::default());
    let replies = bus.publishing.ask(replies).await?;
    let sender = Sender::new(channel);
    tokio::try_join!(probe_majority(bus, &sender), probe_delays(bus, &sender, replies)).map(drop)
}

/// A quorum queue tells its length without a majority, but confirms no write.
async fn probe_majority(bus: &Shared, sender: &Sender) -> Result<()> {
    let misses = &bus.probe.misses;
    loop {
        let empty = Envelope::signal(delay::DUE, BasicProperties::default());
        let Ok(answer) = timeout(bus.options.timeout, sender.send(empty)).await else {
            misses.fetch_add(1, Relaxed);
            return Err(bus.publishing.no_answer());
        };
        if !matches!(answer?, Answer::Stored) {
            // A refusal alone may only mean that the queue is full.
            if misses.load(Relaxed) > 0 {
                misses.fetch_add(1, Relaxed);
            }
            return Err("RabbitMQ refused the probe".into());
        }
        misses.store(0, Relaxed);
        sleep(bus.watch_interval()).await;
    }
}

/// Any process may relay this one's retries, so it learns that they come only from the reply to a probe.
async fn probe_delays(bus: &Shared, sender: &Sender, mut replies: Consumer) -> Result<()> {
    loop {
        sleep(bus.watch_interval()).await;
        let Some(delay) = *bus.probe.delay.lock() else { continue };
        let id = ShortString::from(format!("{:016x}", fastrand::u64(..)));
        let properties = BasicProperties::default()
            .with_reply_to(REPLY_TO.into())
            .with_correlation_id(id.clone());
        bus.declare_delays().await?;
        bus.publishing.ask(sender.send(delay::to_relay(delay, Bytes::new(), properties))).await?;

        let replied = timeout(delay + LATE_AFTER, wait_for_reply(&mut replies, &id)).await;
        let is_late = replied.ok().transpose()?.is_none();
        bus.probe.is_late.store(is_late, Relaxed);
        if is_late {
            // One of the levels may have been deleted.
            bus.must_declare_delays.set();
        } else {
            *bus.probe.delay.lock() = None;
        }
    }
}

async fn wait_for_reply(replies: &mut Consumer, id: &ShortString) -> Result<()> {
    while let Some(reply) = replies.next().await {
        if reply?.properties.correlation_id().as_ref() == Some(id) {
            return Ok(());
        }
    }
    Err("RabbitMQ stopped sending replies".into())
}
