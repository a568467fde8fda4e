//! The delayed lane. A retry waits there, NAKed for the time that it has left, and then moves to the retry
//! lane. So its waiting never counts as a delivery, and needs no free handler.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subject;
use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::acks::{self, ACK, NAK};
use super::clock::ServerClock;
use super::delivery::{self, Receipt};
use super::names::{Lane, RETRY_STREAM};
use super::pull::{Pull, Received};
use super::store::{self, Body};
use super::streams::StreamInfo;
use super::topology::Topology;
use super::wire;
use crate::Result;
use crate::adapter::Inbox;

/// Bodies come with them, so this also bounds memory.
const BATCH: usize = 64;
/// Each delayed NAK pushes the server's check for due messages 10 ms back, so a steady flow of them would
/// hold every retry for good. All replicas send theirs on one beat of the server's clock, then keep quiet.
const BEAT: Duration = Duration::from_millis(32);
const QUIET: Duration = Duration::from_millis(15);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// `run` goes on through a pause, and is cancelled at a shutdown. What it held stays here for `release`.
pub(super) struct Timers {
    topology: Arc<Topology>,
    pull: tokio::sync::Mutex<Option<Pull>>,
    /// Received, and neither moved nor found to be early yet.
    in_flight: Mutex<Vec<Subject>>,
    /// To be NAKed at the next beat, each with when it is due.
    early: Mutex<Vec<(Subject, Instant)>>,
    has_early: Notify,
}

impl Timers {
    pub(super) fn new(topology: Arc<Topology>) -> Self {
        Self {
            topology,
            pull: None.into(),
            in_flight: Mutex::default(),
            early: Mutex::default(),
            has_early: Notify::new(),
        }
    }

    /// Runs until something fails.
    pub(super) async fn run(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let clock = ServerClock::default();
        tokio::try_join!(
            self.move_due_retries(&clock, inbox),
            self.nak_early_retries(&clock)
        )?;
        Ok(())
    }

    /// Gives back what `run` held, which would otherwise be late by `ack_wait`.
    pub(super) async fn release(&self) -> Result<()> {
        let Some(mut pull) = self.pull.lock().await.take() else {
            return Ok(());
        };
        let mut subjects = std::mem::take(&mut *self.in_flight.lock());
        subjects.extend(self.early.lock().drain(..).map(|(subject, _)| subject));
        subjects.extend(
            pull.close()
                .await
                .into_iter()
                .map(|retry| retry.ack_subject),
        );
        if subjects.is_empty() {
            return Ok(());
        }
        self.topology.api().check_connected()?;
        acks::send_all(self.topology.api(), subjects, NAK).await
    }

    async fn move_due_retries(&self, clock: &ServerClock, inbox: &Inbox<Receipt>) -> Result<()> {
        let api = self.topology.api();
        let mut slot = self.pull.lock().await;
        let pull = slot.insert(self.topology.pull(Lane::Delayed).await?);
        let mut _reported;
        loop {
            if pull.requested() == 0 {
                pull.request(BATCH, api.timeout()).await?;
            }
            let retries = pull.receive().await?;
            let subjects: Vec<_> = retries.iter().map(|it| it.ack_subject.clone()).collect();
            self.in_flight.lock().clone_from(&subjects);
            self.set_clock(clock, &retries).await?;
            let now = clock.now();
            let moves = retries
                .into_iter()
                .map(|retry| self.move_if_due(retry, now));
            let outcomes = join_all(moves).await;
            let refusal = outcomes.iter().find_map(|outcome| outcome.as_ref().err());
            _reported = refusal.map(|error| {
                inbox.report(&format!(
                    "a due retry could not be moved, and will be tried again: {error}"
                ))
            });
            let mut moved = Vec::new();
            let mut early = Vec::new();
            for (subject, outcome) in subjects.into_iter().zip(outcomes) {
                match outcome {
                    Ok(None) => moved.push(subject),
                    Ok(Some(due)) => early.push((subject, due)),
                    Err(_) => early.push((subject, Instant::now() + PAUSE_AFTER_ERROR)),
                }
            }
            acks::send_all(api, moved, ACK).await?;
            self.in_flight.lock().clear();
            self.early.lock().append(&mut early);
            self.has_early.notify_one();
        }
    }

    /// Gives the clock a reading from no earlier than when the server stored these retries.
    async fn set_clock(&self, clock: &ServerClock, retries: &[Received]) -> Result<()> {
        let all = retries
            .iter()
            .filter(|retry| !is_blank(retry))
            .map(|retry| retry.metadata);
        let Some(latest) = all.max_by_key(|metadata| metadata.sequence) else {
            return Ok(());
        };
        if clock.is_in_doubt(latest.sequence, latest.stored) {
            // A blank message brings the time now. If it is refused, the stream's last one is next best.
            let api = self.topology.api();
            let subject = self.topology.names().subject(Lane::Delayed);
            let _ = api
                .store(&subject, None, Bytes::new(), api.deadline())
                .await;
            if let Some(stream) = StreamInfo::fetch(api, RETRY_STREAM).await?
                && let Ok(written) = wire::parse_time(&stream.state.last_ts)
                && written >= latest.stored
            {
                clock.observe(stream.state.last_seq, written);
            }
        }
        clock.observe(latest.sequence, latest.stored);
        Ok(())
    }

    async fn nak_early_retries(&self, clock: &ServerClock) -> Result<()> {
        loop {
            while self.early.lock().is_empty() {
                self.has_early.notified().await;
            }
            let since_beat = clock.now().as_nanos() % BEAT.as_nanos();
            sleep(BEAT - Duration::from_nanos(since_beat as u64)).await;
            let now = Instant::now();
            let nak = |(subject, due): (Subject, Instant)| (subject, acks::delayed_nak(due - now));
            let naks: Vec<_> = self.early.lock().iter().cloned().map(nak).collect();
            let count = naks.len();
            acks::send(self.topology.api(), naks.into_iter()).await?;
            self.early.lock().drain(..count);
            sleep(QUIET).await;
        }
    }

    /// Returns when the retry will be due, if it is not yet.
    async fn move_if_due(&self, retry: Received, now: Duration) -> Result<Option<Instant>> {
        if is_blank(&retry) {
            return Ok(None);
        }
        let Received {
            metadata,
            mut headers,
            body,
            ..
        } = retry;
        let due = wire::due(&headers, metadata.stored);
        if due > now {
            return Ok(Some(Instant::now() + (due - now)));
        }
        headers.shift_remove(wire::DELAY);
        headers.shift_remove(wire::DUE);
        let subject = self.topology.names().subject(Lane::Retry);
        let id = delivery::copy_id(&subject, Lane::Delayed, metadata);
        let body = Body {
            bytes: body,
            kept_at: wire::kept_at(&headers),
        };
        store::copy(self.topology.api(), &subject, headers, &body, &id).await?;
        Ok(None)
    }
}

fn is_blank(message: &Received) -> bool {
    message.headers.is_empty() && message.body.is_empty()
}
