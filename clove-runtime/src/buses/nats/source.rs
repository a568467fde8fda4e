//! One subscription: its state, and how its verdicts reach JetStream. `consume.rs` has the reading.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use parking_lot::Mutex;

use super::Shared;
use super::declare::Position;
use super::names::{BODY_STREAM, LANES, Lane, Names};
use super::pull::Pull;
use super::store::Body;
use super::timers::Timers;
use super::wire::{self, Stamp};
use crate::adapter::{CrashCap, Delivery, Inbox, Source, Subscription};
use crate::buses::shared::{PendingSetup, envelope};
use crate::{Headers, Result};

pub(super) const ACK: Bytes = Bytes::from_static(b"+ACK");
pub(super) const NAK: Bytes = Bytes::from_static(b"-NAK");
const IN_PROGRESS: Bytes = Bytes::from_static(b"+WPI");

#[derive(Clone)]
pub(super) struct Receipt {
    pub(super) lane: Lane,
    pub(super) ack_subject: Subject,
    pub(super) stamp: Stamp,
    pub(super) body_kept_at: Option<u64>,
}

pub(super) struct ConsumerSource {
    pub(super) bus: Arc<Shared>,
    pub(super) subscription: Subscription,
    pub(super) names: Names,
    pub(super) position: Mutex<Position>,
    /// For the main, retry and delayed lanes.
    pub(super) pulls: [tokio::sync::Mutex<Option<Pull>>; 3],
    /// Held from the boot until the first read.
    pub(super) reserved_inboxes: Mutex<Vec<Subscriber>>,
    pub(super) timers: Timers,
    /// The last sequence that was checked for unreadable headers.
    pub(super) inspected: AtomicU64,
    pub(super) caps: [CrashCap; 2],
    /// After a failure, streams or consumers may be gone.
    pub(super) must_declare: PendingSetup,
}

impl ConsumerSource {
    pub(super) async fn join(bus: Arc<Shared>, subscription: &Subscription) -> Result<Self> {
        let source = Self {
            subscription: *subscription,
            names: Names::new(&bus.options, subscription),
            position: Mutex::default(),
            pulls: Default::default(),
            reserved_inboxes: Mutex::default(),
            timers: Timers::default(),
            inspected: AtomicU64::default(),
            caps: [(); 2].map(|()| CrashCap::new(bus.options.max_deliveries)),
            must_declare: PendingSetup::default(),
            bus,
        };
        source.boot().await?;
        Ok(source)
    }

    /// Writes a copy to `subject`, and once that is confirmed acks the original.
    pub(super) async fn move_to(
        &self,
        subject: &str,
        delivery: &Delivery<Receipt>,
        headers: Headers,
    ) -> Result<()> {
        let Receipt { lane, stamp, ack_subject, body_kept_at } = &delivery.receipt;
        let unique = format!("{subject}/{lane:?}/{}/{}", stamp.sequence, stamp.stored.as_nanos());
        let body = Body { bytes: delivery.message.body().clone(), kept_at: *body_kept_at };
        self.bus
            .write_copy(subject, headers, body, &unique)
            .await
            .inspect_err(|_| self.redeclare_soon())?;
        Ok(self.bus.api.signal(vec![(ack_subject.clone(), ACK)]).await?)
    }

    async fn signal(&self, receipts: &[Receipt], signal: &Bytes) -> Result<()> {
        for lane in LANES {
            let on_lane = receipts.iter().filter(|receipt| receipt.lane == lane);
            self.bus
                .api
                .signal(
                    on_lane.map(|receipt| (receipt.ack_subject.clone(), signal.clone())).collect(),
                )
                .await?;
        }
        Ok(())
    }
}

impl Source for ConsumerSource {
    type Receipt = Receipt;

    async fn read(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.consume(inbox).await
    }

    async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        self.signal(receipts, &ACK).await?;
        for sequence in receipts.iter().filter_map(|receipt| receipt.body_kept_at) {
            self.bus.delete(BODY_STREAM, sequence).await?;
        }
        Ok(())
    }

    /// A NAK cannot carry the count of failures, so a retry is a copy.
    async fn retry(
        &self,
        delivery: &Delivery<Receipt>,
        delay: Duration,
        _headers: &Headers,
    ) -> Result<()> {
        let mut headers = envelope::copy_old(&delivery.message, delivery.message.attempt());
        if delay.is_zero() {
            return self.move_to(&self.names.subject(Lane::Retry), delivery, headers).await;
        }
        headers.insert(wire::DELAY.to_owned(), delay.as_nanos().div_ceil(1_000_000).to_string());
        self.move_to(&self.names.subject(Lane::Delayed), delivery, headers).await
    }

    async fn reject(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Result<()> {
        self.move_to(
            &self.names.dead(),
            delivery,
            envelope::dead_copy(&delivery.message, reason, failures),
        )
        .await
    }

    fn lease(&self) -> Option<Duration> {
        Some(self.position.lock().lease)
    }

    async fn renew(&self, receipts: &[Receipt]) -> Result<()> {
        self.signal(receipts, &IN_PROGRESS).await
    }

    async fn release_old(&self, receipts: &[Receipt]) -> Result<()> {
        self.signal(receipts, &NAK).await?;
        self.caps.iter().for_each(CrashCap::handed_back);
        Ok(())
    }

    async fn pause(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        self.close_pulls(inbox).await
    }

    async fn set_aside(&self, delivery: &Delivery<Receipt>) -> Result<()> {
        let headers = envelope::copy_old(&delivery.message, delivery.message.failures());
        self.move_to(&self.names.subject(Lane::Suspect), delivery, headers).await
    }

    async fn read_suspect(&self, inbox: &Inbox<Receipt>) -> Result<bool> {
        let (mut pull, cap) = (self.pull(Lane::Suspect).await?, &self.caps[0]);
        pull.request(1, Duration::ZERO).await?;
        let Some(delivery) = self.deliveries(Lane::Suspect, pull.receive().await?).await?.pop()
        else {
            return Ok(false);
        };
        let number = delivery.receipt.stamp.delivery;
        cap.try_suspect(delivery, number, inbox);
        Ok(true)
    }
}
