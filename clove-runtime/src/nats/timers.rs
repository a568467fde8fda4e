//! The delayed lane. A retry waits there, NAKed for the time that it has left, and then moves to the due
//! lane. So its waiting never counts as a delivery, and it needs no free handler to be put off.

use std::time::Duration;

use async_nats::Subject;
use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::names::Lane;
use super::source::{ACK, ConsumerSource};
use super::store::Body;
use super::wire::{self, Stamp};
use crate::Result;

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
    pub(super) async fn run_timers(&self) -> Result<()> {
        let api = &self.bus.api;
        let mut slot = self.pulls[Lane::Delayed as usize].lock().await;
        let pull = slot.insert(self.pull(Lane::Delayed).await?);
        // A blank message sets the clock, in case every retry there is an old one.
        if self.clock.0.lock().is_none() {
            let _ = api
                .store(&self.names.subject(Lane::Delayed), None, Bytes::new(), api.deadline())
                .await;
        }
        loop {
            if !pull.is_open() {
                pull.request(BATCH, self.bus.options.timeout).await?;
            }
            let messages = pull.receive().await?;
            *self.timers_in_hand.lock() =
                messages.iter().filter_map(|message| message.reply.clone()).collect();
            api.signal(try_join_all(messages.into_iter().map(|message| self.time(message))).await?)
                .await?;
            self.timers_in_hand.lock().clear();
        }
    }

    /// Moves the retry on if it is due. Returns the signal that settles it here.
    async fn time(&self, message: async_nats::Message) -> Result<(Subject, Bytes)> {
        let ack_subject = message.reply.ok_or("JetStream sent a message that cannot be acked")?;
        let stamp =
            Stamp::parse(&ack_subject).ok_or("JetStream sent an ack subject of an unknown form")?;
        let (now, mut headers) =
            (self.clock.now_after(stamp.stored), wire::decode(message.headers.as_ref()));
        if headers.is_empty() && message.payload.is_empty() {
            return Ok((ack_subject, ACK));
        }
        let delay = headers
            .shift_remove(wire::DELAY)
            .and_then(|milliseconds| milliseconds.parse::<u32>().ok())
            .unwrap_or(0);
        let left = (stamp.stored + Duration::from_millis(delay.into())).saturating_sub(now);
        if !left.is_zero() {
            return Ok((ack_subject, format!("-NAK {{\"delay\":{}}}", left.as_nanos()).into()));
        }
        let subject = self.names.subject(Lane::Due);
        let unique = format!("{subject}/Delayed/{}/{}", stamp.sequence, stamp.stored.as_nanos());
        let kept_at = headers.get(wire::BODY_AT).and_then(|sequence| sequence.parse().ok());
        self.bus
            .write_copy(&subject, headers, Body { bytes: message.payload, kept_at }, &unique)
            .await?;
        Ok((ack_subject, ACK))
    }
}
