//! Sets up what a subscription needs, and sets it up again at the right place if JetStream loses it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::api::Api;
use super::builder::Options;
use super::consumers::{ConsumerInfo, Consumers, Start};
use super::history::{Claim, History};
use super::locks::LOCK_STREAM;
use super::names::{self, LANES, Lane, Names, OWN_STREAMS, RETRY_STREAM};
use super::pull::{Pull, PullLimits};
use super::streams::{StreamInfo, Streams};
use super::{Consuming, error, settings, state};
use crate::Result;
use crate::adapter::{Backoff, Subscription};
use crate::buses::shared::PendingSetup;

const BOOT_ATTEMPTS: u32 = 5;

/// One subscription's streams and consumers.
pub(super) struct Topology {
    connection: Arc<Consuming>,
    subscription: Subscription,
    names: Names,
    known: Mutex<Known>,
    /// After a failure, streams or consumers may be gone.
    must_declare: PendingSetup,
}

/// What this process knows of the channel's stream and of the subscription's consumers.
#[derive(Default)]
struct Known {
    stream: String,
    /// When the stream was made. A new stream starts its sequence again.
    created: String,
    /// Everything up to here is settled.
    finished: u64,
    lease: Duration,
    claim: Arc<Claim>,
    /// For each lane.
    limits: [PullLimits; 4],
}

impl Topology {
    /// An election, or another process that boots at the same time, does not fail the boot.
    pub(super) async fn declare(
        connection: Arc<Consuming>,
        subscription: &Subscription,
    ) -> Result<Self> {
        let topology = Self {
            names: Names::new(connection.streams.options(), subscription),
            connection,
            subscription: *subscription,
            known: Mutex::default(),
            must_declare: PendingSetup::default(),
        };
        let mut attempts = 1;
        while let Err(error) = topology.boot().await {
            if attempts == BOOT_ATTEMPTS || !error::is_transient(&error) {
                return Err(error);
            }
            tokio::time::sleep(Backoff::RECONNECT.delay(attempts)).await;
            attempts += 1;
        }
        Ok(topology)
    }

    pub(super) fn api(&self) -> &Api {
        self.streams().api()
    }

    pub(super) fn options(&self) -> &Options {
        self.streams().options()
    }

    pub(super) fn subscription(&self) -> &Subscription {
        &self.subscription
    }

    pub(super) fn names(&self) -> &Names {
        &self.names
    }

    /// The shortest `ack_wait` among the consumers.
    pub(super) fn lease(&self) -> Duration {
        self.known.lock().lease
    }

    pub(super) fn claim(&self) -> Arc<Claim> {
        Arc::clone(&self.known.lock().claim)
    }

    pub(super) fn stream(&self, lane: Lane) -> String {
        if lane == Lane::Main {
            self.known.lock().stream.clone()
        } else {
            RETRY_STREAM.to_owned()
        }
    }

    pub(super) async fn info(&self, lane: Lane) -> Result<ConsumerInfo> {
        let name = self.names.consumer(lane);
        let info = ConsumerInfo::fetch(self.api(), &self.stream(lane), &name).await?;
        info.ok_or_else(|| error::unavailable(format_args!("the consumer {name:?} is gone")))
    }

    pub(super) async fn pull(&self, lane: Lane) -> Result<Pull> {
        let limits = self.known.lock().limits[lane as usize];
        let consumer = format!("{}.{}", self.stream(lane), self.names.consumer(lane));
        Pull::new(self.api(), consumer, limits).await
    }

    /// Remembers how far the subscription has got, in case its consumer has to be made again.
    pub(super) async fn note_progress(&self) -> Result<()> {
        let finished = self.info(Lane::Main).await?.finished();
        self.known.lock().finished = finished;
        self.streams().trimmer().wake();
        Ok(())
    }

    /// Refuses settings that lose messages. Returns the channel's stream, with its subject put back if
    /// it was taken away.
    pub(super) async fn check_streams(&self) -> Result<StreamInfo> {
        let stream = self.streams().find_or_create(&self.names.filter).await?;
        settings::check_stream(&stream, self.options())?;
        self.streams().check_own().await?;
        Ok(stream)
    }

    pub(super) fn redeclare_soon(&self) {
        self.must_declare.set();
    }

    /// Returns whether it was due.
    pub(super) async fn redeclare_if_due(&self) -> Result<bool> {
        let is_due = self.must_declare.is_set();
        self.must_declare.run_if_set(|| self.redeclare()).await?;
        Ok(is_due)
    }

    pub(super) fn streams(&self) -> &Streams {
        &self.connection.streams
    }

    async fn boot(&self) -> Result<()> {
        let streams = self.streams();
        self.declare_own_streams().await?;
        let stream = self.check_streams().await?;
        settings::warn_of_max_age(&stream, self.options());
        for own in OWN_STREAMS {
            streams.replicate(own.name).await?;
        }
        if self.options().declare {
            streams.replicate(LOCK_STREAM).await?;
        }
        if stream.name() == names::stream_for(&self.names.filter) {
            streams.replicate(stream.name()).await?;
        }
        let history = History::new(streams, &self.connection.subscribing);
        history
            .create_subscription(&stream, &self.subscription)
            .await?;
        self.declare_consumers(&stream, Start::After(0)).await
    }

    async fn declare_own_streams(&self) -> Result<()> {
        self.streams().create_own().await?;
        if self.subscription.exclusive {
            state::declare(self.streams()).await?;
        }
        Ok(())
    }

    async fn redeclare(&self) -> Result<()> {
        self.declare_own_streams().await?;
        let stream = self.streams().find_or_create(&self.names.filter).await?;
        let finished = match &*self.known.lock() {
            _ if stream.config["retention"] == "workqueue" => 0,
            known if known.created == stream.created && known.finished <= stream.state.last_seq => {
                known.finished
            }
            _ => 0,
        };
        self.declare_consumers(&stream, Start::After(finished))
            .await
    }

    async fn declare_consumers(&self, stream: &StreamInfo, start: Start) -> Result<()> {
        let consumers = Consumers::new(self.streams(), &self.names);
        let mut infos = vec![consumers.declare(stream.name(), Lane::Main, start).await?];
        for lane in &LANES[1..] {
            infos.push(
                consumers
                    .declare(RETRY_STREAM, *lane, Start::After(0))
                    .await?,
            );
        }
        let main = &infos[Lane::Main as usize];
        let lease = infos.iter().filter_map(ConsumerInfo::ack_wait).min();
        *self.known.lock() = Known {
            stream: stream.name().to_owned(),
            created: stream.created.clone(),
            finished: main.finished(),
            lease: lease.unwrap_or(self.options().ack_wait),
            claim: Arc::new(Claim::of(main)),
            limits: LANES.map(|lane| PullLimits::of(&infos[lane as usize])),
        };
        Ok(())
    }
}
