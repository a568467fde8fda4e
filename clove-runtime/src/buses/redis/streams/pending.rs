//! Entries that were delivered and not yet acked. An entry's idle time in Redis is its lease.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use redis::{Cmd, Value};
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

static CLAIM: Script = script!("scripts/fence.lua", "scripts/claim.lua");
static READ: Script = script!("scripts/fence.lua", "scripts/read.lua");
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
}

impl Pending {
    pub(super) fn new(group: Arc<Group>, lock: Arc<Lock>) -> Self {
        Self {
            group,
            lock,
            joined: Instant::now(),
            deleted: AtomicU64::new(0),
            log: LogLimit::default(),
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
        let reading = group.link().run(&READ, lanes.len() + 1, |command| {
            for lane in lanes {
                command.arg(group.keys().of(*lane));
            }
            group.add_read_arguments(command.arg(&self.lock.fence()), lanes, count, None);
        });
        let (reply, delivered) = reading.await?;
        Ok((group.parse_read(reply)?, delivered))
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
        let held: Vec<_> = held.iter().filter(|it| it.lane == lane).map(|it| it.id).collect();
        loop {
            let claiming = group.link().run(&CLAIM, 2, |command| {
                command.arg(group.keys().of(lane)).arg(&self.lock.fence()).arg(&group.member());
                command.arg(idle).arg(count).arg(&held);
            });
            let (claimed, deleted): (Vec<Value>, u64) = claiming.await?;
            self.count_deleted(lane, deleted);
            if claimed.is_empty() && deleted > 0 {
                continue;
            }
            let read = |claimed| {
                let (entry, deliveries) = error::parse(claimed)?;
                group.layout().read(lane, entry, deliveries).ok_or_else(error::unexpected_reply)
            };
            return claimed.into_iter().map(read).collect();
        }
    }

    pub(super) async fn renew(&self, receipts: &[Receipt]) -> Result<(), BrokerError> {
        self.set_leases(receipts, |command, _| command.arg("renew")).await
    }

    /// Ends the leases, and undoes the deliveries.
    pub(super) async fn release(&self, receipts: &[Receipt]) -> Result<(), BrokerError> {
        self.group.note_released(receipts);
        self.set_leases(receipts, |command, it| command.arg(it.deliveries.saturating_sub(1))).await
    }

    /// Releases what Redis delivered to this process in a reply that never arrived, and returns
    /// whether there was any. No read of these lanes may be in flight.
    pub(super) async fn release_lost(
        &self,
        lanes: &[Lane],
        held: &[Receipt],
    ) -> Result<bool, BrokerError> {
        let held: HashSet<_> = held.iter().map(|receipt| (receipt.lane, receipt.id)).collect();
        let [group, consumer] = self.group.member();
        let mut lost = Vec::new();
        for &lane in lanes {
            let mut command = redis::cmd("XPENDING");
            command.arg(self.group.keys().of(lane)).arg(group).arg("-").arg("+");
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

    /// `add_action` adds what `lease.lua` is to do with one entry.
    async fn set_leases(
        &self,
        receipts: &[Receipt],
        add_action: impl for<'a> Fn(&'a mut Cmd, &Receipt) -> &'a mut Cmd,
    ) -> Result<(), BrokerError> {
        let group = &*self.group;
        for lane in LANES {
            let receipts: Vec<_> = receipts.iter().filter(|receipt| receipt.lane == lane).collect();
            for batch in receipts.chunks(script::MAX_IDS) {
                let deleted = group.link().run(&LEASE, 1, |command| {
                    command.arg(group.keys().of(lane)).arg(&group.member());
                    for receipt in batch {
                        add_action(command.arg(receipt.id), receipt);
                    }
                });
                self.count_deleted(lane, deleted.await?);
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
