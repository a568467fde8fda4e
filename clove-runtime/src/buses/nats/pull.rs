//! Pulls from one consumer.

use std::time::Duration;

use async_nats::{Message, StatusCode, Subject, Subscriber};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, timeout, timeout_at};

use super::acks::{self, IN_PROGRESS, Metadata};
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
/// A request cannot be cancelled. Unsubscribing from one that is being served can drop a message until
/// its `ack_wait`, and makes NATS 2.9 repeat one. So while messages flow, requests last only this long,
/// and are left to end by themselves.
const SHORT_WAIT: Duration = Duration::from_millis(100);
/// With no message for this long, requests last longer, to spare the server.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// How long after a request has expired the server is asked about it.
const GRACE: Duration = Duration::from_millis(25);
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
    /// When the last of them expires.
    expires_at: Instant,
    /// When the latest request should have ended.
    overdue_at: Instant,
    /// When the first request was made, or the latest message came.
    active_at: Option<Instant>,
}

impl Pull {
    pub(super) async fn new(api: &Api, consumer: String, limits: PullLimits) -> Result<Self> {
        let client = api.client();
        let reply_subject = client.new_inbox();
        let largest_message = client.max_payload() + SUBJECT_BYTES;
        let subscribing = client
            .subscribe(reply_subject.clone())
            .map_err(error::client_closed);
        let replies = with_timeout(api.timeout(), subscribing).await?;
        Ok(Self {
            api: api.clone(),
            request_subject: api.subject(&format!("CONSUMER.MSG.NEXT.{consumer}")),
            consumer,
            reply_subject,
            replies,
            limits,
            max_bytes: MAX_BYTES
                .max(largest_message)
                .min(limits.bytes.unwrap_or(usize::MAX)),
            message_size: None,
            requested: 0,
            latest_batch: 0,
            expires_at: Instant::now(),
            overdue_at: Instant::now(),
            active_at: None,
        })
    }

    /// After a `close`. It remembers how large the messages are.
    pub(super) async fn reopen(&mut self) -> Result<()> {
        let fresh = Self::new(&self.api, self.consumer.clone(), self.limits).await?;
        *self = Self {
            message_size: self.message_size,
            ..fresh
        };
        Ok(())
    }

    pub(super) fn requested(&self) -> usize {
        self.requested
    }

    /// A second request keeps the server busy while the first is read. A consumer takes only so many.
    pub(super) fn may_request(&self) -> bool {
        self.requested <= self.latest_batch
    }

    /// How long a request should wait, for a reader that may have to stop at any time.
    pub(super) fn suitable_wait(&mut self) -> Duration {
        let is_idle = self.active_at.get_or_insert_with(Instant::now).elapsed() > IDLE_AFTER;
        if is_idle {
            self.api.timeout()
        } else {
            SHORT_WAIT
        }
    }

    /// Requests up to `count` messages, for as long as `wait`.
    pub(super) async fn request(&mut self, count: usize, wait: Duration) -> Result<()> {
        // The count should end a request, and not the bytes: when a redelivery does not fit, early
        // releases of NATS 2.9 hold it back for `ack_wait`, and repeat another message.
        let largest = self.api.client().max_payload() + SUBJECT_BYTES;
        let fitting = (self.max_bytes / self.message_size.unwrap_or(largest)).max(1);
        let batch = count
            .min(fitting)
            .min(self.limits.batch.unwrap_or(MAX_BATCH))
            .min(MAX_BATCH);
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
        self.expires_at = self.expires_at.max(Instant::now() + wait);
        let allowed = if wait.is_zero() {
            self.api.timeout()
        } else {
            wait + GRACE
        };
        self.overdue_at = Instant::now() + allowed;
        Ok(())
    }

    /// Waits for a message or for the end of a request, and returns all that have come. Safe to cancel.
    pub(super) async fn receive(&mut self) -> Result<Vec<Received>> {
        let Some(mut message) = self.next_reply().await? else {
            self.requested = 0;
            return Ok(Vec::new());
        };
        let mut messages = Vec::new();
        loop {
            if message.reply.is_none() {
                return self.ended(&message, messages);
            }
            self.requested = self.requested.saturating_sub(1);
            if messages.is_empty() {
                self.active_at = Some(Instant::now());
                self.message_size = self.message_size.map(|size| size / 2);
            }
            self.message_size = self.message_size.max(Some(message.length + SUBJECT_BYTES));
            let unknown_form =
                || error::invalid("JetStream sent an ack subject of an unknown form");
            messages.push(Received::new(message).ok_or_else(unknown_form)?);
            let Some(ready) = self.ready_reply() else {
                return Ok(messages);
            };
            message = ready;
        }
    }

