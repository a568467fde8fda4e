//! One subscription: watches its queues, and takes its verdicts to RabbitMQ.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::broker::Broker;
use super::channel::{QueueChannel, Receipt};
use super::delay::{self, Ticket};
use super::error::is_missing;
use super::lock::Lock;
use super::pause::PauseFlag;
use super::quarantine::Quarantine;
use super::reader::Reader;
use super::sender::Publish;
use super::tasks::Tasks;
use super::topology::{Format, Lane, Queues};
use super::wire;
use super::writer::Writer;
use crate::adapter::{Delivery, Inbox, Release, Source, Subscription, Terms};
use crate::buses::shared::{PendingSetup, envelope};
use crate::{BrokerError, Headers, Result};

/// RabbitMQ closes a channel that has held a message for its `consumer_timeout`, 30 minutes by default.
const LONGEST_HOLD: Duration = Duration::from_secs(15 * 60);

pub(super) struct QueueSource {
    broker: Arc<Broker>,
    tasks: Arc<Tasks>,
    queues: Arc<Queues>,
    main: Reader,
    retries: Reader,
    quarantine: Quarantine,
    pause: PauseFlag,
    lock: Lock,
    /// Set when something has turned out to be missing.
    setup: PendingSetup,
    writer: Writer,
}

impl QueueSource {
    pub(super) async fn subscribe(
        broker: &Arc<Broker>,
        tasks: &Arc<Tasks>,
        subscription: &Subscription,
    ) -> Result<Self> {
        let queues = Arc::new(broker.queues_to_use(subscription).await?);
        tasks.subscribe(&queues).await?;
        let source = Self {
            broker: Arc::clone(broker),
            tasks: Arc::clone(tasks),
            main: Reader::new(&broker.consuming, &queues, Lane::Main).await?,
            retries: Reader::new(&broker.consuming, &queues, Lane::Retry).await?,
            quarantine: Quarantine::new(broker, &queues).await?,
            pause: PauseFlag::new(broker, &queues),
            lock: Lock::new(broker, &queues),
            queues,
            setup: PendingSetup::default(),
            writer: Writer::new(&broker.publishing),
        };
        if subscription.exclusive {
            source.lock.declare().await?;
        }
        // It also sets the flag up, so that a consumer that has started can be paused.
        source.pause.is_set().await?;
        // An alarm must not stop a consumer from starting.
        broker
            .publishing
            .unless_blocked(source.writer.open())
            .await
            .transpose()?;
        Ok(source)
    }

    async fn declare_if_needed(&self) -> Result<()> {
        self.setup
            .run_if_set(|| self.tasks.redeclare(&self.queues))
            .await
    }

    async fn read_until_error(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.tasks.probe.check_majority()?;
        self.declare_if_needed().await?;
        self.report_state(inbox).await?;
        let main = self.main.run(inbox, &self.lock);
        let retries = self.retries.run(inbox, &self.lock);
        tokio::try_join!(main, retries, self.watch(inbox)).map(drop)
    }

    async fn report_state(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        inbox.set_paused(self.pause.is_set().await?);
        if self.quarantine.has_messages().await? {
            inbox.check_quarantine();
        }
        Ok(())
    }

    /// Notices a dead connection and missing queues, and shows the bus's problems in health.
    async fn watch(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        loop {
            self.revoke_closed(inbox);
            self.declare_if_needed().await?;
            self.check_nothing_is_deleted().await?;
            self.tasks.probe.check_majority()?;
            // A queue that has no leader tells its length, but starts no consumer.
            self.main.started().await;
            self.retries.started().await;
            inbox.connected();
            let mut problems = self.tasks.problems(&self.queues);
            if self.is_ordered() {
                problems.extend(self.check_held(inbox)?);
            }
            let _reported: Vec<_> = problems
                .iter()
                .map(|problem| inbox.report(problem))
                .collect();
            sleep(self.broker.watch_interval()).await;
            self.report_state(inbox).await?;
        }
    }

    /// Looks for what no consumer would miss if it were deleted, as by an `expires` policy.
    async fn check_nothing_is_deleted(&self) -> Result<()> {
        let link = &self.broker.consuming;
        link.find_exchange(&self.broker.options.exchange).await?;
        link.queue_length(self.queues.of(Lane::Dead)).await?;
        link.queue_length(self.queues.of(Lane::Unreadable)).await?;
        Ok(())
    }

    fn is_ordered(&self) -> bool {
        self.queues.subscription.ordered
    }

    /// The broker has taken back what it sent on a channel that has closed. An ordered subscription
    /// ends its turn instead, since later messages would take the place of those that are dropped.
    fn revoke_closed(&self, inbox: &Inbox<Receipt>) {
        if !self.is_ordered() {
            drop(inbox.revoke(|receipt| !receipt.channel.is_open()));
        }
    }

    /// For an ordered subscription. Returns what its health should show.
    fn check_held(&self, inbox: &Inbox<Receipt>) -> Result<Option<String>> {
        let held = inbox.held();
        if held.iter().any(|receipt| !receipt.channel.is_open()) {
            return Err(BrokerError::unknown("RabbitMQ took back messages that were held").into());
        }
        // The engine then stores each waiting retry with its due time, and the next turn reads it anew.
        if held
            .iter()
            .any(|receipt| receipt.received_at.elapsed() > LONGEST_HOLD)
        {
            self.lock.end_turn();
        }
        Ok(self
            .main
            .problem(&held, inbox)
            .or_else(|| self.retries.problem(&held, inbox)))
    }

