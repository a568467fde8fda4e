//! The delayed lane. A retry waits there, NAKed for the time that it has left, and then moves to the retry
//! lane. So its waiting never counts as a delivery, and it needs no free handler to be put off.

use std::time::{Duration, SystemTime};

use async_nats::Subject;
use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::clock::ServerClock;
use super::names::{Lane, RETRY_STREAM};
use super::source::{ACK, ConsumerSource, Receipt};
use super::store::Body;
use super::wire::{self, Stamp};
use crate::Result;
use crate::adapter::Inbox;

/// Bodies come with them, so this also bounds memory.
const BATCH: usize = 64;
/// Each delayed NAK pushes the server's check for due messages 10 ms back, so a steady flow of them would
/// hold every retry for good. All replicas send theirs on one beat of the server's clock, then keep quiet.
const BEAT: Duration = Duration::from_millis(32);
const QUIET: Duration = Duration::from_millis(15);

#[derive(Default)]
pub(super) struct Timers {
    pub(super) clock: ServerClock,
    /// Received, and being looked at.
    in_hand: Mutex<Vec<Subject>>,
    /// To be put off at the next beat, each with when it is due.
    early: Mutex<Vec<(Subject, Instant)>>,
    has_early: Notify,
}

impl Timers {
    /// The ack subjects that a pause must hand back.
    pub(super) fn take_unsettled(&self) -> Vec<Subject> {
        let mut subjects = std::mem::take(&mut *self.in_hand.lock());
        subjects.extend(self.early.lock().drain(..).map(|(subject, _)| subject));
        subjects
    }
}

impl ConsumerSource {
    pub(super) async fn run_timers(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        tokio::try_join!(self.read_timers(inbox), self.put_off_early_timers()).map(drop)
    }

    async fn read_timers(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let (api, timers) = (&self.bus.api, &self.timers);
        let mut slot = self.pulls[Lane::Delayed as usize].lock().await;
        let pull = slot.insert(self.pull(Lane::Delayed).await?);
        let mut _shown;
        loop {
            if pull.requested() == 0 {
                pull.request(BATCH, self.bus.options.timeout).await?;
            }
            let messages = pull.receive().await?;
            let subjects: Vec<_> = messages.iter().filter_map(|it| it.reply.clone()).collect();
            timers.in_hand.lock().clone_from(&subjects);
            let now = self.server_time(&messages).await?;
            let timed = join_all(messages.into_iter().map(|message| self.time(message, now))).await;
            let refusal = timed.iter().find_map(|due| due.as_ref().err());
            _shown = refusal.map(|error| {
                inbox.report(&format!(
                    "a due retry could not be moved, and will be tried again: {error}"
                ))
            });
            let (mut moved, mut early) = (Vec::new(), Vec::new());
            for (subject, due) in subjects.into_iter().zip(timed) {
                match due.unwrap_or_else(|_| Some(Instant::now() + Duration::from_secs(1))) {
                    None => moved.push((subject, ACK)),
                    Some(due) => early.push((subject, due)),
                }
            }
            api.signal(moved).await?;
            timers.in_hand.lock().clear();
            timers.early.lock().append(&mut early);
            timers.has_early.notify_one();
        }
    }

    /// A time that the server's clock has reached since it stored these messages.
    async fn server_time(&self, messages: &[async_nats::Message]) -> Result<Duration> {
        let clock = &self.timers.clock;
        let retries = messages.iter().filter(|message| !is_blank(message));
        let stamps = retries.filter_map(|message| Stamp::parse(message.reply.as_ref()?));
        let Some(latest) = stamps.max_by_key(|stamp| stamp.sequence) else {
            return Ok(clock.now());
        };
        if clock.is_in_doubt(latest.sequence, latest.stored) {
            // A blank message brings the time now. If it is refused, the stream's last one is next best.
            let api = &self.bus.api;
            let _ = api
                .store(&self.names.subject(Lane::Delayed), None, Bytes::new(), api.deadline())
                .await;
            if let Some(stream) = self.bus.stream_info(RETRY_STREAM, None).await?
                && let Ok(written) = humantime::parse_rfc3339(&stream.state.last_ts)
            {
                clock.observe(
                    stream.state.last_seq,
                    written.duration_since(SystemTime::UNIX_EPOCH)?,
                );
            }
        }
        clock.observe(latest.sequence, latest.stored);
        Ok(clock.now())
    }

    async fn put_off_early_timers(&self) -> Result<()> {
        let timers = &self.timers;
        loop {
            while timers.early.lock().is_empty() {
                timers.has_early.notified().await;
            }
            let since_beat = timers.clock.now().as_nanos() % BEAT.as_nanos();
            sleep(BEAT - Duration::from_nanos(since_beat as u64)).await;
            let (early, now) = (timers.early.lock().clone(), Instant::now());
            let count = early.len();
            let naks = early.into_iter().map(|(subject, due)| (subject, put_off(due - now)));
            self.bus.api.signal(naks.collect()).await?;
            timers.early.lock().drain(..count);
            sleep(QUIET).await;
        }
    }

    /// Moves the retry on if it is due. Otherwise returns when it will be.
    async fn time(&self, message: async_nats::Message, now: Duration) -> Result<Option<Instant>> {
        if is_blank(&message) {
            return Ok(None);
        }
        let ack_subject = message.reply.ok_or("JetStream sent a message that cannot be acked")?;
        let stamp =
            Stamp::parse(&ack_subject).ok_or("JetStream sent an ack subject of an unknown form")?;
        let mut headers = wire::decode(message.headers.as_ref());
        let delay = headers
            .shift_remove(wire::DELAY)
            .and_then(|milliseconds| milliseconds.parse::<u32>().ok())
            .unwrap_or(0);
        let left = (stamp.stored + Duration::from_millis(delay.into())).saturating_sub(now);
        if !left.is_zero() {
            return Ok(Some(Instant::now() + left));
        }
        let subject = self.names.subject(Lane::Retry);
        let unique = format!("{subject}/Delayed/{}/{}", stamp.sequence, stamp.stored.as_nanos());
        let kept_at = wire::kept_at(&headers);
        self.bus
            .write_copy(&subject, headers, Body { bytes: message.payload, kept_at }, &unique)
            .await?;
        Ok(None)
    }
}

fn is_blank(message: &async_nats::Message) -> bool {
    message.headers.is_none() && message.payload.is_empty()
}

fn put_off(delay: Duration) -> Bytes {
    format!("-NAK {{\"delay\":{}}}", delay.as_nanos()).into()
}
