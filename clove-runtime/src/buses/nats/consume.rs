//! Reads a subscription's consumers, and watches over them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::api::Fault;
use super::consumers::ConsumerInfo;
use super::names::{LANES, Lane, RETRY_STREAM};
use super::pull::Pull;
use super::source::{ACK, ConsumerSource, NAK, Receipt};
use super::wire::{self, Stamp};
use crate::adapter::{Delivery, Inbox};
use crate::buses::shared::envelope;
use crate::{Headers, Message, Result};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const SUSPECT_INTERVAL: Duration = Duration::from_secs(10);
const STREAM_CHECK_INTERVAL: Duration = Duration::from_secs(10);

impl ConsumerSource {
    pub(super) fn redeclare_soon(&self) {
        self.must_declare.set();
    }

    async fn declare_if_needed(&self) -> Result<()> {
        self.must_declare.run_if_set(|| self.redeclare()).await
    }

    /// Runs until something fails.
    pub(super) async fn consume(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let reading = async {
            self.bus.api.check_connected()?;
            let connections = self.bus.api.connections();
            self.release_inboxes().await?;
            if self.must_declare.is_set() {
                self.declare_if_needed().await?;
                self.rescue_unreadable().await?;
            }
            let (main, due) =
                (self.read_lane(Lane::Main, inbox), self.read_lane(Lane::Retry, inbox));
            tokio::try_join!(
                main,
                due,
                self.run_timers(inbox),
                self.watch(connections, inbox),
                self.watch_streams(inbox)
            )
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
            self.bus.trimmer.wake();
            sleep(WATCH_INTERVAL).await;
        }
    }

    /// Shows in health when an operator has made a stream lose messages. Stopping would only lose more.
    async fn watch_streams(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let mut _shown;
        // Soon, since a process that booted at the same time may have undone this one's subject.
        sleep(WATCH_INTERVAL).await;
        loop {
            let problem = self.check_streams().await.err();
            // The other watch reports a server that does not answer.
            let problem = problem.filter(|error| error.find::<Fault>().is_none());
            _shown = problem.map(|error| inbox.report(&error.to_string()));
            sleep(STREAM_CHECK_INTERVAL).await;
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
        let limits = self.position.lock().limits[lane as usize];
        let consumer = self.names.consumer(lane);
        let subject =
            self.bus.api.subject(&format!("CONSUMER.MSG.NEXT.{}.{consumer}", self.stream(lane)));
        Pull::new(&self.bus.api.client, subject, limits, self.bus.options.timeout).await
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
        mut messages: Vec<async_nats::Message>,
        inbox: &Inbox<Receipt>,
    ) -> Result<()> {
        let skipped = self.take_skipped(lane, &mut messages);
        let mut deliveries = self.deliveries(lane, messages).await?;
        for delivery in deliveries
            .extract_if(.., |it| it.receipt.body_kept_at.is_some() && it.message.body().is_empty())
        {
            inbox.reject_old(
                delivery,
                "The message's body was deleted from the stream CLOVE-BODIES",
                0,
            );
        }
        let suspects = deliveries
            .extract_if(.., |it| self.caps[lane as usize].is_suspect(it.receipt.stamp.delivery));
        suspects.for_each(|suspect| inbox.set_aside(suspect));
        inbox.push(deliveries);
        if !skipped.is_empty() {
            self.bus
                .api
                .signal(skipped.into_iter().map(|subject| (subject, ACK)).collect())
                .await?;
        }
        Ok(())
    }

    /// Removes the history that is not this subscription's, and returns its ack subjects.
    fn take_skipped(
        &self,
        lane: Lane,
        messages: &mut Vec<async_nats::Message>,
    ) -> Vec<async_nats::Subject> {
        let claim = Arc::clone(&self.position.lock().claim);
        if lane != Lane::Main || !claim.has_skips() {
            return Vec::new();
        }
        let skipped = messages.extract_if(.., |message| {
            let stamp = message.reply.as_deref().and_then(Stamp::parse);
            stamp.is_some_and(|stamp| claim.skips(&message.subject, stamp.sequence))
        });
        skipped.filter_map(|message| message.reply).collect()
    }

    /// Ends each lane's pull. What they had been sent goes to the inbox, or straight back.
    pub(super) async fn close_pulls(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        for (lane, slot) in LANES.into_iter().zip(&self.pulls) {
            let Some(pull) = slot.lock().await.take() else { continue };
            let messages = pull.close().await?;
            // This makes the server forget the request. Otherwise NATS 2.9 offers it the next NAKed
            // message, which then waits out `ack_wait`, and repeats another. A consumer that has no
            // leader does not answer, and has no request to forget.
            let _ = timeout(WATCH_INTERVAL, self.info(lane)).await;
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
                envelope::restore(Message::new(&self.subscription, body.bytes), headers, true)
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
        if headers.is_empty() { message } else { envelope::restore(message, headers, false) }
    }
}
