//! Takes entries from Redis, as far as the engine wants them.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use redis::{Cmd, Value};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::entry::Receipt;
use super::group::Group;
use super::keys::Lane;
use super::pending::{Claim, Pending};
use crate::BrokerError;
use crate::adapter::{Delivery, Fetch, Inbox};
use crate::buses::redis::server::Connection;

/// Retries come first in a reply, so that a backlog does not stretch their delay.
pub(super) const READ_LANES: [Lane; 2] = [Lane::Retry, Lane::Channel];
pub(super) const MAX_COUNT: usize = 256;
/// With a backlog, Redis prepares the next replies while this process parses one.
const MAX_READS_IN_FLIGHT: usize = 4;
/// Redis limits a read by count alone. So while large entries lie ahead, the reads in flight ask for
/// as many of those as fit in this.
const MAX_BYTES_IN_FLIGHT: usize = 32 * 1024 * 1024;
/// One huge entry must not bring a long backlog of small ones to a crawl.
const MIN_ENTRIES_IN_FLIGHT: usize = 16;
/// The least time that a reply gets, however short the block timeout is.
const MIN_PATIENCE: Duration = Duration::from_millis(500);
/// Until Redis sees that a blocked read's connection has closed, it can still give that read an entry.
const CLOSE_DELAY: Duration = Duration::from_millis(10);

/// Reads the channel and the retry stream, on a connection of its own because a read can block.
pub(super) struct Reader<'a> {
    group: &'a Group,
    pending: &'a Pending,
    inbox: &'a Inbox<Receipt>,
    /// `None` once it has been closed to end a blocked read.
    connection: Option<Connection>,
    /// When to look for lost replies a second time: a server that was frozen runs a closed
    /// connection's commands when it wakes.
    second_look: Option<Instant>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        group: &'a Group,
        pending: &'a Pending,
        inbox: &'a Inbox<Receipt>,
        connection: Connection,
    ) -> Self {
        Self { group, pending, inbox, connection: Some(connection), second_look: None }
    }

    /// Runs until something fails. `claimable` is notified when there are idle entries to take over.
    pub(super) async fn run(
        mut self,
        claimable: &Notify,
        on_reply: impl Fn(),
    ) -> Result<(), BrokerError> {
        self.recover_from_closed_connection().await?;
        loop {
            let fetch = self.inbox.fetch().await;
            self.read_until_interrupted(&fetch, claimable, &on_reply).await?;
            if self.connection.is_none() {
                sleep(CLOSE_DELAY).await;
                self.recover_from_closed_connection().await?;
            }
        }
    }

    /// When this returns, every read has been answered, or else the connection has been closed.
    async fn read_until_interrupted(
        &mut self,
        fetch: &Fetch<'_, Receipt>,
        claimable: &Notify,
        on_reply: impl Fn(),
    ) -> Result<(), BrokerError> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.group.connect_for_reads().await?,
        };
        let mut interrupted = pin!(fetch.interrupted());
        let mut reads = FuturesOrdered::new();
        let mut requested = 0;
        let mut has_backlog = true;
        let mut is_blocked = false;
        // Released entries go before new ones, which keeps a lone consumer in order.
        let mut must_claim = true;
        loop {
            let must_look = self.second_look.is_some_and(|at| at <= Instant::now());
            if must_look && reads.is_empty() {
                self.second_look = None;
                must_claim |= self.pending.release_lost(&READ_LANES, &self.inbox.held()).await?;
            }
            let max_count =
                max_entries_in_flight(self.group).saturating_sub(requested).min(MAX_COUNT);
            let may_overlap = has_backlog && !must_look && max_count > 0;
            let may_read = reads.is_empty() || (may_overlap && reads.len() < MAX_READS_IN_FLIGHT);
            tokio::select! {
                biased;
                Some((count, reply)) = reads.next() => {
                    let deliveries = self.group.parse_read(reply?)?;
                    requested -= count;
                    has_backlog = deliveries.len() >= count;
                    is_blocked = false;
                    on_reply();
                    push(self.group, self.inbox, deliveries);
                }
                room = self.inbox.room(0), if must_claim => {
                    let which = Claim::Idle { except: self.inbox.held() };
                    let count = room.min(MAX_COUNT);
                    must_claim = claim(self.group, self.pending, self.inbox, count, &which).await?;
                }
                () = claimable.notified() => must_claim = true,
                room = self.inbox.room(requested), if may_read && !must_claim => {
                    let count = room.min(max_count);
                    requested += count;
                    is_blocked = !has_backlog;
                    let reply = request(self.group, &connection, count, is_blocked);
                    reads.push_back(async move { (count, reply.await) });
                }
                () = &mut interrupted => break,
            }
        }
        // Closing its connection is the only way to end a blocked read that needs no admin rights.
        if !is_blocked {
            while let Some((_, reply)) = reads.next().await {
                push(self.group, self.inbox, self.group.parse_read(reply?)?);
            }
            self.connection = Some(connection.clone());
        }
        Ok(())
    }

    /// Releases whatever Redis sent on an earlier connection and this process never received.
    async fn recover_from_closed_connection(&mut self) -> Result<(), BrokerError> {
        self.pending.release_lost(&READ_LANES, &self.inbox.held()).await?;
        self.second_look = Some(Instant::now() + self.group.options().block_timeout);
        Ok(())
    }
}

