//! Turns what a consumer sends into deliveries, and moves a delivery to another subject.

use std::time::{Duration, SystemTime};

use async_nats::Subject;
use bytes::Bytes;

use super::acks::{self, ACK, Metadata};
use super::names::Lane;
use super::pull::Received;
use super::store::{self, Body};
use super::topology::Topology;
use super::wire;
use crate::adapter::Delivery;
use crate::buses::shared::envelope;
use crate::{Headers, Message, Result};

pub(super) const BODY_DELETED: &str = "The message's body was deleted from the stream CLOVE-BODIES";

#[derive(Clone)]
pub(super) struct Receipt {
    pub(super) lane: Lane,
    pub(super) ack_subject: Subject,
    pub(super) metadata: Metadata,
    pub(super) body_kept_at: Option<u64>,
    /// A delayed publish, on its way from the main lane to the delayed one.
    pub(super) is_postponed: bool,
}

/// Messages that arrived together on one lane.
pub(super) struct Batch {
    pub(super) deliveries: Vec<Delivery<Receipt>>,
    /// Delayed publishes, each with its whole delay.
    pub(super) delayed: Vec<(Delivery<Receipt>, Duration)>,
    /// Copies whose kept body has been deleted.
    pub(super) without_body: Vec<Delivery<Receipt>>,
    /// An error if a kept body could not be fetched. Its copy has gone back to the consumer.
    pub(super) outcome: Result<()>,
}

impl Batch {
    pub(super) async fn read(topology: &Topology, lane: Lane, messages: Vec<Received>) -> Self {
        let deliveries = Vec::with_capacity(messages.len());
        let mut batch = Self {
            deliveries,
            delayed: Vec::new(),
            without_body: Vec::new(),
            outcome: Ok(()),
        };
        let mut unread = Vec::new();
        for Received {
            subject,
            ack_subject,
            metadata,
            headers,
            body,
        } in messages
        {
            let mut receipt = Receipt {
                lane,
                ack_subject,
                metadata,
                body_kept_at: None,
                is_postponed: false,
            };
            if lane == Lane::Main {
                let delay = wire::delay(&headers);
                receipt.is_postponed = delay.is_some();
                let message = original(topology, &subject, metadata, body, headers);
                match delay {
                    Some(delay) => batch.delayed.push((Delivery { message, receipt }, delay)),
                    None => batch.deliveries.push(Delivery { message, receipt }),
                }
                continue;
            }
            receipt.body_kept_at = wire::kept_at(&headers);
            // Each further try could take a whole timeout, while the others' leases run out.
            if receipt.body_kept_at.is_some() && batch.outcome.is_err() {
                unread.push(receipt.ack_subject);
                continue;
            }
            match Body::of_copy(topology.api(), &headers, body).await {
                Ok(body) => {
                    let message = Message::new(topology.subscription(), body.bytes)
                        .with_delivery_count(metadata.deliveries);
                    batch.add(envelope::restore(message, headers, true), receipt);
                }
                Err(error) => {
                    batch.outcome = Err(error);
                    unread.push(receipt.ack_subject);
                }
            }
        }
        // The delay lets other messages past. If this fails, they come back after `ack_wait`.
        let nak = acks::delayed_nak(topology.api().timeout());
        let _ = acks::send_all(topology.api(), unread, nak).await;
        batch
    }

    fn add(&mut self, message: Message, receipt: Receipt) {
        if receipt.body_kept_at.is_some() && message.body().is_empty() {
            self.without_body.push(Delivery { message, receipt });
        } else {
            self.deliveries.push(Delivery { message, receipt });
        }
    }
}

/// A message from the channel's own stream.
pub(super) fn original(
    topology: &Topology,
    subject: &str,
    metadata: Metadata,
    body: Bytes,
    headers: Headers,
) -> Message {
    // To the millisecond, as a copy carries it.
    let stored = metadata.stored.as_millis() as u64;
    // With the time, an id is not used again when a stream is made again.
    let id = smol_str::format_smolstr!("{stored}-{}", metadata.sequence);
    let message = Message::new(topology.subscription(), body)
        .with_channel(
            subject
                .strip_prefix(&topology.options().prefix)
                .unwrap_or(subject),
        )
        .with_id(Some(&id))
        .with_timestamp(Some(SystemTime::UNIX_EPOCH + Duration::from_millis(stored)))
        .with_delivery_count(metadata.deliveries);
    if headers.is_empty() {
        message
    } else {
        envelope::restore(message, headers, false)
    }
}

/// Writes a copy to `subject`, and once that is confirmed acks the original.
pub(super) async fn move_to(
    topology: &Topology,
    subject: &str,
    delivery: &Delivery<Receipt>,
    headers: Headers,
) -> Result<()> {
    let Receipt {
        lane,
        metadata,
        ack_subject,
        body_kept_at,
        ..
    } = &delivery.receipt;
    let body = Body {
        bytes: delivery.message.body().clone(),
        kept_at: *body_kept_at,
    };
    let id = copy_id(subject, *lane, *metadata);
    if let Err(error) = store::copy(topology.api(), subject, headers, &body, &id).await {
        topology.redeclare_soon();
        return Err(error);
    }
    acks::send_all(topology.api(), vec![ack_subject.clone()], ACK).await
}

/// The same for every attempt to copy one stored message to `subject`.
pub(super) fn copy_id(subject: &str, from: Lane, metadata: Metadata) -> String {
    format!(
        "{subject}/{from:?}/{}/{}",
        metadata.sequence,
        metadata.stored.as_nanos()
    )
}
