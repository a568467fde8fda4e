//! The lock of an exclusive subscription: whoever is the only consumer of an empty queue holds it.
//!
//! Unlike an exclusive queue, that can be declared ahead, is replicated, and can be waited for
//! without an error in the broker's log for each try.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::broker::Broker;
use super::channel::{Channels, QueueChannel};
use super::error::is_missing;
use super::topology::{Lane, Queues, quorum};
use crate::{BrokerError, Result};

pub(super) struct Lock {
    broker: Arc<Broker>,
    queues: Arc<Queues>,
    channels: Channels,
    held: Mutex<Option<Arc<Held>>>,
    turn: Mutex<CancellationToken>,
}

struct Held {
    channel: Arc<QueueChannel>,
    _consumer: lapin::Consumer,
    since: Instant,
    /// Whether its turn has begun. A turn that has ended needs a new lock.
    has_begun: AtomicBool,
}

impl Lock {
    pub(super) fn new(broker: &Arc<Broker>, queues: &Arc<Queues>) -> Self {
        let lock = Self {
            broker: Arc::clone(broker),
            queues: Arc::clone(queues),
            channels: Channels::new(&broker.consuming),
            held: Mutex::default(),
            turn: Mutex::default(),
        };
        lock.end_turn();
        lock
    }

    pub(super) async fn declare(&self) -> Result<()> {
        self.broker
            .declarer()
            .await?
            .queue(&self.queues.lock(), quorum())
            .await
    }

    /// The broker keeps the consumer of a silent connection for at least a heartbeat.
    pub(super) fn lease(&self) -> Duration {
        let longest = self.broker.options.timeout * 2;
        self.broker
            .consuming
            .heartbeat()
            .map_or(longest, |heartbeat| heartbeat.min(longest))
    }

    /// Cancelled unless this replica is the active one.
    pub(super) fn turn(&self) -> CancellationToken {
        self.turn.lock().clone()
    }

    /// The next renewal then fails.
    pub(super) fn end_turn(&self) {
        self.turn.lock().cancel();
    }

    /// Takes or renews it. Returns whether it is this replica's turn.
    pub(super) async fn take(&self) -> Result<bool> {
        let held = self.held.lock().clone();
        let held = match held {
            Some(held) => held,
            None => match self.acquire().await? {
                Some(held) => held,
                None => return Ok(false),
            },
        };
        if !held.channel.is_open() {
            self.release();
            return Ok(false);
        }
        if !self.turn().is_cancelled() {
            return self.renew(&held).await;
        }
        if held.has_begun.load(Relaxed) || !self.is_handed_over(&held).await? {
            return Ok(false);
        }
        held.has_begun.store(true, Relaxed);
        *self.turn.lock() = CancellationToken::new();
        Ok(true)
    }

    pub(super) fn release(&self) {
        self.end_turn();
        self.held.lock().take();
    }

    pub(super) async fn close(&self) {
        self.release();
        self.channels.all_closed().await;
    }

    async fn acquire(&self) -> Result<Option<Arc<Held>>> {
        let link = &self.broker.consuming;
        let queue = &self.queues.lock();
        match link.consumer_count(queue).await {
            Ok(0) => {}
            Ok(_) => return Ok(None),
            Err(error) if is_missing(&error) => self.declare().await?,
            Err(error) => return Err(error),
        }
        let channel = self.channels.open(queue).await?;
        let consumer = channel.consume(1).await?;
        // Of two replicas that try at once, at least the later sees both.
        if link.consumer_count(queue).await? != 1 {
            drop((consumer, channel));
            sleep(Duration::from_millis(fastrand::u64(..100))).await;
            return Ok(None);
        }
        let has_begun = AtomicBool::new(false);
        let held = Arc::new(Held {
            channel,
            _consumer: consumer,
            since: Instant::now(),
            has_begun,
        });
        *self.held.lock() = Some(Arc::clone(&held));
        Ok(Some(held))
    }

    async fn renew(&self, held: &Held) -> Result<bool> {
        let link = &self.broker.consuming;
        // A queue that is busy or has no leader answers zero.
        if link
            .find_queue(held.channel.raw(), &self.queues.lock())
            .await?
            .consumer_count()
            == 0
        {
            return Err(BrokerError::unknown("RabbitMQ did not confirm the lock").into());
        }
        Ok(true)
    }

    /// Whether the last holder's messages are back in their queues. A quorum queue counts a consumer
    /// for as long as it has any, even once it is cancelled.
    async fn is_handed_over(&self, held: &Held) -> Result<bool> {
        if !self.queues.subscription.ordered {
            return Ok(true);
        }
        held.channel.catch_up().await?;
        for lane in [Lane::Main, Lane::Retry, Lane::Quarantine] {
            let queue = self.queues.of(lane);
            if self.broker.consuming.consumer_count(queue).await? == 0 {
                continue;
            }
            if held.since.elapsed() < self.lease() {
                return Ok(false);
            }
            let problem = format!(
                "order cannot be kept while {queue:?} has another consumer: stop the replicas that \
                 are not `ordered`"
            );
            return Err(BrokerError::refused(problem).into());
        }
        Ok(true)
    }
}
