//! One subscription: how its verdicts reach JetStream.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::acks::{self, ACK, IN_PROGRESS, NAK};
use super::delivery::{self, Batch, Receipt};
use super::names::{BODY_STREAM, LANES, Lane};
use super::order::Progress;
use super::pull::Received;
use super::reader::Reader;
use super::state::Lock;
use super::topology::Topology;
use super::{error, store, wire};
use crate::adapter::{Delivery, Inbox, LogLimit, PartialAck, Release, Source, Terms};
use crate::buses::shared::envelope;
use crate::{Headers, Result};

pub(super) struct JetStreamSource {
    topology: Arc<Topology>,
    reader: Reader,
    lock: tokio::sync::Mutex<Lock>,
    lock_lease: Duration,
    has_turn: AtomicBool,
    /// In the quarantine, if the subscription is ordered.
    quarantine_order: Progress,
    /// Where the connection runs, if that is not among the handlers.
    runtime: Option<Handle>,
    body_deletions: Mutex<JoinSet<()>>,
    log: Arc<LogLimit>,
}

impl JetStreamSource {
    pub(super) async fn new(topology: Topology, runtime: Option<Handle>) -> Result<Self> {
        let topology = Arc::new(topology);
        let lock = Lock::new(Arc::clone(&topology));
        Ok(Self {
            lock_lease: lock.lease(),
            lock: lock.into(),
            has_turn: AtomicBool::new(false),
            quarantine_order: Progress::default(),
            reader: Reader::new(Arc::clone(&topology)).await?,
            topology,
            runtime,
            body_deletions: Mutex::default(),
            log: Arc::default(),
        })
    }

    async fn copy_to(
        &self,
        lane: Lane,
        delivery: &Delivery<Receipt>,
        headers: &Headers,
    ) -> Result<()> {
        let headers = envelope::copy(&delivery.message, headers);
        delivery::move_to(
            &self.topology,
            &self.topology.names().subject(lane),
            delivery,
            headers,
        )
        .await
    }

    async fn pull_quarantine(&self, limit: usize) -> Result<Vec<Received>> {
        let order = self
            .topology
            .subscription()
            .ordered
            .then_some(&self.quarantine_order);
        if let Some(order) = order
            && order.is_new_turn()
        {
            order.recover_quarantine(&self.topology).await?;
        }
        let mut pull = self.topology.pull(Lane::Quarantine).await?;
        let mut messages = Vec::new();
        let pulled = pull.take_available(limit, &mut messages).await;
        messages.extend(pull.close().await);
        if messages.is_empty() {
            pulled?;
        }
        match order {
            Some(order) if messages.is_empty() => {
                order.check_complete(&self.topology.info(Lane::Quarantine).await?)?
            }
            Some(order) => order.advance(&messages)?,
            None => {}
        }
        Ok(messages)
    }

    /// Each lane has a consumer of its own, which can fail alone.
    async fn send_acks(&self, receipts: &[Receipt], kind: Bytes) -> Result<()> {
        let mut failed = Vec::new();
        let mut cause = None;
        for lane in LANES {
            let on_lane = receipts.iter().filter(|receipt| receipt.lane == lane);
            let subjects = on_lane.map(|receipt| receipt.ack_subject.clone()).collect();
            if let Err(error) = acks::send_all(self.topology.api(), subjects, kind.clone()).await {
                failed.extend((0..receipts.len()).filter(|&at| receipts[at].lane == lane));
                cause = Some(error);
            } else if kind == ACK {
                let on_lane = receipts.iter().filter(|receipt| receipt.lane == lane);
                for sequence in on_lane.filter_map(|receipt| receipt.body_kept_at) {
                    self.delete_body(sequence);
                }
            }
        }
        match cause {
            None => Ok(()),
            Some(cause) if kind != ACK || failed.len() == receipts.len() => Err(cause),
            Some(cause) => Err(PartialAck::new(failed, error::to_broker_error(cause)).into()),
        }
    }

