//! One subscription: its state, and how its verdicts reach Redis.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use redis::Cmd;
use tokio::time::Instant;

use super::Shared;
use super::entry::{Fields, Layout, Receipt, write_fields};
use super::group::Position;
use super::id::EntryId;
use super::keys::{Keys, LANES, Lane};
use super::reclaim::Recovery;
use super::sweep::Alarm;
use crate::adapter::{CrashCap, Delivery, Inbox, LogLimit, Source, Subscription};
use crate::buses::redis::fault::Fault;
use crate::buses::redis::link::{Script, no_connection_for, script};
use crate::buses::redis::server::Connection;
use crate::buses::shared::with_timeout;
use crate::{Headers, Result, Retries};

static ACK_RETRIES: Script = script!("scripts/ack_retries.lua");
static COPY: Script = script!("scripts/copy.lua");
static LEASE: Script = script!("scripts/lease.lua");

/// The most ids in one script, which keeps it short and under Lua's limit on arguments.
const SCRIPT_BATCH: usize = 1000;

pub(super) struct StreamSource {
    pub(super) bus: Arc<Shared>,
    pub(super) keys: Keys,
    pub(super) layout: Layout,
    pub(super) position: Mutex<Position>,
    pub(super) cap: CrashCap,
    pub(super) recovery: Recovery,
    pub(super) joined: Instant,
    pub(super) next_retry: Alarm,
    /// The connection that `join` made, until the first read takes it.
    pub(super) first_connection: Mutex<Option<Connection>>,
    /// On a cluster: dead letters that are written, and whose originals are not yet acked.
    copied: Mutex<HashSet<(Lane, EntryId)>>,
    /// Originals whose copy was sent and got no answer.
    unanswered: Mutex<HashSet<(Lane, EntryId)>>,
    deleted: AtomicU64,
    log: LogLimit,
}

impl StreamSource {
    pub(super) async fn join(bus: Arc<Shared>, subscription: &Subscription) -> Result<Self> {
        let source = Self {
            keys: Keys::new(&bus.options.prefix, subscription.channel, subscription.name),
            layout: Layout {
                subscription: *subscription,
                body_field: bus.options.body_field.clone(),
            },
            cap: CrashCap::new(bus.options.max_deliveries),
            bus,
            position: Mutex::default(),
            recovery: Recovery::default(),
            joined: Instant::now(),
            next_retry: Alarm::default(),
            first_connection: Mutex::default(),
            copied: Mutex::default(),
            unanswered: Mutex::default(),
            deleted: AtomicU64::new(0),
            log: LogLimit::default(),
        };
        source.create_groups().await?;
        let connection = source.connect_and_probe().await;
        *source.first_connection.lock() =
            Some(connection.map_err(|cause| no_connection_for(subscription, &cause))?);
        Ok(source)
    }

    /// A server at its limit accepts a connection and then closes it, so only a reply proves one.
    async fn connect_and_probe(&self) -> Result<Connection> {
        let link = &self.bus.link;
        let connection = link.dedicated(self.bus.options.block_timeout).await?;
        with_timeout(link.timeout, connection.send(redis::cmd("EXISTS").arg(&self.keys.stream)))
            .await?;
        Ok(connection)
    }

    pub(super) fn group(&self) -> &'static str {
        self.layout.subscription.name
    }

    /// Adds the group's name and this consumer's, as most commands take them.
    pub(super) fn identify<'a>(&self, command: &'a mut Cmd) -> &'a mut Cmd {
        command.arg(self.group()).arg(&self.bus.options.consumer)
    }

    pub(super) fn count_deleted(&self, lane: Lane, count: u64) {
        let total = self.deleted.fetch_add(count, Ordering::Relaxed) + count;
        if count > 0 && self.log.admit().is_some() {
            let (stream, group) = (self.keys.of(lane), self.group());
            tracing::warn!(
                stream,
                group,
                total,
                "{count} pending entries were deleted or trimmed by someone else"
            );
        }
    }

    /// Renews leases, or with `hand_back` ends them and undoes their delivery.
    async fn set_leases(&self, receipts: &[Receipt], hand_back: bool) -> Result<(), Fault> {
        for lane in LANES {
            let receipts: Vec<_> = receipts.iter().filter(|receipt| receipt.lane == lane).collect();
            for batch in receipts.chunks(SCRIPT_BATCH) {
                let deleted = self.bus.link.run(&LEASE, 1, |command| {
                    batch.iter().fold(
                        self.identify(command.arg(self.keys.of(lane))),
                        |command, receipt| match hand_back {
                            true => {
                                command.arg(receipt.id).arg(receipt.deliveries.saturating_sub(1))
                            }
                            false => command.arg(receipt.id).arg("renew"),
                        },
                    )
                });
                self.count_deleted(lane, deleted.await?);
            }
        }
        Ok(())
    }

    /// Returns whether the copy was this consumer's to write. See `copy.lua`.
    async fn copy(
        &self,
        receipt: &Receipt,
        target: &str,
        action: &str,
        fields: &Fields,
    ) -> Result<bool, Fault> {
        let original = (receipt.lane, receipt.id);
        let may_repeat = self.unanswered.lock().contains(&original);
        let written = self.bus.link.run(&COPY, 2, |command| {
            self.identify(command.arg(self.keys.of(receipt.lane)).arg(target));
            write_fields(
                command
                    .arg(receipt.id)
                    .arg(receipt.lane == Lane::Retry)
                    .arg(may_repeat)
                    .arg(action),
                fields,
            )
        });
        let written = written.await;
        match written {
            Ok(_) => _ = self.unanswered.lock().remove(&original),
            Err(Fault::NoAnswer(_)) => _ = self.unanswered.lock().insert(original),
            Err(_) => {}
        }
        written
    }

    /// On a cluster the dead letters are on another slot, so no script can reach both streams.
    async fn dead_letter_in_steps(
        &self,
        receipt: &Receipt,
        dead: &str,
        fields: &Fields,
    ) -> Result<()> {
        let original = (receipt.lane, receipt.id);
        if !self.copied.lock().contains(&original) {
            if !self.copy(receipt, self.keys.of(receipt.lane), "check", &Fields::new()).await? {
                return Ok(());
            }
            self.bus
                .link
                .query::<()>(write_fields(redis::cmd("XADD").arg(dead).arg("*"), fields))
                .await?;
            self.copied.lock().insert(original);
        }
        self.ack(std::slice::from_ref(receipt)).await?;
        self.copied.lock().remove(&original);
        Ok(())
    }
}

