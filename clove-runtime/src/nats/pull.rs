//! Pulls from one consumer.

use std::time::Duration;

use async_nats::{Client, Message, StatusCode, Subscriber};
use futures_util::{FutureExt, StreamExt};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::Result;
use crate::adapter::within;

const MAX_BATCH: usize = 512;
/// On the status that ends a request: how many of its messages never came.
const UNSENT: &str = "Nats-Pending-Messages";

pub(super) struct Pull {
    client: Client,
    request_subject: String,
    reply_subject: String,
    replies: Subscriber,
    timeout: Duration,
    /// How many more messages the open requests may bring.
    requested: usize,
    latest_batch: usize,
    /// When they must all have ended.
    deadline: Instant,
}

impl Pull {
    pub(super) async fn new(
        client: &Client,
        stream: &str,
        consumer: &str,
        timeout: Duration,
    ) -> Result<Self> {
        let (request_subject, reply_subject) =
            (format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"), client.new_inbox());
        let replies = within(timeout, client.subscribe(reply_subject.clone())).await?;
        Ok(Self {
            client: client.clone(),
            request_subject,
            reply_subject,
            replies,
            timeout,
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
        let batch = count.min(MAX_BATCH);
        let request =
            json!({ "batch": batch, "expires": wait.as_nanos() as u64, "no_wait": wait.is_zero() })
                .to_string();
        let sending = self.client.publish_with_reply(
            self.request_subject.clone(),
            self.reply_subject.clone(),
            request.into(),
        );
        within(self.timeout, sending).await?;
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
            messages.push(message);
            let Some(ready) = self.replies.next().now_or_never() else { return Ok(messages) };
            next = ready;
        }
    }

    /// An error would lose `messages`, so with any it is left for the next request to find.
    fn ended(&mut self, status: &Message, messages: Vec<Message>) -> Result<Vec<Message>> {
        let unsent = status.headers.as_ref().and_then(|it| it.get(UNSENT)?.as_str().parse().ok());
        self.requested = unsent.map_or(0, |unsent| self.requested.saturating_sub(unsent));
        if matches!(status.status, Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND)) {
            return Ok(messages);
        }
        self.requested = 0;
        if !messages.is_empty() {
            return Ok(messages);
        }
        let cause = status.description.as_deref().unwrap_or("the consumer is gone");
        Err(format!("JetStream ended a pull: {cause}").into())
    }

    /// Ends the open requests, and returns what they had been sent.
    pub(super) async fn close(mut self) -> Result<Vec<Message>> {
        within(self.timeout, async {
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
