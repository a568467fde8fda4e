//! Entries that were delivered and not yet acked. An entry's idle time in Redis is its lease.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use redis::{ToRedisArgs, Value};
use tokio::time::Instant;

use super::entry::Receipt;
use super::group::Group;
use super::id::EntryId;
use super::keys::{LANES, Lane};
use super::lock::Lock;
use crate::BrokerError;
use crate::adapter::{Delivery, LogLimit};
use crate::buses::redis::error;
use crate::buses::redis::script::{self, Script, script};

static CLAIM: Script = script!(
    "scripts/common.lua",
    "scripts/fence.lua",
    "scripts/claim.lua"
);
static READ: Script = script!(
    "scripts/common.lua",
    "scripts/fence.lua",
    "scripts/read.lua"
);
static LEASE: Script = script!("scripts/lease.lua");

/// More than every read in flight can return.
const MAX_LOST: usize = 10_000;

/// A released entry has been idle since 1970, which is more milliseconds than this.
const RELEASED_IDLE: u128 = 1_000_000_000_000;

/// Which pending entries to take over.
pub(super) enum Claim {
    Released,
    /// Also those whose lease has run out. `except` is what is held here, whose leases may have run
    /// out during an outage.
    Idle {
        except: Vec<Receipt>,
    },
}

pub(super) struct Pending {
    group: Arc<Group>,
    lock: Arc<Lock>,
    joined: Instant,
    deleted: AtomicU64,
    log: LogLimit,
    /// The last read of the quarantine failed, and Redis may have counted deliveries that never arrived.
    quarantine_failed: AtomicBool,
}

impl Pending {
    pub(super) fn new(group: Arc<Group>, lock: Arc<Lock>) -> Self {
        Self {
            group,
            lock,
            joined: Instant::now(),
            deleted: AtomicU64::new(0),
            log: LogLimit::default(),
            quarantine_failed: AtomicBool::new(false),
        }
    }

    /// Reads up to `count` new entries of each lane, without blocking. If there are none, it also
    /// returns each lane's last delivered id.
    pub(super) async fn read_new(
        &self,
        lanes: &[Lane],
        count: usize,
    ) -> Result<(Vec<Delivery<Receipt>>, Vec<EntryId>), BrokerError> {
        let group = &*self.group;
        let streams: Vec<_> = lanes.iter().map(|lane| group.keys().of(*lane)).collect();
        let keys = [&streams[..], &[&group.keys().lock]].concat();
        let arguments = (
            self.lock.fence(),
            group.read_arguments(&streams, count, None),
        );
        let (reply, delivered) = group.link().run(&READ, &keys, arguments).await?;
        Ok((group.parse_read(reply)?, delivered))
    }

    /// Takes up to `count` entries from the quarantine, those that were left pending first.
    pub(super) async fn read_quarantine(
        &self,
        count: usize,
    ) -> Result<Vec<Delivery<Receipt>>, BrokerError> {
        // It stays set if this returns early with an error.
        if self.quarantine_failed.swap(true, Ordering::Relaxed) {
            self.release_lost(&[Lane::Quarantine], &[]).await?;
        }
        let idle = Claim::Idle { except: Vec::new() };
        let mut deliveries = self.claim(Lane::Quarantine, count, &idle).await?;
        if deliveries.is_empty() {
            (deliveries, _) = self.read_new(&[Lane::Quarantine], count).await?;
        }
        self.quarantine_failed.store(false, Ordering::Relaxed);
        Ok(deliveries)
    }

    pub(super) fn must_read_quarantine_again(&self) -> bool {
        self.quarantine_failed.load(Ordering::Relaxed)
    }

