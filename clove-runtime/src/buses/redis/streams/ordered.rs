//! Takes entries from Redis for an ordered subscription, which must never skip one.
//!
//! Each read is a script that checks the lock first, and is always waited for. A script cannot block,
//! so an idle reader waits with `XREAD`, which takes nothing and can be abandoned.

use std::pin::pin;

use tokio::sync::Notify;

use super::entry::Receipt;
use super::group::Group;
use super::id::EntryId;
use super::pending::{Claim, Pending};
use super::read::{self, MAX_COUNT, READ_LANES};
use crate::BrokerError;
use crate::adapter::{Fetch, Inbox};
use crate::buses::redis::server::Connection;

pub(super) struct OrderedReader<'a> {
    group: &'a Group,
    pending: &'a Pending,
    inbox: &'a Inbox<Receipt>,
    /// For waiting. `None` once it has been closed to abandon a wait.
    connection: Option<Connection>,
}

impl<'a> OrderedReader<'a> {
    pub(super) fn new(
        group: &'a Group,
        pending: &'a Pending,
        inbox: &'a Inbox<Receipt>,
        connection: Connection,
    ) -> Self {
        Self { group, pending, inbox, connection: Some(connection) }
    }

    /// Runs until something fails. `claimable` is notified when there are idle entries to take over.
    pub(super) async fn run(
        mut self,
        claimable: &Notify,
        on_reply: impl Fn(),
    ) -> Result<(), BrokerError> {
        self.pending.release_lost(&READ_LANES, &self.inbox.held()).await?;
        loop {
            let fetch = self.inbox.fetch().await;
            self.read_until_interrupted(&fetch, claimable, &on_reply).await?;
        }
    }

    async fn read_until_interrupted(
        &mut self,
        fetch: &Fetch<'_, Receipt>,
        claimable: &Notify,
        on_reply: impl Fn(),
    ) -> Result<(), BrokerError> {
        let Self { group, pending, inbox, .. } = *self;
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
                waited = self.wait_for_entries(read_up_to.as_deref()), if read_up_to.is_some() => {
                    waited?;
                    read_up_to = None;
                }
                room = inbox.room(0), if read_up_to.is_none() => {
                    let count = room.min(MAX_COUNT).min(read::max_entries_in_flight(group));
                    if has_released {
                        has_released = read::claim(group, pending, inbox, count, &Claim::Released).await?;
                    } else if has_idle {
                        let which = Claim::Idle { except: inbox.held() };
                        has_idle = read::claim(group, pending, inbox, count, &which).await?;
                    } else {
                        let (deliveries, delivered) = pending.read_new(&READ_LANES, count).await?;
                        on_reply();
                        read_up_to = deliveries.is_empty().then_some(delivered);
                        read::push(group, inbox, deliveries);
                    }
                }
            }
        }
    }

    /// Returns when a stream has an entry after its id in `positions`, or at the block timeout.
    async fn wait_for_entries(&mut self, positions: Option<&[EntryId]>) -> Result<(), BrokerError> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.group.connect_for_reads().await?,
        };
        let block = self.group.options().block_timeout;
        let mut command = redis::cmd("XREAD");
        command.arg("COUNT").arg(1).arg("BLOCK").arg(block.as_millis()).arg("STREAMS");
        command.arg(&READ_LANES.map(|lane| self.group.keys().of(lane))).arg(positions);
        read::send(self.group, &connection, &command, Some(block)).await?;
        self.connection = Some(connection);
        Ok(())
    }
}
