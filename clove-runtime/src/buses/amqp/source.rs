//! One subscription: how its verdicts reach RabbitMQ. `consume.rs` has the reading.

use std::sync::Arc;
use std::time::Duration;

use lapin::Channel;
use lapin::options::BasicGetOptions;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::consume::Tap;
use super::copier::{Copier, Copy};
use super::flow::{Flow, Receipt, tracker};
use super::topology::{Lane, Queues, quorum_queue};
use super::{Shared, delay, wire};
use crate::adapter::{CrashCap, Delivery, Inbox, Source, Subscription};
use crate::buses::shared::{PendingSetup, envelope};
use crate::{Headers, Result};

/// RabbitMQ's default `consumer_timeout`. Nothing can renew it.
const LEASE: Duration = Duration::from_secs(30 * 60);
/// A quorum queue shuffles more than this many if they come back together.
const ORDERED_RETURNS: usize = 32;
const RETURN_TIME: Duration = Duration::from_millis(30);

pub(super) struct QueueSource {
    pub(super) bus: Arc<Shared>,
    pub(super) subscription: Subscription,
    pub(super) queues: Queues,
    /// For the main queue and the retry queue.
    pub(super) taps: [tokio::sync::Mutex<Option<Tap>>; 2],
    pub(super) caps: [CrashCap; 2],
    /// For each lane that is read.
    pub(super) flows: [TaskTracker; 3],
    /// After a failure, the queues may be gone.
    pub(super) must_declare: PendingSetup,
    /// For each lane.
    copiers: [Copier; 4],
    delay_copier: Copier,
}

impl QueueSource {
    pub(super) async fn join(bus: Arc<Shared>, subscription: &Subscription) -> Result<Self> {
        let queues = Queues::new(&bus.options, subscription);
        bus.declare(subscription, &queues).await?;
        let caps = [(); 2].map(|()| CrashCap::new(bus.options.max_deliveries));
        let (taps, must_declare, copiers, delay_copier) = Default::default();
        let flows = [(); 3].map(|()| tracker());
        Ok(Self {
            bus,
            subscription: *subscription,
            queues,
            flows,
            taps,
            caps,
            must_declare,
            copiers,
            delay_copier,
        })
    }

    pub(super) fn flow(&self, channel: Channel, lane: Lane) -> Arc<Flow> {
        Flow::new(channel, lane, self.queues.of(lane), &self.flows[lane as usize])
    }

    /// Also returns which delivery this is, if the queue counts.
    pub(super) fn delivery(
        &self,
        flow: &Arc<Flow>,
        sent: lapin::message::Delivery,
    ) -> (Delivery<Receipt>, Option<u32>) {
        let number = wire::delivery_number(sent.redelivered, &sent.properties);
        let (message, headers) = wire::incoming(
            &self.subscription,
            sent.routing_key.as_str(),
            sent.data,
            &sent.properties,
        );
        let message = envelope::restore(message, headers, flow.lane != Lane::Main);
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
        let (receipt, queue) = (&delivery.receipt, self.queues.of(lane));
        if !receipt.flow.is_open() {
            return Ok(());
        }
        let (copier, (exchange, key)) = match delay.is_zero() {
            true => (&self.copiers[lane as usize], (String::new(), queue.to_owned())),
            false => (&self.delay_copier, delay::route(delay, queue)),
        };
        let copy = Copy {
            exchange,
            key,
            body: delivery.message.body().clone(),
            properties: wire::copy(&receipt.properties, headers),
        };
        if !delay.is_zero() {
            // The broker confirms a delayed copy though its queue be gone.
            self.must_declare
                .run_if_set(|| self.bus.declare(&self.subscription, &self.queues))
                .await?;
        }
        if let Err(error) = copier.write(&self.bus.publishing, copy).await {
            self.redeclare_soon();
            return Err(error);
        }
        // If this fails the channel is going, and trying again would only write a second copy.
        let _ = self.settle(std::slice::from_ref(receipt), false).await;
        Ok(())
    }

    /// Waits, briefly, until the queue has them: another replica may take them as fast as they come.
    async fn release_and_wait(&self, receipts: &[Receipt]) -> Result<()> {
        let Some(flow) = receipts.last().map(|it| &it.flow).filter(|flow| flow.is_open()) else {
            return Ok(());
        };
        let length = || self.bus.consuming.ask(quorum_queue(&flow.channel, &flow.queue, None));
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
        let (link, cap) = (&self.bus.consuming, &self.caps[0]);
        let flow = self.flow(link.channel().await?, Lane::Suspect);
        let fetched = link
            .ask(
                flow.channel
                    .basic_get(self.queues.of(Lane::Suspect).into(), BasicGetOptions::default()),
            )
            .await?;
        let Some(fetched) = fetched else { return Ok(false) };
        let (delivery, number) = self.delivery(&flow, fetched.delivery);
        cap.try_suspect(delivery, number.unwrap_or(2), inbox);
        Ok(true)
    }
}
