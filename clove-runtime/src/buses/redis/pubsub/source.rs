//! One subscription's connection. Redis cannot be held back, so what does not fit is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use redis::ConnectionAddr;
use redis::aio::{PubSub, PubSubSink, PubSubStream};
use tokio::time::{sleep, timeout};

use super::{Options, envelope, glob};
use crate::adapter::{Delivery, Demand, Inbox, Source, Subscription, Terms};
use crate::buses::redis::error;
use crate::buses::redis::link::{Link, advise_on_maxclients};
use crate::buses::shared::with_timeout;
use crate::{BrokerError, Headers, Message, Result};

const MAX_BYTES: usize = 64 * 1024 * 1024;
const PING_INTERVAL: Duration = Duration::from_secs(1);

struct Subscribed {
    connection: PubSub,
    /// The server, if Sentinel may replace it.
    primary: Option<ConnectionAddr>,
}

pub(super) struct PubSubSource {
    link: Arc<Link>,
    options: Options,
    subscription: Subscription,
    /// The connection that `join` made, until the first read takes it.
    first: Mutex<Option<Subscribed>>,
    dropped: AtomicU64,
}

impl PubSubSource {
    pub(super) async fn join(
        link: Arc<Link>,
        options: Options,
        subscription: &Subscription,
    ) -> Result<Self> {
        let source = Self {
            link,
            options,
            subscription: *subscription,
            first: None.into(),
            dropped: 0.into(),
        };
        let subscribed = source.connect().await.map_err(advise_on_maxclients)?;
        *source.first.lock() = Some(subscribed);
        Ok(source)
    }

    async fn connect(&self) -> Result<Subscribed> {
        let server = self.link.server();
        let connected = with_timeout(self.link.timeout(), server.connect_pubsub()).await;
        let (mut connection, primary) = connected.map_err(|cause| server.unreachable(cause))?;
        let prefix = &self.options.prefix;
        let Subscription {
            channel, pattern, ..
        } = self.subscription;
        let subscribing = async {
            let subscribed = if pattern {
                connection.psubscribe(glob::escape(prefix) + channel).await
            } else {
                connection.subscribe(prefix.clone() + channel).await
            };
            subscribed.map_err(error::command_failed)
        };
        with_timeout(self.link.timeout(), subscribing).await?;
        Ok(Subscribed {
            connection,
            primary,
        })
    }

    async fn receive(&self, messages: PubSubStream, inbox: &Inbox<()>) -> Result<()> {
        let mut batches = messages.ready_chunks(256);
        while let Some(batch) = batches.next().await {
            let (mut count, mut bytes) = inbox.waiting();
            let now = SystemTime::now();
            let mut deliveries = Vec::with_capacity(batch.len());
            for received in &batch {
                if count >= self.options.capacity || bytes >= MAX_BYTES {
                    break;
                }
                count += 1;
                bytes += received.get_payload_bytes().len();
                deliveries.push(Delivery {
                    message: self.message(received, now),
                    receipt: (),
                });
            }
            // What is published once a shutdown has begun must not keep it from ending.
            if inbox.demand() == Demand::Stopping {
                continue;
            }
            let dropped = batch.len() - deliveries.len();
            self.dropped.fetch_add(dropped as u64, Ordering::Relaxed);
            inbox.count_dropped(dropped);
            inbox.push(deliveries);
        }
        let text = "Redis closed the connection, and messages are lost until it is back";
        Err(BrokerError::unknown(text).into())
    }

    fn message(&self, received: &redis::Msg, now: SystemTime) -> Message {
        let body = Bytes::copy_from_slice(received.get_payload_bytes());
        let (body, headers) = if self.options.envelope {
            envelope::unwrap(body)
        } else {
            (body, Headers::new())
        };
        let message = Message::new(&self.subscription, body)
            .with_timestamp(Some(now))
            .with_headers(headers);
        if !self.subscription.pattern {
            return message;
        }
        let channel = received.get_channel::<Vec<u8>>().unwrap_or_default();
        message.with_channel(&String::from_utf8_lossy(
            channel.get(self.options.prefix.len()..).unwrap_or_default(),
        ))
    }

    /// Notices a dead connection, and reports drops.
    async fn watch(&self, mut connection: PubSubSink, inbox: &Inbox<()>) -> Result<()> {
        let limit = self.link.timeout();
        let mut last_total = self.dropped.load(Ordering::Relaxed);
        let mut _reported = None;
        loop {
            sleep(PING_INTERVAL.min(limit)).await;
            let total = self.dropped.load(Ordering::Relaxed);
            let new = total - last_total;
            last_total = total;
            if new > 0 {
                _reported = Some(inbox.report(&format!(
                    "dropped {new} message(s), {total} in all: the handler is too slow for its queue"
                )));
            } else if inbox.waiting().0 == 0 {
                _reported = None;
            }
            let pong = timeout(limit, connection.ping::<()>()).await;
            pong.map_err(|_| self.link.unanswered())?
                .map_err(error::command_failed)?;
        }
    }
}

impl Source for PubSubSource {
    type Receipt = ();

    fn terms(&self) -> Terms {
        Terms::default().runtime(self.link.server().io().handle().clone())
    }

    async fn read(&self, inbox: &Inbox<()>) -> Result<()> {
        let first = self.first.lock().take();
        let Subscribed {
            connection,
            primary,
        } = match first {
            Some(subscribed) => subscribed,
            None => self.connect().await?,
        };
        let (sink, messages) = connection.split();
        inbox.connected();
        tokio::select! {
            failure = self.receive(messages, inbox) => failure,
            failure = self.watch(sink, inbox) => failure,
            failure = self.link.server().replaced(primary.as_ref()) => Err(failure.into()),
        }
    }

    async fn ack(&self, _receipts: &[()]) -> Result<()> {
        Ok(())
    }

    async fn retry(
        &self,
        _delivery: &Delivery<()>,
        _delay: Duration,
        _headers: &Headers,
    ) -> Result<()> {
        Ok(())
    }

    async fn reject(&self, _delivery: &Delivery<()>, _reason: &str, _failures: u32) -> Result<()> {
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        let total = self.dropped.load(Ordering::Relaxed);
        if total > 0 {
            tracing::warn!(
                subscription = self.subscription.name,
                "dropped {total} message(s) in all"
            );
        }
        Ok(())
    }
}