    /// Writes a copy to `lane`, and once that is confirmed acks the original.
    async fn move_to(
        &self,
        lane: Lane,
        delivery: &Delivery<Receipt>,
        headers: Headers,
    ) -> Result<()> {
        let Delivery { message, receipt } = delivery;
        if !receipt.channel.is_open() {
            return Ok(());
        }
        self.declare_if_needed().await?;
        let properties = wire::copy(&receipt.properties, headers);
        let copy = Publish::to_queue(self.queues.of(lane), message.body().clone(), properties);
        // These may be releases, and during an alarm the engine can requeue the message instead.
        let is_release = lane == Lane::Retry || (lane == Lane::Quarantine && self.is_ordered());
        let stored = if is_release {
            self.writer.store_unless_blocked(copy).await
        } else {
            self.writer.store(copy).await
        };
        if stored.as_ref().is_err_and(is_missing) {
            self.setup.set();
        }
        stored?;
        ack_copied(receipt).await;
        Ok(())
    }

    /// The same, for a copy that reaches the retry queue after `delay`.
    async fn move_to_delay(
        &self,
        delay: Duration,
        delivery: &Delivery<Receipt>,
        mut headers: Headers,
    ) -> Result<()> {
        let Delivery { message, receipt } = delivery;
        if !receipt.channel.is_open() {
            return Ok(());
        }
        self.broker.declare_delays().await?;
        self.tasks.probe.expect(delay);
        let queue = self.queues.of(Lane::Retry);
        let body = message.body().clone();
        let copy = if self.queues.format == Format::One {
            delay::to_format_1_queue(queue, delay, body, wire::copy(&receipt.properties, headers))
        } else {
            Ticket::new("", queue, delay).write(&mut headers);
            delay::to_relay(delay, body, wire::copy(&receipt.properties, headers))
        };
        let stored = self.writer.store(copy).await;
        if stored.as_ref().is_err_and(is_missing) {
            self.broker.delays_are_missing();
        }
        stored?;
        ack_copied(receipt).await;
        Ok(())
    }
}

impl Source for QueueSource {
    type Receipt = Receipt;

    fn terms(&self) -> Terms {
        Terms::default()
            .release(Release::Counted)
            .max_deliveries(self.broker.options.max_deliveries)
            .lock_lease(self.lock.lease())
            .runtime(self.broker.runtime().clone())
    }

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let ended = self.read_until_error(inbox).await;
        self.revoke_closed(inbox);
        if ended.as_ref().is_err_and(is_missing) {
            self.setup.set();
        }
        ended
    }

    async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        for (channel, tags) in by_channel(receipts) {
            channel.ack(tags).await?;
            // An ack gets no answer. Without this, keys would run ahead over a dead connection, and
            // the next replica would go back and repeat all of that.
            if self.is_ordered()
                && let Err(error) = channel.length().await
                && channel.is_open()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn retry(
        &self,
        delivery: &Delivery<Receipt>,
        delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        let headers = envelope::copy(&delivery.message, headers);
        if delay.is_zero() {
            self.move_to(Lane::Retry, delivery, headers).await
        } else {
            self.move_to_delay(delay, delivery, headers).await
        }
    }

    async fn reject(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Result<()> {
        let headers = envelope::dead_copy(&delivery.message, reason, failures);
        self.move_to(Lane::Dead, delivery, headers).await
    }

    async fn release(&self, deliveries: &[Delivery<Receipt>]) -> Result<()> {
        for (channel, tags) in by_channel(deliveries.iter().map(|delivery| &delivery.receipt)) {
            if channel.queue() == self.queues.of(Lane::Quarantine) {
                self.quarantine.mark_unsorted();
            } else if self.is_ordered() {
                // They go back together and in order when the turn ends, which closes their channel.
                continue;
            }
            channel.requeue(&tags).await?;
        }
        Ok(())
    }

    async fn quarantine(&self, delivery: &Delivery<Receipt>, headers: &Headers) -> Result<()> {
        let mut headers = envelope::copy(&delivery.message, headers);
        self.quarantine
            .add_position(&delivery.receipt, &mut headers);
        let moved = self.move_to(Lane::Quarantine, delivery, headers).await;
        self.quarantine.mark_unsorted();
        moved
    }

    async fn read_quarantine(&self, limit: usize) -> Result<Vec<Delivery<Receipt>>> {
        if self.is_ordered() && self.lock.turn().is_cancelled() {
            return Err(BrokerError::not_sent("this replica's turn has ended").into());
        }
        let read = self.quarantine.read(limit, &self.writer).await;
        if read.is_err() && self.is_ordered() {
            // A message may have been taken and not seen, and no later one may pass it.
            self.lock.end_turn();
        }
        read
    }

    async fn lock(&self) -> Result<bool> {
        if self.lock.turn().is_cancelled() {
            self.quarantine.mark_unsorted();
        }
        self.lock.take().await
    }

    async fn unlock(&self) -> Result<()> {
        self.lock.release();
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        tokio::join!(
            self.main.closed(),
            self.retries.closed(),
            self.quarantine.closed()
        );
        self.lock.close().await;
        Ok(())
    }
}

async fn ack_copied(original: &Receipt) {
    // If this fails the channel is going, and trying again would only write a second copy.
    let _ = original.channel.ack(vec![original.tag]).await;
}

fn by_channel<'a>(
    receipts: impl IntoIterator<Item = &'a Receipt>,
) -> Vec<(&'a Arc<QueueChannel>, Vec<u64>)> {
    let mut groups: Vec<(&Arc<QueueChannel>, Vec<u64>)> = Vec::new();
    for Receipt { channel, tag, .. } in receipts {
        match groups
            .iter_mut()
            .find(|(known, _)| Arc::ptr_eq(known, channel))
        {
            Some((_, tags)) => tags.push(*tag),
            None => groups.push((channel, vec![*tag])),
        }
    }
    groups
}
