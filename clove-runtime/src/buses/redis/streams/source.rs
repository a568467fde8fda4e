//! One subscription, as the engine sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::delayed::Delayed;
use super::entry::Receipt;
use super::group::Group;
use super::keys::Lane;
use super::lock::Lock;
use super::pending::Pending;
use super::reader::{MAX_COUNT, Reader};
use super::settle::{Destination, Settler};
use super::{Shared, ordered, tally, unordered};
use crate::adapter::{Delivery, Demand, Inbox, Release, Source, Subscription, Terms};
use crate::buses::redis::error::ErrorCode;
use crate::buses::redis::link::advise_on_maxclients;
use crate::buses::redis::server::Connection;
use crate::buses::shared::with_timeout;
use crate::{BrokerError, Headers, Result, Retries};

pub(super) struct StreamSource {
    bus: Arc<Shared>,
    group: Arc<Group>,
    lock: Arc<Lock>,
    pending: Pending,
    settler: Settler,
    delayed: Delayed,
    /// The connection that `join` made, until the first read takes it.
    first_connection: Mutex<Option<Connection>>,
    /// Redis refused the last read, so only one that works shows that the subscription is well.
    was_refused: AtomicBool,
    /// Fails `read`, which ends the turn sooner than the next renewal would.
    lock_lost: Notify,
}

impl StreamSource {
    pub(super) async fn join(bus: Arc<Shared>, subscription: &Subscription) -> Result<Self> {
        let group = Arc::new(Group::new(Arc::clone(&bus), subscription));
        let connection = connect_and_probe(&group)
            .await
            .map_err(advise_on_maxclients)?;
        group.create().await?;
        let lock = Arc::new(Lock::new(Arc::clone(&group)));
        Ok(Self {
            pending: Pending::new(Arc::clone(&group), Arc::clone(&lock)),
            lock,
            settler: Settler::new(Arc::clone(&group)),
            delayed: Delayed::default(),
            first_connection: Mutex::new(Some(connection)),
            was_refused: AtomicBool::new(false),
            lock_lost: Notify::new(),
            bus,
            group,
        })
    }

    /// Runs until something fails.
    async fn consume(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let first = self.first_connection.lock().take();
        let connection = match first {
            Some(connection) => connection,
            None => self.group.connect_for_reads().await?,
        };
        let address = connection.address().cloned();
        self.group.restore(&inbox.held()).await?;
        let claimable = Notify::new();
        self.scan(inbox, &claimable).await?;
        if !self.was_refused.load(Ordering::Relaxed) {
            inbox.connected();
        }
        let reader = Reader {
            group: &self.group,
            pending: &self.pending,
            inbox,
            claimable: &claimable,
            on_reply: &|| self.report_recovery(inbox),
            connection: Some(connection),
        };
        let reading = async {
            if self.group.is_ordered() {
                ordered::read(reader).await
            } else {
                unordered::read(reader).await
            }
        };
        tokio::select! {
            biased;
            failure = reading => Ok(failure?),
            failure = self.delayed.keep_promoting(&self.group, inbox) => Ok(failure?),
            () = self.lock_lost.notified() => {
                Err(BrokerError::refused("this replica has lost the subscription's lock").into())
            }
            failure = self.keep_scanning(inbox, &claimable) => failure,
            failure = self.group.link().server().replaced(address.as_ref()) => Err(failure.into()),
        }
    }

    fn report_recovery(&self, inbox: &Inbox<Receipt>) {
        if self.was_refused.swap(false, Ordering::Relaxed) {
            inbox.connected();
        }
    }

    /// Runs until the connection fails. It is what notices that while nothing is being read.
    async fn keep_scanning(&self, inbox: &Inbox<Receipt>, claimable: &Notify) -> Result<()> {
        let options = &self.bus.options;
        let mut tidied = Instant::now();
        let mut _reported = None;
        loop {
            sleep(options.scan_interval()).await;
            self.scan(inbox, claimable).await?;
            // No read will show it, on standby or in a pause.
            if inbox.demand() == Demand::Paused {
                self.report_recovery(inbox);
            }
            if tidied.elapsed() < options.sweep_interval {
                continue;
            }
            tidied = Instant::now();
            _reported = match self.group.tidy().await {
                Ok(()) => None,
                Err(error) if error.code().is_some() => Some(inbox.report(&format!(
                    "old consumer names could not be removed, and will be tried again: {error}"
                ))),
                Err(error) => return Err(error.into()),
            };
            self.bus.trim_soon(&self.group.keys().stream);
            if let Some(dead) = options.dead_stream() {
                tally::advance(self.group.link(), &dead).await;
            }
        }
    }

