//! Reads a subscription's consumers, and creates them again at the right place if JetStream loses them.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::names::{LANES, Lane, RETRY_STREAM};
use super::pull::Pull;
use super::source::{ConsumerSource, NAK, Receipt};
use super::topology::{ConsumerInfo, Start};
use super::wire::{self, Stamp};
use crate::adapter::{Delivery, Inbox, carried};
use crate::{Headers, Message, Result};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const SUSPECT_INTERVAL: Duration = Duration::from_secs(10);

/// What this process knows of the channel's stream.
#[derive(Default)]
pub(super) struct Position {
    pub(super) stream: String,
    /// When the stream was made. A new stream starts its sequence again.
    created: String,
    /// Everything up to here is settled.
    pub(super) finished: u64,
    /// The shortest `ack_wait` among the consumers.
    pub(super) lease: Duration,
}

impl ConsumerSource {
    pub(super) async fn declare(&self) -> Result<()> {
        let bus = &self.bus;
        bus.own_streams().await?;
        let stream = bus.stream_for(&self.names.filter).await?;
        let info = bus.stream_info(&stream, None).await?.ok_or("the stream was deleted")?;
        let start = match &*self.position.lock() {
            known if known.stream.is_empty() && !bus.options.start_at_earliest => Start::New,
            known if known.created == info.created && known.finished <= info.state.last_seq => {
                Start::After(known.finished)
            }
            _ => Start::After(0),
        };
        let main = bus.consumer(&stream, &self.names, Lane::Main, start).await?;
        let mut lease = main.ack_wait();
        for lane in &LANES[1..] {
            lease = lease.min(
                bus.consumer(RETRY_STREAM, &self.names, *lane, Start::After(0)).await?.ack_wait(),
            );
        }
        let lease = lease.unwrap_or(bus.options.ack_wait);
        *self.position.lock() =
            Position { stream, created: info.created, finished: main.finished(), lease };
        Ok(())
    }

    pub(super) fn redeclare_soon(&self) {
        self.must_declare.set();
    }

    async fn declare_if_needed(&self) -> Result<()> {
        self.must_declare.run_if_set(|| self.declare()).await
    }

    /// Runs until something fails.
    pub(super) async fn consume(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let reading = async {
            self.bus.api.check_connected()?;
            let connections = self.bus.api.connections();
            if self.must_declare.is_set() {
                self.declare_if_needed().await?;
                self.rescue_unreadable().await?;
            }
            let (main, due) =
                (self.read_lane(Lane::Main, inbox), self.read_lane(Lane::Retry, inbox));
            tokio::try_join!(main, due, self.run_timers(inbox), self.watch(connections, inbox))
        };
        let failure = reading.await.map(drop);
        self.redeclare_soon();
        if self.bus.api.check_connected().is_ok() {
            let _ = self.close_pulls(inbox).await;
        }
        failure
    }

    /// Notices a lost connection, missing consumers, and suspects that another process left.
    async fn watch(&self, connections: u64, inbox: &Inbox<Receipt>) -> Result<()> {
        let (began, lease) = (Instant::now(), self.position.lock().lease);
        loop {
            self.bus.api.check_connected()?;
            if connections != self.bus.api.connections() {
                return Err("the connection to NATS was lost".into());
            }
            self.declare_if_needed().await?;
            let (main, suspects) =
                tokio::try_join!(self.info(Lane::Main), self.info(Lane::Suspect))?;
            self.position.lock().finished = main.finished();
            // An unacked one is running somewhere, or its process has died. Only a pull can tell which.
            if suspects.num_pending > 0
                || (suspects.num_ack_pending > 0 && began.elapsed() > lease.min(SUSPECT_INTERVAL))
            {
                inbox.found_suspect();
            }
            inbox.connected();
            sleep(WATCH_INTERVAL).await;
        }
    }

    fn stream(&self, lane: Lane) -> String {
        if lane == Lane::Main {
            self.position.lock().stream.clone()
        } else {
            RETRY_STREAM.to_owned()
        }
    }

    pub(super) async fn info(&self, lane: Lane) -> Result<ConsumerInfo> {
        let name = self.names.consumer(lane);
        Ok(self
            .bus
            .consumer_info(&self.stream(lane), &name)
            .await?
            .ok_or_else(|| format!("the consumer {name:?} is gone"))?)
    }

