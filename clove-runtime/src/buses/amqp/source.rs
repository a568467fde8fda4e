//! One subscription: how its verdicts reach RabbitMQ. `consume.rs` has the reading.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::BasicGetOptions;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::consume::Tap;
use super::declare::{is_missing, length};
use super::delay::{self, Ticket};
use super::flow::{Flow, Receipt, tracker};
use super::sender::Envelope;
use super::shared::Member;
use super::topology::{Format, Lane};
use super::writer::{Writer, is_unrouted};
use super::{Shared, wire};
use crate::adapter::{CrashCap, Delivery, Inbox, Source, Subscription};
use crate::buses::shared::{PendingSetup, envelope};
use crate::{Headers, Result};

/// RabbitMQ's default `consumer_timeout`. Nothing can renew it.
const LEASE: Duration = Duration::from_secs(30 * 60);
/// A quorum queue shuffles more than this many if they come back together.
const ORDERED_RETURNS: usize = 32;
const RETURN_TIME: Duration = Duration::from_millis(30);
/// One for each lane that is consumed, one to watch with, and one for a consumer that is being replaced.
const CHANNELS: usize = 4;

pub(super) struct QueueSource {
    pub(super) bus: Arc<Shared>,
    pub(super) member: Arc<Member>,
    /// For the main queue and the retry queue.
    pub(super) taps: [tokio::sync::Mutex<Option<Tap>>; 2],
    pub(super) caps: [CrashCap; 2],
    /// Whether the lane's last read ended in an error.
    pub(super) has_failed: [AtomicBool; 2],
    /// Read while a consumer is being started, so that the watch can wait for the outcome.
    pub(super) starting: tokio::sync::RwLock<()>,
    /// For each lane that is read.
    pub(super) flows: [TaskTracker; 3],
    /// Set when something has turned out to be missing.
    pub(super) must_declare: PendingSetup,
    /// How many messages the handlers take at once, which is the inbox's first window.
    pub(super) slots: OnceLock<usize>,
    /// Opened by the boot, so that it is the boot that finds a limit on them.
    unused_channels: Mutex<Vec<Channel>>,
    writer: Writer,
}

impl QueueSource {
    pub(super) async fn join(bus: Arc<Shared>, subscription: &Subscription) -> Result<Self> {
        let member = bus.join(subscription).await?;
        let channels = try_join_all([(); CHANNELS].map(|()| bus.consuming.channel())).await?;
        let writer = Writer::new(&bus.publishing);
        // An alarm must not stop a consumer from starting.
        bus.publishing.unless_blocked(writer.open()).await.transpose()?;
        Ok(Self {
            taps: Default::default(),
            caps: [(); 2].map(|()| CrashCap::new(bus.options.max_deliveries)),
            has_failed: Default::default(),
            starting: Default::default(),
            flows: [(); 3].map(|()| tracker()),
            must_declare: PendingSetup::default(),
            slots: OnceLock::new(),
            unused_channels: channels.into(),
            writer,
            member,
            bus,
        })
    }

    pub(super) async fn channel(&self) -> Result<Channel> {
        let unused = self.unused_channels.lock().pop();
        match unused.filter(|channel| channel.status().connected()) {
            Some(channel) => Ok(channel),
            None => self.bus.consuming.channel().await,
        }
    }

    pub(super) async fn open_flow(&self, lane: Lane, queue: &str) -> Result<Arc<Flow>> {
        Ok(Flow::new(self.channel().await?, lane, queue, &self.flows[lane as usize]))
    }

    pub(super) async fn declare_if_needed(&self) -> Result<()> {
        self.must_declare.run_if_set(|| self.bus.redeclare(&self.member)).await
    }

    /// Also returns which delivery this is, if the queue counts.
    pub(super) fn delivery(
        &self,
        flow: &Arc<Flow>,
        sent: lapin::message::Delivery,
    ) -> (Delivery<Receipt>, Option<u32>) {
        let number = wire::delivery_number(sent.redelivered, &sent.properties);
        let (message, headers) = wire::incoming(
            &self.member.subscription,
            sent.routing_key.as_str(),
            sent.data,
            &sent.properties,
        );
        // What was kept for a first subscription is copied straight to its main queue.
        let was_kept = sent.exchange.as_str().is_empty() && headers.contains_key(envelope::CHANNEL);
        let message = envelope::restore(message, headers, flow.lane != Lane::Main || was_kept);
        (Delivery { message, receipt: flow.receipt(sent.delivery_tag, sent.properties) }, number)
    }

    /// Writes a copy for `lane`, and once that is confirmed acks the original.
    async fn move_to(
        &self,
        lane: Lane,
        delay: Duration,
        delivery: &Delivery<Receipt>,
        headers: Headers,
    ) -> Result<()> {
        let receipt = &delivery.receipt;
        if !receipt.flow.is_open() {
            return Ok(());
        }
        self.declare_if_needed().await?;
        if !delay.is_zero() {
            self.bus.declare_delays().await?;
            self.bus.probe.expect(delay);
        }
        let stored = self.writer.store(self.copy(lane, delay, delivery, headers)).await;
        if stored.as_ref().is_err_and(|error| is_missing(error) || is_unrouted(error)) {
            let declaration =
                if delay.is_zero() { &self.must_declare } else { &self.bus.must_declare_delays };
            declaration.set();
        }
        stored?;
        // If this fails the channel is going, and trying again would only write a second copy.
        let _ = self.settle(std::slice::from_ref(receipt), false).await;
        Ok(())
    }

