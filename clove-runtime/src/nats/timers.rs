//! The delayed lane. A retry waits there, NAKed for the time that it has left, and then moves to the retry
//! lane. So its waiting never counts as a delivery, and it needs no free handler to be put off.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::names::{Lane, RETRY_STREAM};
use super::source::{ACK, ConsumerSource, Receipt};
use super::store::Body;
use super::wire::{self, Stamp};
use crate::Result;
use crate::adapter::Inbox;

/// Bodies come with them, so this also bounds memory.
const BATCH: usize = 64;

/// The earliest that the server's clock can read, from the times that it has put on messages. A delay
/// measured by it is never short, whatever this machine's clock says.
#[derive(Default)]
pub(super) struct ServerClock(Mutex<Option<(Duration, Instant)>>);

impl ServerClock {
    /// Notes a time that has passed on the server, and returns the time now.
    fn now_after(&self, seen: Duration) -> Duration {
        let mut known = self.0.lock();
        let now = known.map_or(seen, |(then, at)| seen.max(then + at.elapsed()));
        if now == seen {
            *known = Some((seen, Instant::now()));
        }
        now
    }
}

impl ConsumerSource {
    pub(super) async fn run_timers(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let api = &self.bus.api;
        let mut slot = self.pulls[Lane::Delayed as usize].lock().await;
        let pull = slot.insert(self.pull(Lane::Delayed).await?);
        if self.clock.0.lock().is_none() {
            // Every retry there may be an old one, so a blank message brings the time now.
            let _ = api
                .store(&self.names.subject(Lane::Delayed), None, Bytes::new(), api.deadline())
                .await;
            let info = self.bus.stream_info(RETRY_STREAM, None).await?;
            if let Some(written) =
                info.and_then(|info| humantime::parse_rfc3339(&info.state.last_ts).ok())
            {
                self.clock.now_after(written.duration_since(SystemTime::UNIX_EPOCH)?);
            }
        }
        let mut _shown;
        loop {
            if !pull.is_open() {
                pull.request(BATCH, self.bus.options.timeout).await?;
            }
            let messages = pull.receive().await?;
            *self.timers_in_hand.lock() =
                messages.iter().filter_map(|message| message.reply.clone()).collect();
            let subjects = self.timers_in_hand.lock().clone();
            let timed = join_all(messages.into_iter().map(|message| self.time(message))).await;
            let refusal = timed.iter().find_map(|signal| signal.as_ref().err());
            _shown = refusal.map(|error| {
                inbox.report(&format!(
                    "a due retry could not be moved, and will be tried again: {error}"
                ))
            });
            let signals = timed
                .into_iter()
                .map(|signal| signal.unwrap_or_else(|_| put_off(Duration::from_secs(1))));
            api.signal(subjects.into_iter().zip(signals).collect()).await?;
            self.timers_in_hand.lock().clear();
        }
    }

    /// Moves the retry on if it is due. Returns the signal that settles it here.
    async fn time(&self, message: async_nats::Message) -> Result<Bytes> {
        let ack_subject = message.reply.ok_or("JetStream sent a message that cannot be acked")?;
        let stamp =
            Stamp::parse(&ack_subject).ok_or("JetStream sent an ack subject of an unknown form")?;
        let (now, mut headers) =
            (self.clock.now_after(stamp.stored), wire::decode(message.headers.as_ref()));
        if headers.is_empty() && message.payload.is_empty() {
            return Ok(ACK);
        }
        let delay = headers
            .shift_remove(wire::DELAY)
            .and_then(|milliseconds| milliseconds.parse::<u32>().ok())
            .unwrap_or(0);
        let left = (stamp.stored + Duration::from_millis(delay.into())).saturating_sub(now);
        if !left.is_zero() {
            return Ok(put_off(left));
        }
        let subject = self.names.subject(Lane::Retry);
        let unique = format!("{subject}/Delayed/{}/{}", stamp.sequence, stamp.stored.as_nanos());
        let kept_at = headers.get(wire::BODY_AT).and_then(|sequence| sequence.parse().ok());
        self.bus
            .write_copy(&subject, headers, Body { bytes: message.payload, kept_at }, &unique)
            .await?;
        Ok(ACK)
    }
}

fn put_off(delay: Duration) -> Bytes {
    format!("-NAK {{\"delay\":{}}}", delay.as_nanos()).into()
}
