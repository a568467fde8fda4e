//! One subscription: watches its queues, and takes its verdicts to RabbitMQ.

use std::sync::Arc;
use std::time::Duration;

use lapin::Channel;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::broker::Broker;
use super::channel::{Channels, QueueChannel, Receipt};
use super::delay::{self, Ticket};
use super::error::is_missing;
use super::reader::{self, Reader};
use super::sender::Publish;
use super::tasks::Tasks;
use super::topology::{Format, Lane, Queues};
use super::wire;
use super::writer::Writer;
use crate::adapter::{Delivery, Inbox, Release, Source, Subscription, Terms};
use crate::buses::shared::{PendingSetup, envelope};
use crate::{Headers, Result};

pub(super) struct QueueSource {
    broker: Arc<Broker>,
    tasks: Arc<Tasks>,
    queues: Arc<Queues>,
    main: Reader,
    retries: Reader,
    /// For watching, and for the quarantine.
    channels: Channels,
    /// Format 1's, until it is found to be missing. Clove 0.1 can fill it at any time.
    former_quarantine: Mutex<Option<String>>,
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
        let mut former_quarantine = None;
        if queues.format == Format::Two && broker.has_seen_format_1().await? {
            let former = broker.queues(subscription, Format::One);
            former_quarantine = Some(former.of(Lane::Quarantine).to_owned());
        }
        let source = Self {
            broker: Arc::clone(broker),
            tasks: Arc::clone(tasks),
            main: Reader::new(&broker.consuming, &queues, Lane::Main).await?,
            retries: Reader::new(&broker.consuming, &queues, Lane::Retry).await?,
            queues,
            channels: Channels::new(&broker.consuming),
            former_quarantine: Mutex::new(former_quarantine),
            setup: PendingSetup::default(),
            writer: Writer::new(&broker.publishing),
        };
        source.channels.reserve(2).await?;
        // An alarm must not stop a consumer from starting.
        broker.publishing.unless_blocked(source.writer.open()).await.transpose()?;
        Ok(source)
    }

    async fn declare_if_needed(&self) -> Result<()> {
        self.setup.run_if_set(|| self.tasks.redeclare(&self.queues)).await
    }

    async fn read_until_error(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.tasks.probe.check_majority()?;
        self.declare_if_needed().await?;
        let quarantine = self.channels.open(self.queues.of(Lane::Quarantine)).await?;
        self.check_quarantine(&quarantine, inbox).await?;
        let watch = self.watch(&quarantine, inbox);
        tokio::try_join!(self.main.run(inbox), self.retries.run(inbox), watch).map(drop)
    }

    /// Notices a dead connection and missing queues, and shows the bus's problems in health.
    async fn watch(&self, quarantine: &QueueChannel, inbox: &Inbox<Receipt>) -> Result<()> {
        loop {
            revoke_closed(inbox);
            self.declare_if_needed().await?;
            self.check_nothing_is_deleted(quarantine.raw()).await?;
            self.tasks.probe.check_majority()?;
            // A queue that has no leader tells its length, but starts no consumer.
            self.main.started().await;
            self.retries.started().await;
            inbox.connected();
            let problems = self.tasks.problems(&self.queues);
            let _reported: Vec<_> = problems.iter().map(|problem| inbox.report(problem)).collect();
            sleep(self.broker.watch_interval()).await;
            self.check_quarantine(quarantine, inbox).await?;
        }
    }

    /// Looks for what no consumer would miss if it were deleted, as by an `expires` policy.
    async fn check_nothing_is_deleted(&self, channel: &Channel) -> Result<()> {
        let link = &self.broker.consuming;
        link.find_exchange(channel, &self.broker.options.exchange).await?;
        link.length(channel, self.queues.of(Lane::Dead)).await?;
        link.length(channel, self.queues.of(Lane::Unreadable)).await?;
        Ok(())
    }

    async fn check_quarantine(&self, channel: &QueueChannel, inbox: &Inbox<Receipt>) -> Result<()> {
        if channel.length().await? > 0 || self.former_quarantine_with_messages().await?.is_some() {
            inbox.check_quarantine();
        }
        Ok(())
    }

    async fn former_quarantine_with_messages(&self) -> Result<Option<String>> {
        let Some(queue) = self.former_quarantine.lock().clone() else { return Ok(None) };
        let Some(length) = self.broker.consuming.length_if_present(&queue).await? else {
            *self.former_quarantine.lock() = None;
            return Ok(None);
        };
        Ok((length > 0).then_some(queue))
    }

    /// Adds messages from the front of `queue` until there are `limit`, or it is empty.
    async fn take_quarantined(
        &self,
        queue: &str,
        limit: usize,
        taken: &mut Vec<Delivery<Receipt>>,
    ) -> Result<()> {
        let channel = self.channels.open(queue).await?;
        while taken.len() < limit
            && let Some(sent) = channel.get().await?
        {
            taken.push(reader::delivery(&self.queues, Lane::Quarantine, &channel, sent));
        }
        Ok(())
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
        // A release is such a retry, and during an alarm the engine can requeue the message instead.
        let stored = if lane == Lane::Retry {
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
            Ticket::new(queue, delay).write(&mut headers);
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
            .runtime(self.broker.runtime().clone())
    }

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let ended = self.read_until_error(inbox).await;
        revoke_closed(inbox);
        if ended.as_ref().is_err_and(is_missing) {
            self.setup.set();
        }
        ended
    }

    async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        for (channel, tags) in by_channel(receipts) {
            channel.ack(tags).await?;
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
            channel.requeue(&tags).await?;
        }
        Ok(())
    }

    async fn quarantine(&self, delivery: &Delivery<Receipt>, headers: &Headers) -> Result<()> {
        self.move_to(Lane::Quarantine, delivery, envelope::copy(&delivery.message, headers)).await
    }

    async fn read_quarantine(&self, limit: usize) -> Result<Vec<Delivery<Receipt>>> {
        // Format 1's are read where they are, since a copy would not have their delivery counts.
        let former = self.former_quarantine_with_messages().await?;
        let queue = former.as_deref().unwrap_or(self.queues.of(Lane::Quarantine));
        let mut taken = Vec::new();
        match self.take_quarantined(queue, limit, &mut taken).await {
            Err(error) if taken.is_empty() => Err(error),
            // Each of these has been charged with a delivery, so it should run.
            _ => Ok(taken),
        }
    }

    async fn close(&self) -> Result<()> {
        tokio::join!(self.main.closed(), self.retries.closed(), self.channels.all_closed());
        Ok(())
    }
}

/// The broker has taken back what it sent on a channel that has closed.
fn revoke_closed(inbox: &Inbox<Receipt>) {
    drop(inbox.revoke(|receipt| !receipt.channel.is_open()));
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
        match groups.iter_mut().find(|(known, _)| Arc::ptr_eq(known, channel)) {
            Some((_, tags)) => tags.push(*tag),
            None => groups.push((channel, vec![*tag])),
        }
    }
    groups
}
