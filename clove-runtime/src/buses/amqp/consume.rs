//! Reads the main queue and the retry queue.
//!
//! RabbitMQ pushes up to a prefetch that is fixed for each consumer. So to follow the handlers' pace, a
//! consumer is replaced when its prefetch is far from the inbox's window.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::Fuse;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{FieldTable, ShortString};
use tokio::time::{Instant, sleep};

use super::flow::{Flow, Receipt};
use super::source::QueueSource;
use super::topology::{Lane, quorum_queue};
use crate::Result;
use crate::adapter::Inbox;

const LANES: [Lane; 2] = [Lane::Main, Lane::Retry];
const UNPARK_INTERVAL: Duration = Duration::from_secs(1);
const MISFIT_TIME: Duration = Duration::from_millis(200);

/// A consumer, on a channel of its own.
pub(super) struct Tap {
    flow: Arc<Flow>,
    tag: ShortString,
    /// Fused, because it reports its end only once.
    consumer: Fuse<lapin::Consumer>,
    prefetch: usize,
}

impl QueueSource {
    /// Runs until something fails.
    pub(super) async fn consume(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let failure = tokio::try_join!(
            self.read_lane(Lane::Main, inbox),
            self.read_lane(Lane::Retry, inbox),
            self.watch(inbox),
            self.keep_unparking(inbox)
        );
        self.redeclare_soon();
        for tap in &self.taps {
            *tap.lock().await = None;
        }
        failure.map(drop)
    }

    pub(super) fn redeclare_soon(&self) {
        self.bus.delays.forget_if(|()| true);
        self.must_declare.set();
    }

    /// Notices a dead connection, missing queues, and suspects that another process left.
    async fn watch(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let (link, channel) = (&self.bus.consuming, self.bus.consuming.channel().await?);
        loop {
            self.declare_if_needed().await?;
            if link.ask(quorum_queue(&channel, self.queues.of(Lane::Suspect), None)).await? > 0 {
                inbox.found_suspect();
            }
            inbox.connected();
            let blocked = self.bus.publishing.check_unblocked().err();
            let _shown = blocked
                .map(|cause| inbox.report(&format!("retries and dead letters must wait: {cause}")));
            sleep(self.bus.options.timeout / 2).await;
        }
    }

    async fn keep_unparking(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let mut _shown = None;
        loop {
            let is_due = self.bus.must_unpark.is_set();
            // A retry that missed its queue just before the declaration needs a moment to be parked.
            sleep(UNPARK_INTERVAL).await;
            if is_due {
                let unparked = self.bus.must_unpark.run_if_set(|| self.bus.unpark()).await;
                _shown = unparked.err().map(|error| {
                    inbox.report(&format!("parked retries could not be moved: {error}"))
                });
            } else {
                _shown = None;
            }
        }
    }

    async fn declare_if_needed(&self) -> Result<()> {
        self.must_declare.run_if_set(|| self.bus.declare(&self.subscription, &self.queues)).await
    }

    async fn read_lane(&self, lane: Lane, inbox: &Inbox<Receipt>) -> Result<()> {
        // If a message broke the connection, those behind it should not be charged with it again.
        let mut one_first = self.must_declare.is_set();
        self.declare_if_needed().await?;
        let mut slot = self.taps[lane as usize].lock().await;
        loop {
            self.close_tap(&mut slot, inbox).await?;
            // What the old channel gives back must not find newer messages started.
            if self.keeps_order(lane) {
                self.flows[lane as usize].wait().await;
            }
            inbox.room(0).await;
            let is_trial = std::mem::take(&mut one_first);
            let (tap, mut fitted_at) = (
                slot.insert(self.open_tap(lane, if is_trial { 1 } else { inbox.window() }).await?),
                Instant::now(),
            );
            // Handler times jump about, so a small misfit must last before it counts.
            while fitted_at.elapsed() < MISFIT_TIME && inbox.window() < tap.prefetch * 8 {
                let first = tap
                    .consumer
                    .next()
                    .await
                    .ok_or("RabbitMQ cancelled the consumer: its queue may be gone")??;
                self.take_in(tap, Some(first), inbox);
                if is_trial {
                    break;
                }
                if (tap.prefetch / 4..=tap.prefetch + tap.prefetch / 8).contains(&inbox.window()) {
                    fitted_at = Instant::now();
                }
            }
        }
    }

    pub(super) fn keeps_order(&self, lane: Lane) -> bool {
        lane == Lane::Main && self.subscription.max_in_flight == 1
    }

    async fn open_tap(&self, lane: Lane, window: usize) -> Result<Tap> {
        let (link, prefetch) = (&self.bus.consuming, u16::try_from(window).unwrap_or(u16::MAX));
        // The flow comes first: if this is cancelled, only closing the channel frees what it was sent.
        let flow = self.flow(link.channel().await?, lane);
        let channel = &flow.channel;
        link.ask(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        let consuming = channel.basic_consume(
            self.queues.of(lane).into(),
            "".into(),
            BasicConsumeOptions::default(),
            FieldTable::default(),
        );
        let consumer = link.ask(consuming).await?;
        Ok(Tap { flow, tag: consumer.tag(), consumer: consumer.fuse(), prefetch: prefetch.into() })
    }

    pub(super) async fn close_taps(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        for lane in LANES {
            self.close_tap(&mut *self.taps[lane as usize].lock().await, inbox).await?;
        }
        Ok(())
    }

    /// Cancels the consumer, and takes in what it had been sent.
    async fn close_tap(&self, slot: &mut Option<Tap>, inbox: &Inbox<Receipt>) -> Result<()> {
        let Some(mut tap) = slot.take() else { return Ok(()) };
        let flow = Arc::clone(&tap.flow);
        let closing = async {
            // The client drops deliveries that follow the cancel, and a quorum queue sends what was under
            // way. So acks, which bring more, are held until the flow has run dry.
            let _no_acks = flow.sending.lock().await;
            let mut is_dry = false;
            while !is_dry && flow.unsettled() < tap.prefetch {
                is_dry = quorum_queue(&flow.channel, &flow.queue, None).await? == 0;
                self.take_in(&mut tap, None, inbox);
            }
            flow.channel.basic_cancel(tap.tag.clone(), BasicCancelOptions::default()).await?;
            self.accept(&flow, tap.consumer.by_ref().try_collect::<Vec<_>>().await?, inbox);
            Result::<()>::Ok(())
        };
        self.bus.consuming.ask(closing).await
    }

    /// Passes `first`, and every delivery that has come since, to the inbox.
    fn take_in(
        &self,
        tap: &mut Tap,
        first: Option<lapin::message::Delivery>,
        inbox: &Inbox<Receipt>,
    ) {
        let ready = std::iter::from_fn(|| tap.consumer.next().now_or_never()??.ok());
        self.accept(&tap.flow, first.into_iter().chain(ready), inbox);
    }

    fn accept(
        &self,
        flow: &Arc<Flow>,
        sent: impl IntoIterator<Item = lapin::message::Delivery>,
        inbox: &Inbox<Receipt>,
    ) {
        let mut trusted = Vec::new();
        for (delivery, number) in sent.into_iter().map(|sent| self.delivery(flow, sent)) {
            match number.is_none_or(|number| self.caps[flow.lane as usize].is_suspect(number)) {
                true => inbox.set_aside(delivery),
                false => trusted.push(delivery),
            }
        }
        inbox.push(trusted);
    }
}
