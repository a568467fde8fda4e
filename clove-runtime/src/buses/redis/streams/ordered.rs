//! Takes entries from Redis for an ordered subscription, which must never skip one.
//!
//! Each read is a script that checks the lock first, and is always waited for. A script cannot block,
//! so an idle reader waits with `XREAD`, which takes nothing and can be abandoned.

use std::pin::pin;

use super::id::EntryId;
use super::pending::Claim;
use super::reader::{MAX_COUNT, READ_LANES, Reader};
use crate::BrokerError;

/// Runs until something fails.
pub(super) async fn read(mut reader: Reader<'_>) -> Result<(), BrokerError> {
    reader.release_lost().await?;
    loop {
        read_until_interrupted(&mut reader).await?;
    }
}

async fn read_until_interrupted(reader: &mut Reader<'_>) -> Result<(), BrokerError> {
    let Reader {
        pending,
        inbox,
        claimable,
        on_reply,
        ..
    } = *reader;
    let fetch = inbox.fetch().await;
    let mut interrupted = pin!(fetch.interrupted());
    // Taking the lock has marked all that the last holder left as released.
    let mut has_released = true;
    let mut has_idle = false;
    let mut read_up_to = None;
    loop {
        tokio::select! {
            biased;
            () = &mut interrupted => return Ok(()),
            () = claimable.notified() => {
                has_idle = true;
                read_up_to = None;
            }
            waited = wait_for_entries(reader, read_up_to.as_deref()), if read_up_to.is_some() => {
                waited?;
                read_up_to = None;
            }
            room = inbox.room(0), if read_up_to.is_none() => {
                let count = room.min(MAX_COUNT).min(reader.max_entries_in_flight());
                if has_released {
                    has_released = reader.claim(count, Claim::Released).await?;
                } else if has_idle {
                    has_idle = reader.claim(count, Claim::Idle { except: inbox.held() }).await?;
                } else {
                    let (deliveries, delivered) = pending.read_new(&READ_LANES, count).await?;
                    on_reply();
                    read_up_to = deliveries.is_empty().then_some(delivered);
                    reader.push(deliveries);
                }
            }
        }
    }
}

/// Returns when a stream has an entry after its id in `positions`, or at the block timeout.
async fn wait_for_entries(
    reader: &mut Reader<'_>,
    positions: Option<&[EntryId]>,
) -> Result<(), BrokerError> {
    let connection = reader.take_connection().await?;
    let block = reader.group.options().block_timeout;
    let mut command = redis::cmd("XREAD");
    command
        .arg("COUNT")
        .arg(1)
        .arg("BLOCK")
        .arg(block.as_millis());
    command.arg("STREAMS").arg(&reader.streams()).arg(positions);
    reader.send(&connection, &command, Some(block)).await?;
    reader.connection = Some(connection);
    Ok(())
}
