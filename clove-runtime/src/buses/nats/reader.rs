//! Reads a subscription's consumers, and watches over them.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_nats::Subscriber;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

use super::acks::{self, ACK, NAK};
use super::api::Api;
use super::delivery::{BODY_DELETED, Batch, Receipt};
use super::names::{LANES, Lane};
use super::order::Progress;
use super::pull::{Pull, Received};
use super::rescue::Rescue;
use super::timers::Timers;
use super::topology::Topology;
use super::{error, state, sweep};
use crate::adapter::{HealthGuard, Inbox};
use crate::buses::shared::with_timeout;
use crate::{BrokerError, BrokerErrorKind, Error, Result};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const QUARANTINE_INTERVAL: Duration = Duration::from_secs(10);
const STREAM_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Reader {
    topology: Arc<Topology>,
    timers: Timers,
    rescue: Rescue,
    /// On the main lane, if the subscription is ordered.
    order: Progress,
    /// Held from the boot until the first read.
    reserved: Mutex<Vec<Subscriber>>,
}

impl Reader {
    pub(super) async fn new(topology: Arc<Topology>) -> Result<Self> {
        Ok(Self {
            reserved: Mutex::new(reserve_subscribers(topology.api()).await?),
            timers: Timers::new(Arc::clone(&topology)),
            rescue: Rescue::default(),
            order: Progress::default(),
            topology,
        })
    }

    /// Runs until something fails.
    pub(super) async fn run(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let outcome = self.read(inbox).await;
        self.topology.redeclare_soon();
        let _ = self.close().await;
        outcome
    }

    pub(super) fn begin_turn(&self) {
        self.order.begin_turn();
    }

    /// Releases the waiting retries that this process was looking at.
    pub(super) async fn close(&self) -> Result<()> {
        self.timers.release().await
    }

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let api = self.topology.api();
        api.check_connected()?;
        let connections = api.connections();
        let reserved = std::mem::take(&mut *self.reserved.lock());
        for mut subscriber in reserved {
            with_timeout(api.timeout(), subscriber.unsubscribe()).await?;
        }
        if self.topology.redeclare_if_due().await? {
            self.rescue.run(&self.topology).await?;
        }
        let mut hinted_at = None;
        self.probe(inbox, &mut hinted_at).await?;

        // A lane that was cancelled would drop messages, so each is told of a failure and ends itself.
        let failure = SetOnce::new();
        let lane = async |lane| {
            if let Err(error) = self.read_lane(lane, inbox, &failure).await {
                let _ = failure.set(error);
            }
        };
        let upkeep = async {
            let error = tokio::select! {
                Err(error) = self.timers.run(inbox) => error,
                Err(error) = self.keep_probing(inbox, connections, hinted_at) => error,
                () = self.watch_streams(inbox) => return,
                () = sweep::run(&self.topology) => return,
                _ = failure.wait() => return,
            };
            let _ = failure.set(error);
        };
        tokio::join!(lane(Lane::Main), lane(Lane::Retry), upkeep);
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Pulls whenever the engine wants messages, until there is a `failure`.
    async fn read_lane(
        &self,
        lane: Lane,
        inbox: &Inbox<Receipt>,
        failure: &SetOnce<Error>,
    ) -> Result<()> {
        let mut pull = self.topology.pull(lane).await?;
        loop {
            let fetch = tokio::select! {
                biased;
                _ = failure.wait() => return Ok(()),
                fetch = inbox.fetch() => fetch,
            };
            let stop = async {
                tokio::select! {
                    () = fetch.interrupted() => {}
                    _ = failure.wait() => {}
                }
            };
            let pulled = self.pull_until(stop, &mut pull, lane, inbox).await;
            let pushed = self.push_next(lane, pull.close().await, inbox).await;
            drop(fetch);
            pulled.and(pushed)?;
            if failure.initialized() {
                return Ok(());
            }
            pull.reopen().await?;
        }
    }

