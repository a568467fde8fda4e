//! Pulls from one consumer, one request at a time.

use std::time::Duration;

use async_nats::{Client, Message, StatusCode, Subscriber};
use futures_util::{FutureExt, StreamExt};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::Result;
use crate::adapter::within;

const MAX_BATCH: usize = 512;

pub(super) struct Pull {
    client: Client,
    request_subject: String,
    reply_subject: String,
    replies: Subscriber,
    timeout: Duration,
    /// How many more messages the open request may bring, and by when it must have ended.
    open: Option<(usize, Instant)>,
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
            open: None,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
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
        self.open = Some((batch, Instant::now() + wait + self.timeout));
        Ok(())
    }

    /// Waits for a message or for the end of the request, and returns all that have come. Safe to cancel.
    pub(super) async fn receive(&mut self) -> Result<Vec<Message>> {
        let mut messages = Vec::new();
        while let Some((remaining, deadline)) = self.open {
            let next = match messages.is_empty() {
                true => timeout_at(deadline, self.replies.next())
                    .await
                    .map_err(|_| "NATS did not answer a pull in time")?,
                false => match self.replies.next().now_or_never() {
                    Some(next) => next,
                    None => break,
                },
            };
            let message = next.ok_or("the connection to NATS is closed")?;
            if message.reply.is_some() {
                self.open = (remaining > 1).then_some((remaining - 1, deadline));
                messages.push(message);
                continue;
            }
            self.open = None;
            if messages.is_empty()
                && !matches!(message.status, Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND))
            {
                return Err(format!(
                    "JetStream ended a pull: {}",
                    message.description.as_deref().unwrap_or("the consumer is gone")
                )
                .into());
            }
        }
        Ok(messages)
    }

    /// Ends the open request, and returns what it had been sent.
    pub(super) async fn close(mut self) -> Result<Vec<Message>> {
        if self.open.is_none() {
            return Ok(Vec::new());
        }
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