    async fn scan(&self, inbox: &Inbox<Receipt>, claimable: &Notify) -> Result<()> {
        let patience = (self.bus.options.block_timeout * 2).max(Duration::from_secs(1));
        let found = with_timeout(patience, self.group.scan()).await?;
        inbox.set_paused(found.is_paused);
        if found.has_claimable {
            claimable.notify_one();
        }
        if found.has_quarantined || self.pending.must_read_quarantine_again() {
            inbox.check_quarantine();
        }
        Ok(())
    }
}

/// A server at its limit accepts a connection and then closes it, so only a reply proves one.
async fn connect_and_probe(group: &Group) -> Result<Connection> {
    let mut probe = redis::cmd("EXISTS");
    probe.arg(&group.keys().stream);
    group.link().query::<()>(&probe).await?;
    let connection = group.connect_for_reads().await?;
    with_timeout(group.link().timeout(), connection.send(&probe)).await?;
    Ok(connection)
}

impl Source for StreamSource {
    type Receipt = Receipt;

    fn terms(&self) -> Terms {
        Terms::default()
            .lease(self.bus.options.claim_idle)
            .lock_lease(self.bus.options.claim_idle)
            .release(Release::Free)
            .max_deliveries(self.bus.options.max_deliveries)
            .runtime(self.bus.link.server().io().handle().clone())
    }

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let Err(error) = self.consume(inbox).await else {
            return Ok(());
        };
        let was_refused = error.find().and_then(BrokerError::code).is_some();
        self.was_refused.store(was_refused, Ordering::Relaxed);
        // Whatever stopped one connection has probably stopped the others.
        self.bus.disconnect();
        Err(error)
    }

    async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        self.settler.ack(receipts).await
    }

    async fn retry(
        &self,
        delivery: &Delivery<Receipt>,
        delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        let fields = self.group.layout().copy_fields(delivery, headers);
        if let Some(delay) = delivery.receipt.delay() {
            // No handler has run: an entry with a delay is always postponed first.
            self.settler
                .move_to(&delivery.receipt, Destination::Postponed(delay), &fields)
                .await?;
            // Only Redis knows how much of the delay is left.
            self.delayed.promote_within(Duration::ZERO);
        } else if delay.is_zero() || self.bus.options.retries != Retries::Delayed {
            let retry = Destination::Stream(self.group.keys().of(Lane::Retry));
            self.settler
                .move_to(&delivery.receipt, retry, &fields)
                .await?;
        } else {
            self.settler
                .move_to(&delivery.receipt, Destination::Delayed(delay), &fields)
                .await?;
            self.delayed.promote_within(delay);
        }
        Ok(())
    }

    async fn reject(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Result<()> {
        match self.bus.options.dead_stream() {
            // A consumer of the dead letters themselves would otherwise feed itself for ever.
            Some(dead) if dead != self.group.keys().stream => {
                let fields = self.group.layout().dead_fields(delivery, reason, failures);
                self.settler
                    .dead_letter(&delivery.receipt, &dead, &fields)
                    .await
            }
            _ => self.ack(std::slice::from_ref(&delivery.receipt)).await,
        }
    }

    async fn renew(&self, receipts: &[Receipt]) -> Result<()> {
        Ok(self.pending.renew(receipts).await?)
    }

    async fn release(&self, deliveries: &[Delivery<Receipt>]) -> Result<()> {
        let receipts: Vec<_> = deliveries.iter().map(|it| it.receipt.clone()).collect();
        Ok(self.pending.release(&receipts).await?)
    }

    async fn quarantine(&self, delivery: &Delivery<Receipt>, headers: &Headers) -> Result<()> {
        let fields = self.group.layout().copy_fields(delivery, headers);
        let quarantine = Destination::Stream(self.group.keys().of(Lane::Quarantine));
        self.settler
            .move_to(&delivery.receipt, quarantine, &fields)
            .await?;
        Ok(())
    }

    async fn read_quarantine(&self, limit: usize) -> Result<Vec<Delivery<Receipt>>> {
        let read = self.pending.read_quarantine(limit.min(MAX_COUNT)).await;
        if read
            .as_ref()
            .is_err_and(|error| error.code() == Some("LOCKLOST"))
        {
            self.lock_lost.notify_waiters();
        }
        Ok(read?)
    }

    async fn lock(&self) -> Result<bool> {
        Ok(self.lock.take_or_renew().await?)
    }

    async fn unlock(&self) -> Result<()> {
        Ok(self.lock.free().await?)
    }

    async fn close(&self) -> Result<()> {
        Ok(self.group.leave().await?)
    }
}
