//! Requeues copies that their consumer has passed over.
//!
//! Before NATS 2.12, each server of a cluster applies a stream's limits by itself, so their copies of it
//! can come to differ. A consumer that reads one that lacks a message moves past it for good. A work
//! queue deletes what is acked, so whatever it still has behind a consumer's ack floor was never handled.

use std::time::Duration;

use tokio::time::sleep;

use super::names::{LANES, Lane, RETRY_STREAM};
use super::store::{self, Body, Stored};
use super::streams::StreamInfo;
use super::topology::Topology;
use super::wire;
use crate::Result;
use crate::adapter::LogLimit;

/// A cluster deletes a message some time after its ack. This is far longer.
const INTERVAL: Duration = Duration::from_secs(10);

/// Never returns.
pub(super) async fn run(topology: &Topology) {
    let log = LogLimit::default();
    let mut floors = [0; LANES.len()];
    loop {
        for &lane in &LANES[1..] {
            if let Err(error) = sweep(topology, lane, &mut floors[lane as usize]).await
                && let Some(suppressed) = log.admit()
            {
                tracing::warn!(
                    suppressed,
                    "{RETRY_STREAM} could not be checked for skipped messages: {error}"
                );
            }
        }
        sleep(INTERVAL).await;
    }
}

/// `floor` is the lane's ack floor at the sweep before, and is brought up to date.
async fn sweep(topology: &Topology, lane: Lane, floor: &mut u64) -> Result<()> {
    let api = topology.api();
    let subject = topology.names().subject(lane);
    let finished = topology.info(lane).await?.finished();
    let last = finished.min(std::mem::replace(floor, finished));
    if last == 0 {
        return Ok(());
    }
    let stream = StreamInfo::fetch(api, RETRY_STREAM).await?;
    // Any other kind of stream keeps what has been handled.
    let Some(stream) = stream.filter(|it| it.config["retention"] == "workqueue") else {
        return Ok(());
    };
    let mut next = stream.state.first_seq.max(1);
    let mut count = 0;
    while next <= last
        && let Some(stored) = store::get(api, RETRY_STREAM, next, Some(&subject)).await?
        && stored.sequence <= last
    {
        let Stored {
            sequence,
            time,
            header_block,
            body,
            ..
        } = stored;
        // A blank message only told the time.
        if !header_block.is_empty() || !body.is_empty() {
            let (headers, _) = wire::decode_raw(&header_block);
            let body = Body {
                bytes: body,
                kept_at: wire::kept_at(&headers),
            };
            store::copy(
                api,
                &subject,
                headers,
                &body,
                &format!("sweep/{sequence}/{time}"),
            )
            .await?;
            count += 1;
        }
        store::delete(api, RETRY_STREAM, sequence).await?;
        next = sequence + 1;
    }
    if count > 0 {
        tracing::warn!(
            subject,
            count,
            "JetStream skipped messages, which are now queued again"
        );
    }
    Ok(())
}
