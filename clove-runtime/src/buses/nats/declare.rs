//! Sets up what a subscription needs, and sets it up again at the right place if JetStream loses it.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subscriber;
use futures_util::StreamExt;

use super::api::Fault;
use super::consumers::Start;
use super::history::Claim;
use super::locks::LOCK_STREAM;
use super::names::{self, LANES, Lane, OWN_STREAMS, RETRY_STREAM};
use super::pull::PullLimits;
use super::source::ConsumerSource;
use super::streams::StreamInfo;
use crate::Result;
use crate::adapter::Backoff;
use crate::buses::shared::with_timeout;

const BOOT_ATTEMPTS: u32 = 5;

/// What this process knows of the channel's stream and of the subscription's consumers.
#[derive(Default)]
pub(super) struct Position {
    pub(super) stream: String,
    /// When the stream was made. A new stream starts its sequence again.
    created: String,
    /// Everything up to here is settled.
    pub(super) finished: u64,
    /// The shortest `ack_wait` among the consumers.
    pub(super) lease: Duration,
    pub(super) claim: Arc<Claim>,
    /// For each lane.
    pub(super) limits: [PullLimits; 4],
}

impl ConsumerSource {
    /// An election, or another process that boots at the same time, does not fail the boot.
    pub(super) async fn boot(&self) -> Result<()> {
        let mut attempts = 1;
        while let Err(error) = self.try_boot().await {
            if attempts == BOOT_ATTEMPTS || !error.find().is_some_and(Fault::is_transient) {
                return Err(error);
            }
            tokio::time::sleep(Backoff::RECONNECT.delay(attempts)).await;
            attempts += 1;
        }
        self.reserve_inboxes().await
    }

    async fn try_boot(&self) -> Result<()> {
        let bus = &self.bus;
        bus.create_own_streams().await?;
        let stream = self.check_streams().await?;
        bus.warn_of_max_age(&stream);
        for own in OWN_STREAMS {
            bus.replicate(own.name).await?;
        }
        if bus.options.declare {
            bus.replicate(LOCK_STREAM).await?;
        }
        if stream.name() == names::stream_for(&self.names.filter) {
            bus.replicate(stream.name()).await?;
        }
        bus.create_subscription(&stream, &self.subscription).await?;
        self.declare_consumers(&stream, Start::After(0)).await
    }

    /// Refuses settings that lose messages. Returns the channel's stream, with its subject put back if
    /// it was taken away.
    pub(super) async fn check_streams(&self) -> Result<StreamInfo> {
        let stream = self.bus.stream_for(&self.names.filter).await?;
        self.bus.check_stream(&stream)?;
        for own in self.bus.existing_own_streams().await? {
            self.bus.check_stream(&own)?;
        }
        Ok(stream)
    }

    pub(super) async fn redeclare(&self) -> Result<()> {
        self.timers.clock.reset();
        self.bus.create_own_streams().await?;
        let stream = self.bus.stream_for(&self.names.filter).await?;
        let finished = match &*self.position.lock() {
            _ if stream.config["retention"] == "workqueue" => 0,
            known if known.created == stream.created && known.finished <= stream.state.last_seq => {
                known.finished
            }
            _ => 0,
        };
        self.declare_consumers(&stream, Start::After(finished)).await
    }

    async fn declare_consumers(&self, stream: &StreamInfo, start: Start) -> Result<()> {
        let bus = &self.bus;
        let mut consumers =
            vec![bus.consumer(stream.name(), &self.names, Lane::Main, start).await?];
        for lane in &LANES[1..] {
            consumers.push(bus.consumer(RETRY_STREAM, &self.names, *lane, Start::After(0)).await?);
        }
        let main = &consumers[Lane::Main as usize];
        let lease = consumers.iter().filter_map(|it| it.ack_wait()).min();
        *self.position.lock() = Position {
            stream: stream.name().to_owned(),
            created: stream.created.clone(),
            finished: main.finished(),
            lease: lease.unwrap_or(bus.options.ack_wait),
            claim: Arc::new(Claim::of(main)),
            limits: LANES.map(|lane| PullLimits::of(&consumers[lane as usize])),
        };
        Ok(())
    }

    /// A server ignores a connection's subscriptions past its limit. Each source holds as many as it
    /// will need until every source has booted, so that it is the boot that meets the limit.
    async fn reserve_inboxes(&self) -> Result<()> {
        let api = &self.bus.api;
        let reserving = async {
            let mut inboxes: Vec<Subscriber> = Vec::new();
            for _ in LANES {
                let subject = api.client.new_inbox();
                let mut inbox = api.client.subscribe(subject.clone()).await?;
                api.client.publish_with_reply(api.subject("INFO"), subject, "".into()).await?;
                inbox.next().await;
                inboxes.push(inbox);
            }
            Result::<_>::Ok(inboxes)
        };
        let inboxes = with_timeout(self.bus.options.timeout, reserving).await.map_err(|cause| {
            format!(
                "NATS did not take a subscription to an inbox ({cause}). Raise `max_subscriptions`: \
                 the connection needs one, and {} for each consumer",
                LANES.len()
            )
        })?;
        *self.reserved_inboxes.lock() = inboxes;
        Ok(())
    }

    pub(super) async fn release_inboxes(&self) -> Result<()> {
        let inboxes = std::mem::take(&mut *self.reserved_inboxes.lock());
        for mut inbox in inboxes {
            with_timeout(self.bus.options.timeout, inbox.unsubscribe()).await?;
        }
        Ok(())
    }
}
