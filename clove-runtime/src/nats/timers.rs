//! The delayed lane. A retry waits there, NAKed for the time that it has left, and then moves to the retry
//! lane. So its waiting never counts as a delivery, and it needs no free handler to be put off.

use std::time::{Duration, SystemTime};

use async_nats::Subject;
use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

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
    /// The earliest that the server's clock can read, from the times that it has put on messages. A delay
    /// measured by it is never short, whatever this machine's clock says.
    clock: Mutex<Option<(Duration, Instant)>>,
    /// Received, and being looked at.
    in_hand: Mutex<Vec<Subject>>,
    /// To be put off at the next beat, each with when it is due.
    early: Mutex<Vec<(Subject, Instant)>>,
    has_early: Notify,
}

impl Timers {
    /// Notes a time that has passed on the server, and returns the time now.
    fn now_after(&self, seen: Duration) -> Duration {
        let mut known = self.clock.lock();
        let now = known.map_or(seen, |(then, at)| seen.max(then + at.elapsed()));
        if now == seen {
            *known = Some((seen, Instant::now()));
        }
        now
    }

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
        if timers.clock.lock().is_none() {
            // Every retry there may be an old one, so a blank message brings the time now.
            let _ = api
                .store(&self.names.subject(Lane::Delayed), None, Bytes::new(), api.deadline())
                .await;
            let info = self.bus.stream_info(RETRY_STREAM, None).await?;
            if let Some(written) =
                info.and_then(|info| humantime::parse_rfc3339(&info.state.last_ts).ok())
            {
                timers.now_after(written.duration_since(SystemTime::UNIX_EPOCH)?);
            }
        }
        let mut _shown;
        loop {
            if pull.requested() == 0 {
                pull.request(BATCH, self.bus.options.timeout).await?;
            }
            let messages = pull.receive().await?;
            let subjects: Vec<_> = messages.iter().filter_map(|it| it.reply.clone()).collect();
            timers.in_hand.lock().clone_from(&subjects);
            let timed = join_all(messages.into_iter().map(|message| self.time(message))).await;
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

    async fn put_off_early_timers(&self) -> Result<()> {
        let timers = &self.timers;
        loop {
            while timers.early.lock().is_empty() {
                timers.has_early.notified().await;
            }
            let since_beat = timers.now_after(Duration::ZERO).as_nanos() % BEAT.as_nanos();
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
    async fn time(&self, message: async_nats::Message) -> Result<Option<Instant>> {
        let ack_subject = message.reply.ok_or("JetStream sent a message that cannot be acked")?;
        let stamp =
            Stamp::parse(&ack_subject).ok_or("JetStream sent an ack subject of an unknown form")?;
        let (now, mut headers) =
            (self.timers.now_after(stamp.stored), wire::decode(message.headers.as_ref()));
        if headers.is_empty() && message.payload.is_empty() {
            return Ok(None);
        }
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

fn put_off(delay: Duration) -> Bytes {
    format!("-NAK {{\"delay\":{}}}", delay.as_nanos()).into()
}