impl Source for StreamSource {
    type Receipt = Receipt;

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.consume(inbox).await
    }

    async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        let on = |lane| {
            receipts.iter().filter(move |receipt| receipt.lane == lane).map(|receipt| receipt.id)
        };
        if on(Lane::Channel).next().is_some() {
            let mut command = Cmd::with_capacity(3 + receipts.len(), 100 + 20 * receipts.len());
            on(Lane::Channel)
                .fold(command.arg("XACK").arg(&self.keys.stream).arg(self.group()), Cmd::arg);
            self.bus.link.query::<()>(&command).await?;
            self.bus.trim_soon(&self.keys.stream);
        }
        for ids in on(Lane::Retry).collect::<Vec<_>>().chunks(SCRIPT_BATCH) {
            self.bus
                .link
                .run::<()>(&ACK_RETRIES, 1, |it| {
                    it.arg(&self.keys.retry).arg(self.group()).arg(ids)
                })
                .await?;
        }
        Ok(())
    }

    async fn retry(
        &self,
        delivery: &Delivery<Receipt>,
        delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        let fields = self.layout.retry_fields(delivery, headers);
        if delay.is_zero() || self.bus.options.retries != Retries::Delayed {
            self.copy(&delivery.receipt, &self.keys.retry, "add", &fields).await?;
        } else {
            let milliseconds = delay.as_nanos().div_ceil(1_000_000).to_string();
            self.copy(&delivery.receipt, &self.keys.delayed, &milliseconds, &fields).await?;
            self.next_retry.ring_within(delay);
        }
        Ok(())
    }

    async fn reject(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Result<()> {
        let dead = self.bus.options.dead_stream();
        // A consumer of the dead letters themselves would otherwise feed itself for ever.
        let Some(dead) = dead.filter(|dead| *dead != self.keys.stream) else {
            return self.ack(std::slice::from_ref(&delivery.receipt)).await;
        };
        let fields = self.layout.dead_fields(delivery, reason, failures);
        if !self.bus.link.is_sharded() {
            match self.copy(&delivery.receipt, &dead, "add", &fields).await {
                Err(fault) if fault.is_cross_slot() => {}
                copied => return Ok(copied.map(drop)?),
            }
        }
        self.dead_letter_in_steps(&delivery.receipt, &dead, &fields).await
    }

    fn lease(&self) -> Option<Duration> {
        Some(self.bus.options.claim_idle)
    }

    async fn renew(&self, receipts: &[Receipt]) -> Result<()> {
        Ok(self.set_leases(receipts, false).await?)
    }

    async fn release_old(&self, receipts: &[Receipt]) -> Result<()> {
        self.position.lock().handed_back(receipts);
        self.set_leases(receipts, true).await?;
        self.recovery.wanted.notify_one();
        Ok(())
    }

    async fn pause(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        // Redis must see the read's connection close, or it could still hand that read an entry.
        tokio::time::sleep(Duration::from_millis(10)).await;
        self.recovery.connection_lost();
        self.look_for_lost_reads(inbox).await
    }

    async fn read_suspect(&self, inbox: &Inbox<Receipt>) -> Result<bool> {
        Ok(self.claim(Lane::Channel, None, inbox).await?
            || self.claim(Lane::Retry, None, inbox).await?)
    }

    async fn close(&self) -> Result<()> {
        Ok(self.tidy(true).await?)
    }
}