    async fn pull_until(
        &self,
        stop: impl Future<Output = ()>,
        pull: &mut Pull,
        lane: Lane,
        inbox: &Inbox<Receipt>,
    ) -> Result<()> {
        let mut stop = pin!(stop);
        if self.is_ordered(lane) && self.order.is_new_turn() {
            let mut held = BTreeMap::new();
            let recovered = tokio::select! {
                () = &mut stop => None,
                recovered = self.order.recover_main(&self.topology, pull, &mut held) => Some(recovered),
            };
            if !matches!(recovered, Some(Ok(()))) {
                // Some are missing, so the rest must not run.
                let subjects = held
                    .into_values()
                    .chain(pull.close().await)
                    .map(|it| it.ack_subject);
                let released = acks::send_all(self.topology.api(), subjects.collect(), NAK).await;
                return recovered.unwrap_or(released);
            }
            self.push(lane, held.into_values().collect(), inbox).await?;
        }
        let mut _reported;
        loop {
            tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                room = inbox.room(pull.requested()), if pull.may_request() => {
                    let wait = pull.suitable_wait();
                    pull.request(room, wait).await?;
                }
                messages = pull.receive() => _reported = self.push_next(lane, messages?, inbox).await?,
            }
        }
    }

    fn is_ordered(&self, lane: Lane) -> bool {
        lane == Lane::Main && self.topology.subscription().ordered
    }

    /// Like `push`, for messages that must follow the ones before if the subscription is ordered.
    async fn push_next(
        &self,
        lane: Lane,
        messages: Vec<Received>,
        inbox: &Inbox<Receipt>,
    ) -> Result<Option<HealthGuard>> {
        if self.is_ordered(lane) {
            self.order.advance(&messages)?;
        }
        self.push(lane, messages, inbox).await
    }

    /// The result keeps a body that could not be fetched in health.
    async fn push(
        &self,
        lane: Lane,
        mut messages: Vec<Received>,
        inbox: &Inbox<Receipt>,
    ) -> Result<Option<HealthGuard>> {
        let claim = self.topology.claim();
        let is_skipped = |it: &mut Received| {
            lane == Lane::Main && claim.skips(&it.subject, it.metadata.sequence)
        };
        let skipped = messages
            .extract_if(.., is_skipped)
            .map(|it| it.ack_subject)
            .collect();
        let batch = Batch::read(&self.topology, lane, messages).await;
        inbox.push(batch.deliveries);
        // The delayed lane has the server's clock, and works out how much of the delay is left.
        for (delivery, delay) in batch.delayed {
            inbox.postpone(delivery, delay);
        }
        for delivery in batch.without_body {
            inbox.reject(delivery, BODY_DELETED);
        }
        acks::send_all(self.topology.api(), skipped, ACK).await?;
        Ok(batch.outcome.err().map(|error| {
            inbox.report(&format!(
                "a message's body could not be read, and will be tried again: {error}"
            ))
        }))
    }

    async fn keep_probing(
        &self,
        inbox: &Inbox<Receipt>,
        connections: u64,
        mut hinted_at: Option<Instant>,
    ) -> Result<()> {
        loop {
            sleep(PROBE_INTERVAL).await;
            self.topology.api().check_connected()?;
            self.topology.api().check_same_connection(connections)?;
            self.topology.redeclare_if_due().await?;
            self.probe(inbox, &mut hinted_at).await?;
        }
    }

    /// Notices missing consumers, a pause, and messages that another process left in the quarantine.
    async fn probe(&self, inbox: &Inbox<Receipt>, hinted_at: &mut Option<Instant>) -> Result<()> {
        let topology = &self.topology;
        let ((), quarantine, is_paused) = tokio::try_join!(
            topology.note_progress(),
            topology.info(Lane::Quarantine),
            state::is_paused(topology.streams(), topology.names())
        )?;
        inbox.set_paused(is_paused);
        // An unacked one is running somewhere, or its process has died. Only a pull can tell which.
        let interval = topology.lease().min(QUARANTINE_INTERVAL);
        if quarantine.num_pending + quarantine.num_ack_pending > 0
            && hinted_at.is_none_or(|at| at.elapsed() >= interval)
        {
            inbox.check_quarantine();
            *hinted_at = Some(Instant::now());
        }
        inbox.connected();
        Ok(())
    }

    /// Shows in health when an operator has made a stream lose messages. Stopping would only lose more.
    async fn watch_streams(&self, inbox: &Inbox<Receipt>) {
        let mut _reported;
        // Soon, since a process that booted at the same time may have undone this one's subject.
        sleep(PROBE_INTERVAL).await;
        loop {
            let problem = self.topology.check_streams().await.err();
            // The probe reports a server that does not answer.
            let problem = problem.filter(|error| {
                !error::is_transient(error) && error::kind(error) != BrokerErrorKind::Unknown
            });
            _reported = problem.map(|error| inbox.report(&error.to_string()));
            sleep(STREAM_CHECK_INTERVAL).await;
        }
    }
}

/// A server ignores a connection's subscriptions past its limit. Each reader holds as many as it will
/// need until every source has booted, so that it is the boot that meets the limit.
async fn reserve_subscribers(api: &Api) -> Result<Vec<Subscriber>> {
    let reserving = async {
        let mut subscribers = Vec::new();
        for _ in LANES {
            let subject = api.client().new_inbox();
            let mut subscriber = api.client().subscribe(subject.clone()).await?;
            api.client()
                .publish_with_reply(api.subject("INFO"), subject, "".into())
                .await?;
            subscriber.next().await;
            subscribers.push(subscriber);
        }
        Result::<_>::Ok(subscribers)
    };
    with_timeout(api.timeout(), reserving).await.map_err(|cause| {
        let text = format!(
            "NATS did not take a subscription to an inbox ({cause}). Raise `max_subscriptions`: the \
             connection needs one, and {} for each consumer",
            LANES.len()
        );
        BrokerError::refused(text).into()
    })
}
