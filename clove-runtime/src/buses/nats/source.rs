//! One subscription: how its verdicts reach JetStream.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::acks::{self, ACK, IN_PROGRESS, NAK};
use super::delivery::{self, Batch, Receipt};
use super::names::{BODY_STREAM, LANES, Lane};
use super::reader::Reader;
use super::topology::Topology;
use super::{error, store, wire};
use crate::adapter::{Delivery, Inbox, LogLimit, PartialAck, Release, Source, Terms};
use crate::buses::shared::envelope;
use crate::{Headers, Result};

pub(super) struct JetStreamSource {
    topology: Arc<Topology>,
    reader: Reader,
    /// Where the connection runs, if that is not among the handlers.
    runtime: Option<Handle>,
    body_deletions: Mutex<JoinSet<()>>,
    log: Arc<LogLimit>,
}

impl JetStreamSource {
    pub(super) async fn new(topology: Topology, runtime: Option<Handle>) -> Result<Self> {
        let topology = Arc::new(topology);
        Ok(Self {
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
        delivery::move_to(&self.topology, &self.topology.names().subject(lane), delivery, headers)
            .await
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
        headers.insert(wire::DELAY.to_owned(), delay.as_nanos().div_ceil(1_000_000).to_string());
        self.copy_to(Lane::Delayed, delivery, &headers).await
    }

    async fn reject(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Result<()> {
        let headers = envelope::dead_copy(&delivery.message, reason, failures);
        delivery::move_to(&self.topology, &self.topology.names().dead(), delivery, headers).await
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
            let pull = self.topology.pull(Lane::Quarantine).await?;
            let messages = pull.take_available(limit).await?;
            let batch = Batch::read(&self.topology, Lane::Quarantine, messages).await;
            let mut outcome = batch.outcome;
            for delivery in &batch.without_body {
                outcome = outcome.and(self.reject(delivery, delivery::BODY_DELETED, 0).await);
            }
            if !batch.deliveries.is_empty() {
                return Ok(batch.deliveries);
            }
            outcome?;
            if batch.without_body.is_empty() {
                return Ok(Vec::new());
            }
        }
    }

    async fn close(&self) -> Result<()> {
        let deletions = std::mem::take(&mut *self.body_deletions.lock());
        let (closed, _) = tokio::join!(self.reader.close(), deletions.join_all());
        closed
    }
}
