//! Pulls from one consumer.

use std::time::Duration;

use async_nats::{Message, StatusCode, Subject, Subscriber};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, timeout, timeout_at};

use super::acks::Metadata;
use super::api::Api;
use super::consumers::ConsumerInfo;
use super::{error, settings, wire};
use crate::buses::shared::with_timeout;
use crate::{BrokerError, Headers, Result};

const MAX_BATCH: usize = 512;
/// For one request. The server cuts off a connection that has 64 MiB waiting for it.
const MAX_BYTES: usize = 4 * 1024 * 1024;
/// The most that a delivery's subjects add to its size.
const SUBJECT_BYTES: usize = 4096;
/// On the status that ends a request: how many of its messages and bytes never came.
const UNSENT: &str = "Nats-Pending-Messages";
const UNSENT_BYTES: &str = "Nats-Pending-Bytes";
const FORGET_TIMEOUT: Duration = Duration::from_secs(1);

/// What an operator has limited a consumer's requests to.
#[derive(Clone, Copy, Default)]
pub(super) struct PullLimits {
    batch: Option<usize>,
    bytes: Option<usize>,
    wait: Option<Duration>,
}

impl PullLimits {
    pub(super) fn of(consumer: &ConsumerInfo) -> Self {
        let limit = |name: &str| settings::limit(&consumer.config[name]);
        Self {
            batch: limit("max_batch").map(|batch| batch as usize),
            bytes: limit("max_bytes").map(|bytes| bytes as usize),
            wait: limit("max_expires").map(Duration::from_nanos),
        }
    }
}

/// A message from a consumer.
pub(super) struct Received {
    pub(super) subject: Subject,
    pub(super) ack_subject: Subject,
    pub(super) metadata: Metadata,
    pub(super) headers: Headers,
    pub(super) body: Bytes,
}

impl Received {
    /// `None` for anything but a delivery.
    fn new(message: Message) -> Option<Self> {
        Some(Self {
            metadata: Metadata::parse(message.reply.as_ref()?)?,
            subject: message.subject,
            ack_subject: message.reply?,
            headers: wire::decode(message.headers.as_ref()),
            body: message.payload,
        })
    }
}

pub(super) struct Pull {
    api: Api,
    /// `<stream>.<consumer>`
    consumer: String,
    request_subject: String,
    reply_subject: String,
    replies: Subscriber,
    limits: PullLimits,
    max_bytes: usize,
    /// The largest recent message, once one has come.
    message_size: Option<usize>,
    /// How many more messages the open requests may bring.
    requested: usize,
    latest_batch: usize,
    /// When they must all have ended.
    deadline: Instant,
}

impl Pull {
    pub(super) async fn new(api: &Api, consumer: String, limits: PullLimits) -> Result<Self> {
        let client = api.client();
        let reply_subject = client.new_inbox();
        let largest_message = client.max_payload() + SUBJECT_BYTES;
        let subscribing = client.subscribe(reply_subject.clone()).map_err(error::client_closed);
        let replies = with_timeout(api.timeout(), subscribing).await?;
        Ok(Self {
            api: api.clone(),
            request_subject: api.subject(&format!("CONSUMER.MSG.NEXT.{consumer}")),
            consumer,
            reply_subject,
            replies,
            limits,
            max_bytes: MAX_BYTES.max(largest_message).min(limits.bytes.unwrap_or(usize::MAX)),
            message_size: None,
            requested: 0,
            latest_batch: 0,
            deadline: Instant::now(),
        })
    }

    /// After a `close`. It remembers how large the messages are.
    pub(super) async fn reopen(&mut self) -> Result<()> {
        let fresh = Self::new(&self.api, self.consumer.clone(), self.limits).await?;
        *self = Self { message_size: self.message_size, ..fresh };
        Ok(())
    }

    pub(super) fn requested(&self) -> usize {
        self.requested
    }

    /// A second request keeps the server busy while the first is read. A consumer takes only so many.
    pub(super) fn may_request(&self) -> bool {
        self.requested <= self.latest_batch
    }

