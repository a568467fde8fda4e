//! Takes entries from Redis, as far as the engine wants them, with several reads in flight.

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use redis::Value;
use tokio::time::{Instant, sleep};

use super::entry::Receipt;
use super::pending::Claim;
use super::reader::{MAX_COUNT, Reader};
use crate::BrokerError;
use crate::adapter::Fetch;
use crate::buses::redis::server::Connection;

/// With a backlog, Redis prepares the next replies while this process parses one.
const MAX_READS_IN_FLIGHT: usize = 4;
/// Until Redis sees that a blocked read's connection has closed, it can still give that read an entry.
const CLOSE_DELAY: Duration = Duration::from_millis(10);

/// Runs until something fails.
pub(super) async fn read(mut reader: Reader<'_>) -> Result<(), BrokerError> {
    let mut second_look = Some(recover_from_closed_connection(&reader).await?);
    loop {
        let fetch = reader.inbox.fetch().await;
        let connection = reader.take_connection().await?;
        if read_until_interrupted(&reader, &connection, &fetch, &mut second_look).await? {
            reader.connection = Some(connection);
        } else {
            // The only way to end a blocked read that needs no admin rights.
            drop(connection);
            sleep(CLOSE_DELAY).await;
            second_look = Some(recover_from_closed_connection(&reader).await?);
        }
    }
}

/// Returns when to look for lost replies a second time: a server that was frozen runs a closed
/// connection's commands when it wakes.
async fn recover_from_closed_connection(reader: &Reader<'_>) -> Result<Instant, BrokerError> {
    reader.release_lost().await?;
    Ok(Instant::now() + reader.group.options().block_timeout)
}

/// Returns whether every read has been answered. If not, one is blocked.
async fn read_until_interrupted(
    reader: &Reader<'_>,
    connection: &Connection,
    fetch: &Fetch<'_, Receipt>,
    second_look: &mut Option<Instant>,
) -> Result<bool, BrokerError> {
    let Reader {
        group,
        inbox,
        claimable,
        on_reply,
        ..
    } = *reader;
    let mut interrupted = pin!(fetch.interrupted());
    let mut reads = FuturesOrdered::new();
    let mut requested = 0;
    let mut has_backlog = true;
    let mut is_blocked = false;
    // Released entries go before new ones, which keeps a lone consumer in order.
    let mut must_claim = true;
    loop {
        let must_look = second_look.is_some_and(|at| at <= Instant::now());
        if must_look && reads.is_empty() {
            *second_look = None;
            must_claim |= reader.release_lost().await?;
        }
        let max_count = reader
            .max_entries_in_flight()
            .saturating_sub(requested)
            .min(MAX_COUNT);
        let may_overlap = has_backlog && !must_look && max_count > 0;
        let may_read = reads.is_empty() || (may_overlap && reads.len() < MAX_READS_IN_FLIGHT);
        tokio::select! {
            biased;
            Some((count, reply)) = reads.next() => {
                let deliveries = group.parse_read(reply?)?;
                requested -= count;
                has_backlog = deliveries.len() >= count;
                is_blocked = false;
                on_reply();
                reader.push(deliveries);
            }
            room = inbox.room(0), if must_claim => {
                let idle = Claim::Idle { except: inbox.held() };
                must_claim = reader.claim(room.min(MAX_COUNT), idle).await?;
            }
            () = claimable.notified() => must_claim = true,
            room = inbox.room(requested), if may_read && !must_claim => {
                let count = room.min(max_count);
                requested += count;
                is_blocked = !has_backlog;
                let reply = request(reader, connection, count, is_blocked);
                reads.push_back(async move { (count, reply.await) });
            }
            () = &mut interrupted => break,
        }
    }
    if is_blocked {
        return Ok(false);
    }
    while let Some((_, reply)) = reads.next().await {
        reader.push(group.parse_read(reply?)?);
    }
    Ok(true)
}

async fn request(
    reader: &Reader<'_>,
    connection: &Connection,
    count: usize,
    blocks: bool,
) -> Result<Value, BrokerError> {
    let block = blocks.then_some(reader.group.options().block_timeout);
    let mut command = redis::cmd("XREADGROUP");
    command.arg(reader.group.read_arguments(&reader.streams(), count, block));
    reader.send(connection, &command, block).await
}