    pub(super) async fn pull(&self, lane: Lane) -> Result<Pull> {
        Pull::new(
            &self.bus.api.client,
            &self.stream(lane),
            &self.names.consumer(lane),
            self.bus.options.timeout,
        )
        .await
    }

    async fn read_lane(&self, lane: Lane, inbox: &Inbox<Receipt>) -> Result<()> {
        let mut slot = self.pulls[lane as usize].lock().await;
        let pull = slot.insert(self.pull(lane).await?);
        loop {
            let (requested, may_request) = (pull.requested(), pull.may_request());
            tokio::select! {
                biased;
                room = inbox.room(requested), if may_request => pull.request(room, self.bus.options.timeout).await?,
                messages = pull.receive() => self.accept(lane, messages?, inbox).await?,
            }
        }
    }

    async fn accept(
        &self,
        lane: Lane,
        messages: Vec<async_nats::Message>,
        inbox: &Inbox<Receipt>,
    ) -> Result<()> {
        let mut deliveries = self.deliveries(lane, messages).await?;
        for delivery in deliveries
            .extract_if(.., |it| it.receipt.body_kept_at.is_some() && it.message.body().is_empty())
        {
            inbox.reject(
                delivery,
                "The message's body was deleted from the stream CLOVE-BODIES",
                0,
            );
        }
        let suspects = deliveries
            .extract_if(.., |it| self.caps[lane as usize].is_suspect(it.receipt.stamp.delivery));
        suspects.for_each(|suspect| inbox.set_aside(suspect));
        inbox.push(deliveries);
        Ok(())
    }

    /// Ends each lane's pull. What they had been sent goes to the inbox, or straight back.
    pub(super) async fn close_pulls(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        for (lane, slot) in LANES.into_iter().zip(&self.pulls) {
            let Some(pull) = slot.lock().await.take() else { continue };
            let messages = pull.close().await?;
            // This makes the server forget the request. Otherwise NATS 2.9 offers it the next NAKed
            // message, which then waits out `ack_wait`, and repeats another.
            self.info(lane).await?;
            if lane != Lane::Delayed {
                self.accept(lane, messages, inbox).await?;
                continue;
            }
            let mut subjects = self.timers.take_unsettled();
            subjects.extend(messages.into_iter().filter_map(|message| message.reply));
            self.bus
                .api
                .signal(subjects.into_iter().map(|subject| (subject, NAK)).collect())
                .await?;
        }
        Ok(())
    }

    pub(super) async fn deliveries(
        &self,
        lane: Lane,
        messages: Vec<async_nats::Message>,
    ) -> Result<Vec<Delivery<Receipt>>> {
        let mut deliveries = Vec::with_capacity(messages.len());
        for async_nats::Message { subject, reply, headers, payload, .. } in messages {
            let ack_subject = reply.ok_or("JetStream sent a message that cannot be acked")?;
            let stamp = Stamp::parse(&ack_subject)
                .ok_or("JetStream sent an ack subject of an unknown form")?;
            let (headers, mut receipt) = (
                wire::decode(headers.as_ref()),
                Receipt { lane, ack_subject, stamp, body_kept_at: None },
            );
            let message = if lane == Lane::Main {
                self.original(&subject, stamp, payload, headers)
            } else {
                let body = self.bus.body_of(&headers, payload).await?;
                receipt.body_kept_at = body.kept_at;
                carried::restore(Message::new(&self.subscription, body.bytes), headers, true)
            };
            deliveries.push(Delivery { message, receipt });
        }
        Ok(deliveries)
    }

    /// A message from the channel's own stream.
    pub(super) fn original(
        &self,
        subject: &str,
        stamp: Stamp,
        body: bytes::Bytes,
        headers: Headers,
    ) -> Message {
        // With the time, an id is not used again when a stream is made again.
        let id = smol_str::format_smolstr!("{}-{}", stamp.stored.as_millis(), stamp.sequence);
        let message = Message::new(&self.subscription, body)
            .with_channel(subject.strip_prefix(&self.bus.options.prefix).unwrap_or(subject))
            .with_id(Some(&id))
            .with_timestamp(Some(stamp.time()));
        if headers.is_empty() { message } else { carried::restore(message, headers, false) }
    }
}