    /// Requests up to `count` messages, for as long as `wait`.
    pub(super) async fn request(&mut self, count: usize, wait: Duration) -> Result<()> {
        // The count should end a request, and not the bytes: when a redelivery does not fit, early
        // releases of NATS 2.9 hold it back for `ack_wait`, and repeat another message.
        let largest = self.api.client().max_payload() + SUBJECT_BYTES;
        let fitting = (self.max_bytes / self.message_size.unwrap_or(largest)).max(1);
        let batch = count.min(fitting).min(self.limits.batch.unwrap_or(MAX_BATCH)).min(MAX_BATCH);
        let wait = wait.min(self.limits.wait.unwrap_or(wait));
        let request = json!({
            "batch": batch, "max_bytes": self.max_bytes,
            "expires": wait.as_nanos() as u64, "no_wait": wait.is_zero(),
        })
        .to_string();
        let sending = self.api.client().publish_with_reply(
            self.request_subject.clone(),
            self.reply_subject.clone(),
            request.into(),
        );
        with_timeout(self.api.timeout(), sending.map_err(error::client_closed)).await?;
        self.requested += batch;
        self.latest_batch = batch;
        self.deadline = Instant::now() + wait + self.api.timeout();
        Ok(())
    }

    /// Waits for a message or for the end of a request, and returns all that have come. Safe to cancel.
    pub(super) async fn receive(&mut self) -> Result<Vec<Received>> {
        let mut next = match self.requested {
            0 => self.replies.next().await,
            _ => timeout_at(self.deadline, self.replies.next())
                .await
                .map_err(|_| BrokerError::unknown("NATS did not answer a pull in time"))?,
        };
        let mut messages = Vec::new();
        loop {
            let message =
                next.ok_or_else(|| BrokerError::not_sent("the connection to NATS is closed"))?;
            if message.reply.is_none() {
                return self.ended(&message, messages);
            }
            self.requested = self.requested.saturating_sub(1);
            if messages.is_empty() {
                self.message_size = self.message_size.map(|size| size / 2);
            }
            self.message_size = self.message_size.max(Some(message.length + SUBJECT_BYTES));
            let unknown_form =
                || error::invalid("JetStream sent an ack subject of an unknown form");
            messages.push(Received::new(message).ok_or_else(unknown_form)?);
            next = self.replies.next().now_or_never().flatten();
            if next.is_none() {
                return Ok(messages);
            }
        }
    }

    /// An error would lose `messages`, so with any it is left for the next request to find.
    fn ended(&mut self, status: &Message, messages: Vec<Received>) -> Result<Vec<Received>> {
        let number = |name| status.headers.as_ref()?.get(name)?.as_str().parse::<usize>().ok();
        self.requested = number(UNSENT).map_or(0, |unsent| self.requested.saturating_sub(unsent));
        let cause = status.description.as_deref().unwrap_or("the consumer is gone");
        // These statuses share the code 409, and differ only in their description.
        let is_full = cause == "Message Size Exceeds MaxBytes";
        // Not even one message fitted, as when it was stored under a higher `max_payload`.
        if is_full && number(UNSENT_BYTES) == Some(self.max_bytes) {
            self.max_bytes *= 2;
        }
        let is_over = matches!(status.status, Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND));
        if is_over || is_full || cause == "Batch Completed" {
            return Ok(messages);
        }
        self.requested = 0;
        if !messages.is_empty() {
            return Ok(messages);
        }
        Err(BrokerError::refused(format_args!("JetStream ended a pull: {cause}")).into())
    }

    /// Takes up to `limit` messages that the consumer has now, and waits for no more.
    pub(super) async fn take_available(mut self, limit: usize) -> Result<Vec<Received>> {
        let mut messages = Vec::new();
        let taking = async {
            while messages.len() < limit {
                let before = messages.len();
                self.request(limit - before, Duration::ZERO).await?;
                while self.requested > 0 {
                    messages.extend(self.receive().await?);
                }
                if messages.len() == before {
                    break;
                }
            }
            Ok(())
        };
        let taken: Result<()> = taking.await;
        messages.extend(self.close().await);
        if messages.is_empty() {
            taken?;
        }
        Ok(messages)
    }

    /// Ends the open requests, and returns what they had been sent.
    pub(super) async fn close(&mut self) -> Vec<Received> {
        let is_connected = self.api.check_connected().is_ok();
        let limit = if is_connected { self.api.timeout() } else { Duration::ZERO };
        let mut messages = Vec::new();
        let draining = async {
            let _ = self.replies.drain().await;
            while let Some(message) = self.replies.next().await {
                messages.extend(Received::new(message));
            }
        };
        if timeout(limit, draining).await.is_ok() && is_connected && self.requested > 0 {
            // This makes the server forget the requests. Otherwise NATS 2.9 offers them the next NAKed
            // message, which then waits out `ack_wait`, and repeats another. A consumer that has no
            // leader does not answer, and has no request to forget.
            let operation = format!("CONSUMER.INFO.{}", self.consumer);
            let _ = timeout(FORGET_TIMEOUT, self.api.call::<IgnoredAny>(&operation, None)).await;
        }
        messages
    }
}
