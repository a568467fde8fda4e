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

use super::broker::Broker;
use super::delay;
use super::error::from_client;
use super::sender::{Answer, Publish, Sender};
use crate::adapter::Backoff;
use crate::{BrokerError, Result};

/// RabbitMQ's address for replies that need no queue.
const REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// One can be missed during an election.
const MISSES_TO_FAIL: u32 = 2;
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const LATE_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Probe {
    broker: Arc<Broker>,
    /// Writes in a row that were not confirmed.
    misses: AtomicU32,
    /// A delay that a retry has been given, until a probe has come through it.
    delay: Mutex<Option<Duration>>,
    is_late: AtomicBool,
}

impl Probe {
    pub(super) fn new(broker: &Arc<Broker>) -> Self {
        Self {
            broker: Arc::clone(broker),
            misses: AtomicU32::new(0),
            delay: Mutex::default(),
            is_late: AtomicBool::new(false),
        }
    }

    pub(super) fn expect(&self, delay: Duration) {
        self.delay.lock().get_or_insert(delay.min(LONGEST_DELAY));
    }

    pub(super) fn check_majority(&self) -> Result<()> {
        if self.misses.load(Relaxed) >= MISSES_TO_FAIL {
            let problem = "RabbitMQ stores nothing: most of its nodes may be down";
            return Err(BrokerError::unknown(problem).into());
        }
        Ok(())
    }

    pub(super) fn problem(&self) -> Option<String> {
        let problem = "retries are late: RabbitMQ's `clove.delay` queues have stalled, as they can \
                       for 3 minutes after a node is lost or a policy refuses a write";
        self.is_late.load(Relaxed).then(|| problem.to_owned())
    }

    pub(super) async fn run(self: Arc<Self>) {
        let probing = async {
            loop {
                // Its own errors are a lost connection or an alarm, which health shows anyway.
                let _ = self.broker.publishing.unless_blocked(self.probe()).await;
                if self.broker.publishing.is_blocked() {
                    self.misses.store(0, Relaxed);
                }
                sleep(Backoff::RECONNECT.delay(4)).await;
            }
        };
        self.broker.stop.run_until_cancelled(probing).await;
    }

    async fn probe(&self) -> Result<()> {
        let channel = self.broker.publishing.confirming_channel().await?;
        let no_ack = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let replies =
            channel.basic_consume(REPLY_TO.into(), "".into(), no_ack, FieldTable::default());
        let replies = self.broker.publishing.request(replies).await?;
        let sender = Sender::new(channel);
        tokio::try_join!(
            self.probe_majority(&sender),
            self.probe_delays(&sender, replies)
        )
        .map(drop)
    }

    /// A quorum queue tells its length without a majority, but confirms no write.
    async fn probe_majority(&self, sender: &Sender) -> Result<()> {
        let misses = &self.misses;
        loop {
            let empty = Publish::empty(delay::DUE, BasicProperties::default());
            let Ok(answer) = timeout(self.broker.options.timeout, sender.send(empty)).await else {
                misses.fetch_add(1, Relaxed);
                return Err(self.broker.publishing.no_answer());
            };
            if !matches!(answer?, Answer::Stored) {
                // A refusal alone may only mean that the queue is full.
                if misses.load(Relaxed) > 0 {
                    misses.fetch_add(1, Relaxed);
                }
                return Err(BrokerError::refused("RabbitMQ refused the probe").into());
            }
            misses.store(0, Relaxed);
            sleep(self.broker.watch_interval()).await;
        }
    }

    /// Any process may relay this one's retries, so it learns that they come only from the reply to a probe.
    async fn probe_delays(&self, sender: &Sender, mut replies: Consumer) -> Result<()> {
        loop {
            sleep(self.broker.watch_interval()).await;
            let Some(delay) = *self.delay.lock() else {
                continue;
            };
            let id = ShortString::from(format!("{:016x}", fastrand::u64(..)));
            let properties = BasicProperties::default()
                .with_reply_to(REPLY_TO.into())
                .with_correlation_id(id.clone());
            self.broker.declare_delays().await?;
            let probe = delay::to_relay(delay, Bytes::new(), properties);
            self.broker
                .publishing
                .with_timeout(sender.send(probe))
                .await?;

            let replied = timeout(delay + LATE_AFTER, wait_for_reply(&mut replies, &id)).await;
            let is_late = replied.ok().transpose()?.is_none();
            self.is_late.store(is_late, Relaxed);
            if is_late {
                // One of the levels may have been deleted.
                self.broker.delays_are_missing();
            } else {
                *self.delay.lock() = None;
            }
        }
    }
}

async fn wait_for_reply(replies: &mut Consumer, id: &ShortString) -> Result<()> {
    while let Some(reply) = replies.next().await {
        if reply
            .map_err(from_client)?
            .properties
            .correlation_id()
            .as_ref()
            == Some(id)
        {
            return Ok(());
        }
    }
    Err(BrokerError::unknown("RabbitMQ stopped sending replies").into())
}
