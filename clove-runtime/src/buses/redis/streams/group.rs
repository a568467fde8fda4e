//! Creates the consumer groups, and creates them again at the right place if Redis loses them.

use super::entry::Receipt;
use super::id::EntryId;
use super::keys::Lane;
use super::source::StreamSource;
use crate::buses::redis::fault::Fault;
use crate::buses::redis::link::{Script, script};

static JOIN: Script = script!("scripts/mark.lua", "scripts/join.lua");
static SCAN: Script = script!("scripts/scan.lua");

/// The reply of `scan.lua`.
type Scan = (u8, EntryId, bool, Option<EntryId>, usize);

/// What this process knows of the group's progress.
#[derive(Default)]
pub(super) struct Position {
    /// The newest entry that a read has returned, for each lane.
    pub(super) last_read: [EntryId; 2],
    /// The channel's last delivered id, at the latest scan.
    delivered: EntryId,
    /// Everything on the channel up to here is finished, or held by this process. `None` while that
    /// is true of all that was delivered.
    finished: Option<EntryId>,
    /// The size of the channel's newest entry, if it was unread at the latest scan.
    pub(super) newest_unread_bytes: usize,
}

impl Position {
    pub(super) fn handed_back(&mut self, receipts: &[Receipt]) {
        self.finished = before_oldest(receipts).into_iter().chain(self.finished).min();
    }
}

fn before_oldest(receipts: &[Receipt]) -> Option<EntryId> {
    receipts
        .iter()
        .filter(|receipt| receipt.lane == Lane::Channel)
        .map(|receipt| receipt.id.previous())
        .min()
}

impl StreamSource {
    pub(super) async fn create_groups(&self) -> Result<(), Fault> {
        let start = if self.bus.options.start_at_earliest { "0" } else { "$" };
        if let Some(skipped @ 1..) = self.join_at(start, "").await? {
            tracing::warn!(
                channel = self.layout.subscription.channel,
                subscription = self.group(),
                "this new subscription starts at new messages, and skips the {skipped} that its \
                 channel has. With `start_at_earliest(true)`, new subscriptions read those too"
            );
        }
        self.scan().await.map(drop)
    }

    /// Does nothing if they exist. Otherwise the channel's starts before whatever may be unfinished.
    pub(super) async fn restore_groups(&self, held: &[Receipt]) -> Result<(), Fault> {
        let (newest, finished) = {
            let position = self.position.lock();
            (position.delivered.max(position.last_read[Lane::Channel as usize]), position.finished)
        };
        let start = finished.into_iter().chain(before_oldest(held)).fold(newest, Ord::min);
        if self.join_at(&start.to_string(), &newest.to_string()).await?.is_some() {
            let (stream, group) = (&self.keys.stream, self.group());
            tracing::warn!(
                stream,
                group,
                "the consumer group was gone, and has been created again"
            );
            *self.position.lock() = Position::default();
        }
        Ok(())
    }

    /// If it creates the channel's group, returns how many entries that skips. See `join.lua`.
    async fn join_at(&self, start: &str, known_entry: &str) -> Result<Option<u64>, Fault> {
        let keys = [&self.keys.stream, &self.keys.retry, &self.keys.mark];
        let own = &self.layout.subscription;
        let siblings = own.siblings.iter().filter(|it| it.channel == own.channel && !it.pattern);
        let siblings: Vec<_> =
            siblings.map(|it| it.name).filter(|name| *name != own.name).collect();
        self.bus
            .link
            .run(&JOIN, 3, |command| {
                command.arg(&keys).arg(self.group()).arg(start).arg(known_entry).arg(&siblings)
            })
            .await
    }

    /// Notes the group's progress, and returns whether there is something to claim.
    pub(super) async fn scan(&self) -> Result<bool, Fault> {
        let keys = [&self.keys.stream, &self.keys.retry];
        let claim_idle = self.bus.options.claim_idle.as_millis();
        let (claimable, delivered, shared, oldest, bytes): Scan = self
            .bus
            .link
            .run(&SCAN, 2, |command| self.identify(command.arg(&keys)).arg(claim_idle))
            .await?;
        let mut position = self.position.lock();
        position.delivered = delivered;
        position.newest_unread_bytes = bytes;
        position.finished = shared.then(|| oldest.map_or(delivered, EntryId::previous));
        Ok(claimable > 0)
    }
}