    fn copy(
        &self,
        lane: Lane,
        delay: Duration,
        delivery: &Delivery<Receipt>,
        mut headers: Headers,
    ) -> Envelope {
        let queue = self.member.queues.of(lane);
        let body = delivery.message.body().clone();
        let original = &delivery.receipt.properties;
        if delay.is_zero() {
            Envelope::to_queue(queue, body, wire::copy(original, headers))
        } else if self.member.queues.format == Format::One {
            delay::to_format_1_queue(queue, delay, body, wire::copy(original, headers))
        } else {
            Ticket::new(queue, delay).write(&mut headers);
            delay::to_relay(delay, body, wire::copy(original, headers))
        }
    }

    /// Returns `false` if the queue is empty.
    async fn take_suspect(&self, queue: &str, inbox: &Inbox<Receipt>) -> Result<bool> {
        let flow = self.open_flow(Lane::Suspect, queue).await?;
        let getting = flow.channel.basic_get(queue.into(), BasicGetOptions::default());
        let Some(fetched) = self.bus.consuming.ask(getting).await? else { return Ok(false) };
        let (delivery, number) = self.delivery(&flow, fetched.delivery);
        self.caps[0].try_suspect(delivery, number.unwrap_or(2), inbox);
        Ok(true)
    }

    /// Waits, briefly, until the queue has them: another replica may take them as fast as they come.
    async fn release_and_wait(&self, receipts: &[Receipt]) -> Result<()> {
        let Some(flow) = receipts.last().map(|it| &it.flow).filter(|flow| flow.is_open()) else {
            return Ok(());
        };
        let length = || self.bus.consuming.ask(length(&flow.channel, &flow.queue));
        let (before, began) = (length().await?, Instant::now());
        self.settle(receipts, true).await?;
        while length().await? < before + receipts.len() as u32 && began.elapsed() < RETURN_TIME {
            sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    async fn settle(&self, receipts: &[Receipt], requeue: bool) -> Result<()> {
        let mut by_flow: Vec<(&Arc<Flow>, Vec<u64>)> = Vec::new();
        for Receipt { flow, tag, .. } in receipts {
            match by_flow.iter_mut().find(|(known, _)| Arc::ptr_eq(known, flow)) {
                Some((_, tags)) => tags.push(*tag),
                None => by_flow.push((flow, vec![*tag])),
            }
        }
        for (flow, tags) in by_flow {
            self.bus.consuming.ask(flow.settle(tags, requeue)).await?;
        }
        Ok(())
    }
}

impl Source for QueueSource {
    type Receipt = Receipt;

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.consume(inbox).await
    }

    async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        self.settle(receipts, false).await
    }

    async fn retry(
        &self,
        delivery: &Delivery<Receipt>,
        delay: Duration,
        _headers: &Headers,
    ) -> Result<()> {
        self.move_to(
            Lane::Retry,
            delay,
            delivery,
            envelope::copy_old(&delivery.message, delivery.message.attempt()),
        )
        .await
    }

    async fn reject(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Result<()> {
        self.move_to(
            Lane::Dead,
            Duration::ZERO,
            delivery,
            envelope::dead_copy(&delivery.message, reason, failures),
        )
        .await
    }

    fn lease(&self) -> Option<Duration> {
        Some(LEASE)
    }

    async fn release_old(&self, receipts: &[Receipt]) -> Result<()> {
        let (ordered, others): (Vec<_>, Vec<_>) =
            receipts.iter().cloned().partition(|it| self.keeps_order(it.flow.lane));
        self.settle(&others, true).await?;
        for receipts in ordered.chunks(ORDERED_RETURNS) {
            self.release_and_wait(receipts).await?;
        }
        self.caps.iter().for_each(CrashCap::handed_back);
        Ok(())
    }

    async fn pause(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.close_taps(inbox).await
    }

    async fn close(&self) -> Result<()> {
        for flows in &self.flows {
            flows.wait().await;
        }
        Ok(())
    }

    async fn set_aside(&self, delivery: &Delivery<Receipt>) -> Result<()> {
        self.move_to(
            Lane::Suspect,
            Duration::ZERO,
            delivery,
            envelope::copy_old(&delivery.message, delivery.message.failures()),
        )
        .await
    }

    async fn read_suspect(&self, inbox: &Inbox<Receipt>) -> Result<bool> {
        // These are not moved to the new queue, where their deliveries would count from one again.
        if self.member.has_former_suspects.swap(false, Relaxed) {
            let former = self.bus.queues(&self.member.subscription, Format::One);
            if self.take_suspect(former.of(Lane::Suspect), inbox).await? {
                self.member.has_former_suspects.store(true, Relaxed);
                return Ok(true);
            }
        }
        self.take_suspect(self.member.queues.of(Lane::Suspect), inbox).await
    }
}
