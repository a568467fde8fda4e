//! Pulls from one consumer.

use std::time::Duration;

use async_nats::{Client, Message, StatusCode, Subscriber};
use futures_util::{FutureExt, StreamExt};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::consumers::ConsumerInfo;
use super::settings;
use crate::Result;
use crate::buses::shared::with_timeout;

const MAX_BATCH: usize = 512;
/// For one request. The server cuts off a connection that has 64 MiB waiting for it.
const MAX_BYTES: usize = 4 * 1024 * 1024;
/// The most that a delivery's subjects add to its size.
const SUBJECT_BYTES: usize = 4096;
/// On the status that ends a request: how many of its messages and bytes never came.
const UNSENT: &str = "Nats-Pending-Messages";
const UNSENT_BYTES: &str = "Nats-Pending-Bytes";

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

pub(super) struct Pull {
    client: Client,
    request_subject: String,
    reply_subject: String,
    replies: Subscriber,
    timeout: Duration,
    limits: PullLimits,
    max_bytes: usize,
    /// The largest recent message.
    message_size: usize,
    /// How many more messages the open requests may bring.
    requested: usize,
    latest_batch: usize,
    /// When they must all have ended.
    deadline: Instant,
}

impl Pull {
    pub(super) async fn new(
        client: &Client,
        request_subject: String,
        limits: PullLimits,
        timeout: Duration,
    ) -> Result<Self> {
        let reply_subject = client.new_inbox();
        let largest_message = client.max_payload() + SUBJECT_BYTES;
        let replies = with_timeout(timeout, client.subscribe(reply_subject.clone())).await?;
        Ok(Self {
            client: client.clone(),
            request_subject,
            reply_subject,
            replies,
            timeout,
            limits,
            max_bytes: MAX_BYTES.max(largest_message).min(limits.bytes.unwrap_or(usize::MAX)),
            message_size: largest_message,
            requested: 0,
            latest_batch: 0,
            deadline: Instant::now(),
        })
    }

    pub(super) fn requested(&self) -> usize {
        self.requested
    }

    /// A second request keeps the server busy while the first is read. A consumer takes only so many.
    pub(super) fn may_request(&self) -> bool {
        self.requested <= self.latest_batch
    }

    /// Asks for up to `count` messages, for as long as `wait`.
    pub(super) async fn request(&mut self, count: usize, wait: Duration) -> Result<()> {
        // The count should end a request, and not the bytes: when a redelivery does not fit, early
        // releases of NATS 2.9 hold it back for `ack_wait`, and repeat another message.
        let fitting = (self.max_bytes / self.message_size.max(1)).max(1);
        let batch = count.min(fitting).min(self.limits.batch.unwrap_or(MAX_BATCH)).min(MAX_BATCH);
        let wait = wait.min(self.limits.wait.unwrap_or(wait));
        let request = json!({
            "batch": batch, "max_bytes": self.max_bytes,
            "expires": wait.as_nanos() as u64, "no_wait": wait.is_zero(),
        })
        .to_string();
        let sending = self.client.publish_with_reply(
            self.request_subject.clone(),
            self.reply_subject.clone(),
            request.into(),
        );
        with_timeout(self.timeout, sending).await?;
        (self.requested, self.latest_batch) = (self.requested + batch, batch);
        self.deadline = Instant::now() + wait + self.timeout;
        Ok(())
    }

    /// Waits for a message or for the end of a request, and returns all that have come. Safe to cancel.
    pub(super) async fn receive(&mut self) -> Result<Vec<Message>> {
        let mut next = match self.requested {
            0 => self.replies.next().await,
            _ => timeout_at(self.deadline, self.replies.next())
                .await
                .map_err(|_| "NATS did not answer a pull in time")?,
        };
        let mut messages = Vec::new();
        loop {
            let message = next.ok_or("the connection to NATS is closed")?;
            if message.reply.is_none() {
                return self.ended(&message, messages);
            }
            self.requested = self.requested.saturating_sub(1);
            if messages.is_empty() {
                self.message_size /= 2;
            }
            self.message_size = self.message_size.max(message.length + SUBJECT_BYTES);
            messages.push(message);
            let Some(ready) = self.replies.next().now_or_never() else { return Ok(messages) };
            next = ready;
        }
    }

    /// An error would lose `messages`, so with any it is left for the next request to find.
    fn ended(&mut self, status: &Message, messages: Vec<Message>) -> Result<Vec<Message>> {
        let number = |name| status.headers.as_ref()?.get(name)?.as_str().parse::<usize>().ok();
        self.requested = number(UNSENT).map_or(0, |unsent| self.requested.saturating_sub(unsent));
        let cause = status.description.as_deref().unwrap_or("the consumer is gone");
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
        Err(format!("JetStream ended a pull: {cause}").into())
    }

    /// Ends the open requests, and returns what they had been sent.
    pub(super) async fn close(mut self) -> Result<Vec<Message>> {
        with_timeout(self.timeout, async {
            self.replies.drain().await?;
            Result::<_>::Ok(
                self.replies
                    .filter(|message| std::future::ready(message.reply.is_some()))
                    .collect()
                    .await,
            )
        })
        .await
    }
}
