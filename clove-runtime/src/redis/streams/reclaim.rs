//! Takes over pending entries: a dead process's, handed-back ones, and those of a lost reply.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use redis::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::entry::Receipt;
use super::id::EntryId;
use super::keys::{LANES, Lane};
use super::source::StreamSource;
use crate::Result;
use crate::adapter::{Inbox, Source};
use crate::redis::link::{Script, script};

static CLAIM: Script = script!("scripts/claim.lua");

const MAX_CLAIM: usize = 256;
/// The longest that a handler which hangs can keep the subscription to itself, or a suspect waiting.
const ISOLATION_LIMIT: Duration = Duration::from_secs(30);

/// How reading new entries and claiming pending ones take turns.
pub(super) struct Recovery {
    /// `Some` while older entries must go first, or a suspect runs. It counts the reasons given, so
    /// that a pass can tell whether a new one came up.
    hold: watch::Sender<Option<u64>>,
    wanted: Notify,
    /// When to look for the entries of lost replies, and whether to look once more after that.
    next_look: Mutex<Option<(Instant, bool)>>,
    /// Held while entries are pending for this consumer and in nobody's hands.
    claiming: tokio::sync::Mutex<()>,
    pub(super) read_was_refused: AtomicBool,
}

impl Default for Recovery {
    /// What the previous process handed back goes before anything new.
    fn default() -> Self {
        Self {
            hold: watch::Sender::new(Some(0)),
            wanted: Notify::new(),
            next_look: None.into(),
            claiming: ().into(),
            read_was_refused: false.into(),
        }
    }
}

impl Recovery {
    pub(super) fn want_claim(&self) {
        self.wanted.notify_one();
    }

    pub(super) fn hold_new_reads(&self) {
        self.hold.send_modify(|hold| *hold = Some(hold.map_or(0, |count| count + 1)));
        self.want_claim();
    }

    pub(super) fn holds_new_reads(&self) -> bool {
        self.hold.borrow().is_some()
    }

    pub(super) async fn new_reads_allowed(&self) {
        if self.holds_new_reads() {
            let _ = self.hold.subscribe().wait_for(Option::is_none).await;
        }
    }

    pub(super) fn must_look_for_lost_reads(&self) -> bool {
        self.next_look.lock().is_some_and(|(at, _)| at <= Instant::now())
    }

    pub(super) fn connection_lost(&self) {
        *self.next_look.lock() = Some((Instant::now(), true));
    }
}

enum Claimed {
    Some,
    Nothing,
    SuspectIsNext,
}

impl StreamSource {
    /// Runs until a command fails.
    pub(super) async fn reclaim(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        loop {
            let (hold, mut found) = (*self.recovery.hold.borrow(), false);
            for lane in LANES {
                let room = inbox.room(0).await.min(MAX_CLAIM);
                match self.claim(lane, room, false, inbox).await? {
                    Claimed::Nothing => continue,
                    Claimed::Some => {}
                    Claimed::SuspectIsNext => self.run_alone(lane, inbox).await?,
                }
                found = true;
            }
            if !found && hold == *self.recovery.hold.borrow() {
                self.recovery.hold.send_replace(None);
                self.recovery.wanted.notified().await;
            }
        }
    }

    /// A crash counts against every message that the process holds. So one that has been through two,
    /// or has one delivery left, runs with nothing beside it, and only the guilty reach the cap.
    async fn run_alone(&self, lane: Lane, inbox: &Inbox<Receipt>) -> Result<()> {
        let _turn = timeout(ISOLATION_LIMIT, self.bus.isolation.lock()).await;
        self.recovery.hold_new_reads();
        let _ = timeout(ISOLATION_LIMIT, inbox.idle()).await;
        inbox.room(0).await;
        self.claim(lane, 1, true, inbox).await?;
        let _ = timeout(ISOLATION_LIMIT, inbox.idle()).await;
        Ok(())
    }

    async fn claim(
        &self,
        lane: Lane,
        count: usize,
        alone: bool,
        inbox: &Inbox<Receipt>,
    ) -> Result<Claimed> {
        let _claiming = self.recovery.claiming.lock().await;
        let options = &self.bus.options;
        let hold = *self.recovery.hold.borrow();
        // Their leases may have lapsed during an outage.
        let held: Vec<_> =
            inbox.held().iter().filter(|it| it.lane == lane).map(|it| it.id).collect();
        let reply = self.bus.link.run(&CLAIM, 1, |command| {
            self.identify(command.arg(self.keys.of(lane)))
                .arg(options.claim_idle.as_millis())
                .arg(count);
            command
                .arg(2.min(options.max_deliveries - 1))
                .arg(options.max_deliveries)
                .arg(alone)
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
        if hold == *self.recovery.hold.borrow() || alone || deliveries.is_empty() {
            self.push(deliveries, inbox);
        } else {
            // Older entries were handed back meanwhile.
            self.hand_back(deliveries).await?;
        }
        Ok(match (suspect_is_next, found) {
            (true, _) => Claimed::SuspectIsNext,
            (false, true) => Claimed::Some,
            (false, false) => Claimed::Nothing,
        })
    }

    /// After a lost connection. It looks once more a little later, because a server that was frozen runs the
    /// old connection's commands when it wakes. Only for when no read is in flight.
    pub(super) async fn look_for_lost_reads(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.release_lost_reads(inbox).await?;
        let mut next_look = self.recovery.next_look.lock();
        let again = next_look.is_some_and(|(_, again)| again);
        *next_look = again.then(|| (Instant::now() + self.bus.options.block_timeout, false));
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
        if lost.is_empty() { Ok(()) } else { self.release(&lost).await }
    }
}
