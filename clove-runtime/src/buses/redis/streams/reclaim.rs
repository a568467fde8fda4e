//! Takes over pending entries: a dead process's, handed-back ones, and those of a lost reply.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use redis::Value;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::entry::Receipt;
use super::id::EntryId;
use super::keys::{LANES, Lane};
use super::source::StreamSource;
use crate::Result;
use crate::adapter::{Inbox, Source};
use crate::buses::redis::link::{Script, script};

static CLAIM: Script = script!("scripts/claim.lua");

const MAX_CLAIM: usize = 256;

#[derive(Default)]
pub(super) struct Recovery {
    /// There may be something to claim.
    pub(super) wanted: Notify,
    pub(super) read_was_refused: AtomicBool,
    /// When to look for the entries of lost replies, and whether to look once more after that.
    next_look: Mutex<Option<(Instant, bool)>>,
    /// Held while entries are pending for this consumer and in nobody's hands.
    claiming: tokio::sync::Mutex<()>,
}

impl Recovery {
    pub(super) fn must_look_for_lost_reads(&self) -> bool {
        self.next_look.lock().is_some_and(|(at, _)| at <= Instant::now())
    }

    pub(super) fn connection_lost(&self) {
        *self.next_look.lock() = Some((Instant::now(), true));
    }
}

impl StreamSource {
    /// Claims, as the handlers make room, until nothing is left to claim.
    pub(super) async fn claim_all(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        loop {
            let mut found = false;
            for lane in LANES {
                let room = inbox.room(0).await.min(MAX_CLAIM);
                found |= self.claim(lane, Some(room), inbox).await?;
            }
            if !found {
                return Ok(());
            }
        }
    }

    /// Takes up to `room` entries, or with `None` one suspect. Returns whether it found any.
    pub(super) async fn claim(
        &self,
        lane: Lane,
        room: Option<usize>,
        inbox: &Inbox<Receipt>,
    ) -> Result<bool> {
        let _claiming = self.recovery.claiming.lock().await;
        let options = &self.bus.options;
        // Their leases may have lapsed during an outage.
        let held: Vec<_> =
            inbox.held().iter().filter(|it| it.lane == lane).map(|it| it.id).collect();
        let reply = self.bus.link.run(&CLAIM, 1, |command| {
            self.identify(command.arg(self.keys.of(lane)))
                .arg(options.claim_idle.as_millis())
                .arg(room.unwrap_or(1));
            command
                .arg(self.cap.trusted_deliveries())
                .arg(options.max_deliveries)
                .arg(room.is_none())
                .arg(&held)
        });
        let (entries, deleted, suspect_is_next): (Vec<Value>, u64, bool) = reply.await?;
        self.count_deleted(lane, deleted);

        let read = |claimed: Value| {
            let mut parts = claimed.into_sequence().ok()?.into_iter();
            let (entry, Value::Int(deliveries)) = (parts.next()?, parts.next()?) else {
                return None;
            };
            self.layout.read(lane, entry, deliveries.try_into().unwrap_or(u32::MAX))
        };
        let deliveries: Vec<_> = entries.into_iter().filter_map(read).collect();
        let found = deleted > 0 || !deliveries.is_empty();
        self.push(deliveries, inbox);
        // Those before it get to start first, or they would be handed back and claimed for ever.
        if suspect_is_next && !found {
            inbox.found_suspect();
        }
        Ok(found || suspect_is_next)
    }

    /// After a lost connection. It looks once more a little later, because a server that was frozen runs
    /// the old connection's commands when it wakes. Only for when no read is in flight.
    pub(super) async fn look_for_lost_reads(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        if self.recovery.must_look_for_lost_reads() {
            self.release_lost_reads(inbox).await?;
            let mut next_look = self.recovery.next_look.lock();
            let again = next_look.is_some_and(|(_, again)| again);
            *next_look = again.then(|| (Instant::now() + self.bus.options.block_timeout, false));
        }
        Ok(())
    }

    /// Hands back what Redis delivered to this process in a reply that never arrived.
    pub(super) async fn release_lost_reads(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let _claiming = self.recovery.claiming.lock().await;
        let held: HashSet<_> =
            inbox.held().iter().map(|receipt| (receipt.lane, receipt.id)).collect();
        let mut lost = Vec::new();
        for lane in LANES {
            let mut command = redis::cmd("XPENDING");
            command
                .arg(self.keys.of(lane))
                .arg(self.group())
                .arg("-")
                .arg("+")
                .arg(held.len() + 10_000);
            let pending: Vec<(EntryId, Value, u64, u32)> =
                self.bus.link.query(command.arg(&self.bus.options.consumer)).await?;
            // Older ones are from a process that had this name before, and their deliveries count.
            let is_ours = |idle| Duration::from_millis(idle) <= self.joined.elapsed();
            let unheld = pending
                .into_iter()
                .filter(|(id, _, idle, _)| is_ours(*idle) && !held.contains(&(lane, *id)));
            lost.extend(unheld.map(|(id, _, _, deliveries)| Receipt::new(lane, id, deliveries)));
        }
        if lost.is_empty() { Ok(()) } else { self.release_old(&lost).await }
    }
}