    /// Takes over up to `count` entries, oldest first.
    pub(super) async fn claim(
        &self,
        lane: Lane,
        count: usize,
        which: &Claim,
    ) -> Result<Vec<Delivery<Receipt>>, BrokerError> {
        let group = &*self.group;
        let (idle, held) = match which {
            Claim::Released => (RELEASED_IDLE, &[][..]),
            Claim::Idle { except } => (group.options().claim_idle.as_millis(), &except[..]),
        };
        let held: Vec<_> = held
            .iter()
            .filter(|it| it.lane == lane)
            .map(|it| it.id)
            .collect();
        let keys = [group.keys().of(lane), &group.keys().lock];
        loop {
            let arguments = (self.lock.fence(), group.member(), idle, count, &held);
            let (claimed, deleted): (Vec<Value>, u64) =
                group.link().run(&CLAIM, &keys, arguments).await?;
            self.count_deleted(lane, deleted);
            if claimed.is_empty() && deleted > 0 {
                continue;
            }
            let read = |claimed| {
                let (entry, deliveries) = error::parse(claimed)?;
                group
                    .layout()
                    .read(lane, entry, deliveries)
                    .ok_or_else(error::unexpected_reply)
            };
            return claimed.into_iter().map(read).collect();
        }
    }

    pub(super) async fn renew(&self, receipts: &[Receipt]) -> Result<(), BrokerError> {
        self.set_leases(receipts, |_| "renew").await
    }

    /// Ends the leases, and undoes the deliveries.
    pub(super) async fn release(&self, receipts: &[Receipt]) -> Result<(), BrokerError> {
        self.group.note_released(receipts);
        self.set_leases(receipts, |receipt| receipt.deliveries.saturating_sub(1))
            .await
    }

    /// Releases what Redis delivered to this process in a reply that never arrived, and returns
    /// whether there was any. No read of these lanes may be in flight.
    pub(super) async fn release_lost(
        &self,
        lanes: &[Lane],
        held: &[Receipt],
    ) -> Result<bool, BrokerError> {
        let held: HashSet<_> = held
            .iter()
            .map(|receipt| (receipt.lane, receipt.id))
            .collect();
        let (group, consumer) = self.group.member();
        let mut lost = Vec::new();
        for &lane in lanes {
            let mut command = redis::cmd("XPENDING");
            command
                .arg(self.group.keys().of(lane))
                .arg(group)
                .arg("-")
                .arg("+");
            command.arg(held.len() + MAX_LOST).arg(consumer);
            let pending: Vec<(EntryId, Value, u64, u32)> =
                self.group.link().query(&command).await?;
            for (id, _, idle, deliveries) in pending {
                // Older ones are from a process that had this name before, and their deliveries count.
                let is_ours = Duration::from_millis(idle) <= self.joined.elapsed();
                if is_ours && !held.contains(&(lane, id)) {
                    lost.push(Receipt::new(lane, id, deliveries));
                }
            }
        }
        self.release(&lost).await?;
        Ok(!lost.is_empty())
    }

    /// `action` says what `lease.lua` is to do with one entry.
    async fn set_leases<A: ToRedisArgs>(
        &self,
        receipts: &[Receipt],
        action: fn(&Receipt) -> A,
    ) -> Result<(), BrokerError> {
        let group = &*self.group;
        for lane in LANES {
            let in_lane = receipts.iter().filter(|receipt| receipt.lane == lane);
            let actions: Vec<_> = in_lane
                .map(|receipt| (receipt.id, action(receipt)))
                .collect();
            let keys = [group.keys().of(lane)];
            for batch in actions.chunks(script::MAX_IDS) {
                let deleted = group
                    .link()
                    .run(&LEASE, &keys, (group.member(), batch))
                    .await?;
                self.count_deleted(lane, deleted);
            }
        }
        Ok(())
    }

    fn count_deleted(&self, lane: Lane, count: u64) {
        let total = self.deleted.fetch_add(count, Ordering::Relaxed) + count;
        if count > 0 && self.log.admit().is_some() {
            tracing::warn!(
                stream = self.group.keys().of(lane),
                group = self.group.name(),
                total,
                "{count} pending entries were deleted or trimmed by someone else"
            );
        }
    }
}
