//! Reads the main queue and the retry queue.
//!
//! RabbitMQ pushes up to a prefetch that is fixed for each consumer. So to follow the handlers' pace, a
//! consumer is replaced when its prefetch is far from the inbox's window.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::stream::Fuse;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::Channel;
use lapin::options::BasicCancelOptions;
use lapin::types::ShortString;
use tokio::time::{Instant, sleep};

use super::declare::{find_exchange, is_missing, length};
use super::flow::{Flow, Receipt};
use super::source::QueueSource;
use super::topology::Lane;
use crate::Result;
use crate::adapter::Inbox;

const LANES: [Lane; 2] = [Lane::Main, Lane::Retry];
const MISFIT_TIME: Duration = Duration::from_millis(200);
/// RabbitMQ has no prefetch in bytes, so when messages turn large this many arrive before that is known.
const MAX_READ_AHEAD: usize = 128;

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
        self.bus.probe.check_majority()?;
        let ended = tokio::try_join!(
            self.read_lane(Lane::Main, inbox),
            self.read_lane(Lane::Retry, inbox),
            self.watch(inbox)
        );
        if ended.as_ref().is_err_and(is_missing) {
            self.must_declare.set();
        }
        for lane in LANES {
            self.has_failed[lane as usize].store(true, Relaxed);
            *self.taps[lane as usize].lock().await = None;
        }
        ended.map(drop)
    }

    /// Notices a dead connection, missing queues and suspects, and shows the bus's problems in health.
    async fn watch(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let channel = self.channel().await?;
        loop {
            self.declare_if_needed().await?;
            if self.look_for_suspects(&channel).await? {
                inbox.found_suspect();
            }
            self.bus.probe.check_majority()?;
            // A queue that has no leader tells its length, but starts no consumer.
            drop(self.starting.write().await);
            inbox.connected();
            let problems = self.bus.problems(&self.member);
            let _shown: Vec<_> = problems.iter().map(|problem| inbox.report(problem)).collect();
            sleep(self.bus.watch_interval()).await;
        }
    }

    /// Fails if something that no consumer would miss has been deleted, as by an `expires` policy.
    async fn look_for_suspects(&self, channel: &Channel) -> Result<bool> {
        let link = &self.bus.consuming;
        let queues = &self.member.queues;
        link.ask(find_exchange(channel, &self.bus.options.exchange)).await?;
        link.ask(length(channel, queues.of(Lane::Dead))).await?;
        link.ask(length(channel, queues.of(Lane::Unreadable))).await?;
        let suspects = link.ask(length(channel, queues.of(Lane::Suspect))).await?;
        Ok(suspects > 0 || self.member.has_former_suspects.load(Relaxed))
    }

    fn window(&self, inbox: &Inbox<Receipt>) -> usize {
        let window = inbox.window();
        window.min(self.slots.get_or_init(|| window) + MAX_READ_AHEAD)
    }

    async fn read_lane(&self, lane: Lane, inbox: &Inbox<Receipt>) -> Result<()> {
        // If a message broke the connection, those behind it should not be charged with it again.
        let mut one_first = self.has_failed[lane as usize].swap(false, Relaxed);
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
                slot.insert(
                    self.open_tap(lane, if is_trial { 1 } else { self.window(inbox) }).await?,
                ),
                Instant::now(),
            );
            // Handler times jump about, so a small misfit must last before it counts.
            while fitted_at.elapsed() < MISFIT_TIME && self.window(inbox) < tap.prefetch * 8 {
                let Some(first) = tap.consumer.next().await else {
                    self.must_declare.set();
                    return Err("RabbitMQ cancelled the consumer: its queue may be gone".into());
                };
                self.take_in(tap, Some(first?), inbox);
                if is_trial {
                    break;
                }
                if (tap.prefetch / 4..=tap.prefetch + tap.prefetch / 8)
                    .contains(&self.window(inbox))
                {
                    fitted_at = Instant::now();
                }
            }
        }
    }

    pub(super) fn keeps_order(&self, lane: Lane) -> bool {
        lane == Lane::Main && self.member.subscription.max_in_flight == 1
    }

    async fn open_tap(&self, lane: Lane, window: usize) -> Result<Tap> {
        let _starting = self.starting.read().await;
        let prefetch = u16::try_from(window).unwrap_or(u16::MAX);
        // The flow comes first: if this is cancelled, only closing the channel frees what it was sent.
        let flow = self.open_flow(lane, self.member.queues.of(lane)).await?;
        let consumer = self.bus.consuming.ask(flow.consume(prefetch)).await?;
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
                is_dry = length(&flow.channel, &flow.queue).await? == 0;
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
