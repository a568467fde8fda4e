//! Gets past a message whose headers are not legal text.
//!
//! The client drops its connection when it is sent one, so that message would come back and stop the
//! subscription for ever. After a lost connection, the unsettled messages are fetched in a form that
//! cannot do that, and any such one goes on as a copy with readable headers.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_nats::Subject;

use super::acks::Metadata;
use super::delivery::{self, Receipt};
use super::names::Lane;
use super::store::{self, Stored};
use super::topology::Topology;
use super::wire;
use crate::adapter::Delivery;
use crate::buses::shared::envelope;
use crate::{Headers, Result};

/// How far back to look. A slow handler can hold the ack floor far behind.
const MAX_SEQUENCES: u64 = 20_000;

#[derive(Default)]
pub(super) struct Rescue {
    /// The last sequence that was checked.
    checked: AtomicU64,
}

impl Rescue {
    pub(super) async fn run(&self, topology: &Topology) -> Result<()> {
        let info = topology.info(Lane::Main).await?;
        let stream = topology.stream(Lane::Main);
        let filter = Some(topology.names().filter.as_str());
        let last = info.delivered.stream_seq;
        let mut after = info.finished().max(last.saturating_sub(MAX_SEQUENCES));
        // It is past the end if the stream has been made again.
        let checked = self.checked.load(Relaxed);
        if checked <= last {
            after = after.max(checked);
        }
        while after < last
            && let Some(stored) = store::get(topology.api(), &stream, after + 1, filter).await?
            && stored.sequence <= last
        {
            after = stored.sequence;
            let (headers, is_readable) = wire::decode_raw(&stored.header_block);
            // The server has replaced any bytes in the subject that are not UTF-8.
            if !is_readable || stored.subject.contains(char::REPLACEMENT_CHARACTER) {
                replace_with_copy(topology, info.ack_subject(after), stored, headers).await?;
            }
            self.checked.store(after, Relaxed);
        }
        Ok(())
    }
}

async fn replace_with_copy(
    topology: &Topology,
    ack_subject: Subject,
    stored: Stored,
    headers: Headers,
) -> Result<()> {
    let lane = Lane::Main;
    let Stored {
        subject,
        sequence,
        time,
        body,
        ..
    } = stored;
    let metadata = Metadata {
        deliveries: 1,
        sequence,
        consumer_sequence: 0,
        stored: wire::parse_time(&time)?,
    };
    let message = delivery::original(topology, &subject, metadata, body, headers);
    let headers = envelope::copy(&message, message.headers());
    let receipt = Receipt {
        lane,
        ack_subject,
        metadata,
        body_kept_at: None,
        is_postponed: false,
    };
    let retry = topology.names().subject(Lane::Retry);
    delivery::move_to(topology, &retry, &Delivery { message, receipt }, headers).await
}