    /// `None` if the open requests have ended with no status, as on NATS 2.9 when a message arrives
    /// just as one expires.
    async fn next_reply(&mut self) -> Result<Option<Message>> {
        let reply = match self.requested {
            0 => Ok(self.replies.next().await),
            _ => timeout_at(self.overdue_at, self.replies.next()).await,
        };
        match reply {
            Ok(Some(message)) => Ok(Some(message)),
            Ok(None) => Err(BrokerError::not_sent("the connection to NATS is closed").into()),
            Err(_) => {
                self.flush().await?;
                Ok(self.ready_reply())
            }
        }
    }

    fn ready_reply(&mut self) -> Option<Message> {
        self.replies.next().now_or_never().flatten()
    }

    /// Waits until all that the consumer has sent so far is here. Its answer to an ack, even one for no
    /// message, takes the same way as its deliveries.
    async fn flush(&self) -> Result<()> {
        let subject = format!("$JS.ACK.{}.1.{}.0.0.0", self.consumer, i64::MAX).into();
        acks::send_all(&self.api, vec![subject], IN_PROGRESS).await
    }

    /// An error would lose `messages`, so with any it is left for the next request to find.
    fn ended(&mut self, status: &Message, messages: Vec<Received>) -> Result<Vec<Received>> {
        let number = |name| {
            status
                .headers
                .as_ref()?
                .get(name)?
                .as_str()
                .parse::<usize>()
                .ok()
        };
        self.requested = number(UNSENT).map_or(0, |unsent| self.requested.saturating_sub(unsent));
        let cause = status
            .description
            .as_deref()
            .unwrap_or("the consumer is gone");
        // These statuses share the code 409, and differ only in their description.
        let is_full = cause == "Message Size Exceeds MaxBytes";
        // Not even one message fitted, as when it was stored under a higher `max_payload`.
        if is_full && number(UNSENT_BYTES) == Some(self.max_bytes) {
            self.max_bytes *= 2;
        }
        let is_over = matches!(
            status.status,
            Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND)
        );
        if is_over || is_full || cause == "Batch Completed" {
            return Ok(messages);
        }
        self.requested = 0;
        if !messages.is_empty() {
            return Ok(messages);
        }
        Err(BrokerError::refused(format_args!("JetStream ended a pull: {cause}")).into())
    }

    /// Fills `messages` up to `limit` with what the consumer has now, and waits for no more. They stay
    /// there after an error.
    pub(super) async fn take_available(
        &mut self,
        limit: usize,
        messages: &mut Vec<Received>,
    ) -> Result<()> {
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
    }

    /// Ends the open requests, and returns what they had been sent.
    pub(super) async fn close(&mut self) -> Vec<Received> {
        let mut messages = Vec::new();
        let mut is_connected = self.api.check_connected().is_ok();
        while is_connected && self.requested > 0 && self.expires_at <= Instant::now() + SHORT_WAIT {
            match self.receive().await {
                Ok(more) => messages.extend(more),
                Err(_) => is_connected = false,
            }
        }
        let is_open = self.expires_at > Instant::now();
        if is_connected && is_open {
            // The client drops whatever arrives after a drain, without waiting for the server.
            is_connected = self.flush().await.is_ok();
        }
        let limit = if is_connected {
            self.api.timeout()
        } else {
            Duration::ZERO
        };
        let draining = async {
            let _ = self.replies.drain().await;
            while let Some(message) = self.replies.next().await {
                messages.extend(Received::new(message));
            }
        };
        if timeout(limit, draining).await.is_ok() && is_connected && is_open {
            // This makes the server forget the requests. Otherwise NATS 2.9 offers them the next NAKed
            // message, which then waits out `ack_wait`, and repeats another.
            // A consumer that has no leader does not answer, and has no requests.
            let operation = format!("CONSUMER.INFO.{}", self.consumer);
            let _ = timeout(
                FORGET_TIMEOUT,
                self.api.call::<IgnoredAny>(&operation, None),
            )
            .await;
        }
        messages
    }
}