pub(super) fn max_entries_in_flight(group: &Group) -> usize {
    (MAX_BYTES_IN_FLIGHT / group.newest_unread_bytes().max(1)).max(MIN_ENTRIES_IN_FLIGHT)
}

/// Takes over up to `count` entries, and pushes them. Returns whether there may be more.
pub(super) async fn claim(
    group: &Group,
    pending: &Pending,
    inbox: &Inbox<Receipt>,
    count: usize,
    which: &Claim,
) -> Result<bool, BrokerError> {
    for lane in READ_LANES {
        let claimed = pending.claim(lane, count, which).await?;
        if !claimed.is_empty() {
            push(group, inbox, claimed);
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives the engine entries to run, apart from those with no body or with a delay.
pub(super) fn push(group: &Group, inbox: &Inbox<Receipt>, mut deliveries: Vec<Delivery<Receipt>>) {
    let layout = group.layout();
    let cannot_run =
        |it: &mut Delivery<Receipt>| !layout.has_body(&it.receipt) || it.receipt.delay().is_some();
    for delivery in deliveries.extract_if(.., cannot_run) {
        if let Some(delay) = delivery.receipt.delay() {
            // The script that moves it subtracts the time that has passed, by Redis's clock.
            inbox.postpone(delivery, delay);
        } else {
            let reason = layout.explain_missing_body(&delivery.receipt);
            inbox.reject(delivery, &reason);
        }
    }
    inbox.push(deliveries);
}

/// Reads the quarantine stream.
#[derive(Default)]
pub(super) struct Quarantine {
    /// The last read failed, and Redis may have counted deliveries that never arrived.
    last_read_failed: AtomicBool,
}

impl Quarantine {
    pub(super) fn may_have_lost_a_reply(&self) -> bool {
        self.last_read_failed.load(Ordering::Relaxed)
    }

    pub(super) async fn read(
        &self,
        pending: &Pending,
        limit: usize,
    ) -> Result<Vec<Delivery<Receipt>>, BrokerError> {
        // It stays set if this returns early with an error.
        if self.last_read_failed.swap(true, Ordering::Relaxed) {
            pending.release_lost(&[Lane::Quarantine], &[]).await?;
        }
        let count = limit.min(MAX_COUNT);
        let mut deliveries =
            pending.claim(Lane::Quarantine, count, &Claim::Idle { except: Vec::new() }).await?;
        if deliveries.is_empty() {
            (deliveries, _) = pending.read_new(&[Lane::Quarantine], count).await?;
        }
        self.last_read_failed.store(false, Ordering::Relaxed);
        Ok(deliveries)
    }
}

async fn request(
    group: &Group,
    connection: &Connection,
    count: usize,
    blocks: bool,
) -> Result<Value, BrokerError> {
    let block = blocks.then_some(group.options().block_timeout);
    let mut command = redis::cmd("XREADGROUP");
    group.add_read_arguments(&mut command, &READ_LANES, count, block);
    send(group, connection, &command, block).await
}

/// Sends a read that may block for `block`.
pub(super) async fn send(
    group: &Group,
    connection: &Connection,
    command: &Cmd,
    block: Option<Duration>,
) -> Result<Value, BrokerError> {
    let limit = group.link().timeout();
    let patience = block.map_or(limit, |block| block + block.max(MIN_PATIENCE).min(limit));
    timeout(patience, connection.send(command)).await.map_err(|_| {
        let server = group.link().server().describe();
        BrokerError::unknown(format!("{server} did not answer a read within {patience:?}"))
    })?
}