    /// In the background: a body that is left behind only takes space, so no ack waits for this.
    fn delete_body(&self, sequence: u64) {
        let api = self.topology.api().clone();
        let log = Arc::clone(&self.log);
        let mut deletions = self.body_deletions.lock();
        while deletions.try_join_next().is_some() {}
        deletions.spawn(async move {
            if let Err(error) = store::delete(&api, BODY_STREAM, sequence).await
                && let Some(suppressed) = log.admit()
            {
                tracing::warn!(
                    sequence,
                    suppressed,
                    "a handled message's body could not be deleted from {BODY_STREAM}: {error}"
                );
            }
        });
    }
}

impl Source for JetStreamSource {
    type Receipt = Receipt;

    fn terms(&self) -> Terms {
        let terms = Terms::default()
            .lease(self.topology.lease())
            .lock_lease(self.lock_lease)
            .release(Release::Counted)
            .max_deliveries(self.topology.options().max_deliveries);
        match &self.runtime {
            Some(runtime) => terms.runtime(runtime.clone()),
            None => terms,
        }
    }

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.reader.run(inbox).await
    }

    async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        self.send_acks(receipts, ACK).await
    }

    /// A NAK cannot carry the count of failures, so a retry is a copy.
    async fn retry(
        &self,
        delivery: &Delivery<Receipt>,
        delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        if delay.is_zero() {
            return self.copy_to(Lane::Retry, delivery, headers).await;
        }
        let mut headers = headers.clone();
        headers.insert(wire::DELAY.to_owned(), wire::write_millis(delay));
        if delivery.receipt.is_postponed {
            let due = delivery.receipt.metadata.stored + delay;
            headers.insert(wire::DUE.to_owned(), wire::write_millis(due));
        }
        self.copy_to(Lane::Delayed, delivery, &headers).await
    }

    async fn reject(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Result<()> {
        let headers = envelope::dead_copy(&delivery.message, reason, failures);
        delivery::move_to(
            &self.topology,
            &self.topology.names().dead(),
            delivery,
            headers,
        )
        .await
    }

    async fn renew(&self, receipts: &[Receipt]) -> Result<()> {
        self.send_acks(receipts, IN_PROGRESS).await
    }

    async fn release(&self, deliveries: &[Delivery<Receipt>]) -> Result<()> {
        let receipts: Vec<_> = deliveries.iter().map(|it| it.receipt.clone()).collect();
        self.send_acks(&receipts, NAK).await
    }

    async fn quarantine(&self, delivery: &Delivery<Receipt>, headers: &Headers) -> Result<()> {
        self.copy_to(Lane::Quarantine, delivery, headers).await
    }

    async fn read_quarantine(&self, limit: usize) -> Result<Vec<Delivery<Receipt>>> {
        loop {
            let messages = self.pull_quarantine(limit).await?;
            let batch = Batch::read(&self.topology, Lane::Quarantine, messages).await;
            let mut outcome = batch.outcome;
            for delivery in &batch.without_body {
                outcome = outcome.and(self.reject(delivery, delivery::BODY_DELETED, 0).await);
            }
            if outcome.is_err() && self.topology.subscription().ordered {
                self.quarantine_order.mark_broken();
            } else if !batch.deliveries.is_empty() {
                return Ok(batch.deliveries);
            }
            outcome?;
            if batch.without_body.is_empty() {
                return Ok(Vec::new());
            }
        }
    }

    async fn lock(&self) -> Result<bool> {
        let mut lock = self.lock.lock().await;
        let Some(sequence) = lock.available().await? else {
            return Ok(false);
        };
        if self.has_turn.load(Relaxed) {
            // Only a new turn can restore the order.
            return Ok(!self.quarantine_order.is_broken() && lock.take(sequence).await?);
        }
        // An open pull would take messages out of turn. It is the last holder's, or that of a
        // replica that is not ordered.
        let must_wait = self.topology.subscription().ordered
            && self.topology.info(Lane::Main).await?.num_waiting > 0;
        if must_wait || !lock.take(sequence).await? {
            return Ok(false);
        }
        self.reader.begin_turn();
        self.quarantine_order.begin_turn();
        self.has_turn.store(true, Relaxed);
        Ok(true)
    }

    async fn unlock(&self) -> Result<()> {
        self.has_turn.store(false, Relaxed);
        self.lock.lock().await.release().await
    }

    async fn close(&self) -> Result<()> {
        let deletions = std::mem::take(&mut *self.body_deletions.lock());
        let (closed, _) = tokio::join!(self.reader.close(), deletions.join_all());
        closed
    }
}
