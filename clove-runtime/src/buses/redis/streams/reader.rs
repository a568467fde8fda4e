//! What ordered and unordered reading have in common.

use std::time::Duration;

use redis::{Cmd, Value};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::entry::Receipt;
use super::group::Group;
use super::keys::Lane;
use super::pending::{Claim, Pending};
use crate::BrokerError;
use crate::adapter::{Delivery, Inbox};
use crate::buses::redis::server::Connection;

/// Retries come first in a reply, so that a backlog does not stretch their delay.
pub(super) const READ_LANES: [Lane; 2] = [Lane::Retry, Lane::Channel];
pub(super) const MAX_COUNT: usize = 256;
/// Redis limits a read by count alone. So while large entries lie ahead, the reads in flight ask for
/// as many of those as fit in this.
const MAX_BYTES_IN_FLIGHT: usize = 32 * 1024 * 1024;
/// One huge entry must not bring a long backlog of small ones to a crawl.
const MIN_ENTRIES_IN_FLIGHT: usize = 16;
/// The least time that a reply gets, however short the block timeout is.
const MIN_PATIENCE: Duration = Duration::from_millis(500);

/// Moves entries from the channel and the retry stream to the inbox.
pub(super) struct Reader<'a> {
    pub(super) group: &'a Group,
    pub(super) pending: &'a Pending,
    pub(super) inbox: &'a Inbox<Receipt>,
    /// Notified when there are idle entries to take over.
    pub(super) claimable: &'a Notify,
    /// Called after each read that works.
    pub(super) on_reply: &'a (dyn Fn() + Sync),
    /// Its own, because a read can block. `None` once it has been closed to end such a read.
    pub(super) connection: Option<Connection>,
}

impl Reader<'_> {
    /// The connection closes unless the caller puts it back.
    pub(super) async fn take_connection(&mut self) -> Result<Connection, BrokerError> {
        match self.connection.take() {
            Some(connection) => Ok(connection),
            None => self.group.connect_for_reads().await,
        }
    }

    pub(super) fn streams(&self) -> [&str; 2] {
        READ_LANES.map(|lane| self.group.keys().of(lane))
    }

    pub(super) fn max_entries_in_flight(&self) -> usize {
        (MAX_BYTES_IN_FLIGHT / self.group.newest_unread_bytes().max(1)).max(MIN_ENTRIES_IN_FLIGHT)
    }

    /// Releases whatever Redis sent and this process never received. Returns whether there was any.
    pub(super) async fn release_lost(&self) -> Result<bool, BrokerError> {
        self.pending
            .release_lost(&READ_LANES, &self.inbox.held())
            .await
    }

    /// Takes over up to `count` entries, and pushes them. Returns whether there may be more.
    pub(super) async fn claim(&self, count: usize, which: Claim) -> Result<bool, BrokerError> {
        for lane in READ_LANES {
            let claimed = self.pending.claim(lane, count, &which).await?;
            if !claimed.is_empty() {
                self.push(claimed);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Gives the engine entries to run, apart from those with no body or with a delay.
    pub(super) fn push(&self, mut deliveries: Vec<Delivery<Receipt>>) {
        let layout = self.group.layout();
        let cannot_run = |it: &mut Delivery<Receipt>| {
            !layout.has_body(&it.receipt) || it.receipt.delay().is_some()
        };
        for delivery in deliveries.extract_if(.., cannot_run) {
            if let Some(delay) = delivery.receipt.delay() {
                // The script that moves it subtracts the time that has passed, by Redis's clock.
                self.inbox.postpone(delivery, delay);
            } else {
                let reason = layout.explain_missing_body(&delivery.receipt);
                self.inbox.reject(delivery, &reason);
            }
        }
        self.inbox.push(deliveries);
    }

    /// Sends a read that may block for `block`.
    pub(super) async fn send(
        &self,
        connection: &Connection,
        command: &Cmd,
        block: Option<Duration>,
    ) -> Result<Value, BrokerError> {
        let limit = self.group.link().timeout();
        let patience = block.map_or(limit, |block| block + block.max(MIN_PATIENCE).min(limit));
        timeout(patience, connection.send(command))
            .await
            .map_err(|_| {
                let server = self.group.link().server().describe();
                BrokerError::unknown(format!(
                    "{server} did not answer a read within {patience:?}"
                ))
            })?
    }
}
