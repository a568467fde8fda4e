//! Gets past a message whose headers are not legal text.
//!
//! The client drops its connection when it is sent one, so that message would come back and stop the
//! subscription for ever. After a lost connection, the unsettled messages are fetched in a form that
//! cannot do that, and any such one goes on as a copy with readable headers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::names::Lane;
use super::source::{ConsumerSource, Receipt};
use super::wire::{self, Stamp};
use crate::Result;
use crate::adapter::Delivery;
use crate::buses::shared::envelope;

/// How far back to look. A slow handler can hold the ack floor far behind.
const MAX_SEQUENCES: u64 = 20_000;

impl ConsumerSource {
    pub(super) async fn rescue_unreadable(&self) -> Result<()> {
        let (info, stream) = (self.info(Lane::Main).await?, self.position.lock().stream.clone());
        let last = info.delivered.stream_seq;
        let mut after = info.finished().max(last.saturating_sub(MAX_SEQUENCES));
        after = after.max(
            Some(self.inspected.load(Relaxed)).filter(|inspected| *inspected <= last).unwrap_or(0),
        );
        while after < last {
            let stored = self.bus.stored(&stream, after + 1, Some(&self.names.filter)).await?;
            let Some(stored) = stored.filter(|stored| stored.sequence <= last) else { break };
            let (headers, is_readable) = wire::decode_raw(&stored.header_block);
            // The server has replaced any bytes in the subject that are not UTF-8.
            if !is_readable || stored.subject.contains(char::REPLACEMENT_CHARACTER) {
                let time = humantime::parse_rfc3339(&stored.time)?
                    .duration_since(SystemTime::UNIX_EPOCH)?;
                let stamp = Stamp { delivery: 1, sequence: stored.sequence, stored: time };
                // The server goes by the stream sequence in an ack's subject.
                let ack_subject = format!(
                    "$JS.ACK.{stream}.{}.1.{}.0.0.0",
                    self.names.consumer(Lane::Main),
                    stamp.sequence
                )
                .into();
                let message = self.original(&stored.subject, stamp, stored.body, headers);
                let headers = envelope::copy_old(&message, message.failures());
                let receipt = Receipt { lane: Lane::Main, ack_subject, stamp, body_kept_at: None };
                self.move_to(
                    &self.names.subject(Lane::Retry),
                    &Delivery { message, receipt },
                    headers,
                )
                .await?;
            }
            after = stored.sequence;
            self.inspected.store(after, Relaxed);
        }
        Ok(())
    }
}
