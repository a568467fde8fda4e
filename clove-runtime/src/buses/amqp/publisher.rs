//! The application's own publishes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::broker::Broker;
use super::error::{Refusal, is_missing, kind_of};
use super::sender::{Answer, Publish, Sender};
use super::writer::Writer;
use super::{delay, topology, wire};
use crate::adapter::Outgoing;
use crate::buses::shared::{PendingSetup, retry_until};
use crate::{BrokerError, BrokerErrorKind, Error, PublishError, Result};

/// Taken to be under any broker's `max_message_size`.
const SMALL_BODY: usize = 1024;

pub(super) struct Publisher {
    broker: Arc<Broker>,
    shared: Writer,
    /// The broker does not tell its size limit, and closes the channel of a body that is over it. So
    /// one that is larger than any before goes here, alone.
    trial: tokio::sync::Mutex<Writer>,
    largest_accepted: AtomicUsize,
    fallback: Writer,
    delay_setup: PendingSetup,
}

impl Publisher {
    pub(super) async fn open(broker: Arc<Broker>) -> Result<Self> {
        let publisher = Self {
            shared: Writer::new(&broker.publishing),
            trial: Writer::new(&broker.publishing).into(),
            largest_accepted: SMALL_BODY.into(),
            fallback: Writer::new(&broker.publishing),
            delay_setup: PendingSetup::default(),
            broker,
        };
        publisher.delay_setup.set();
        publisher.sender(&publisher.shared).await?;
        Ok(publisher)
    }

    async fn sender(&self, writer: &Writer) -> Result<Arc<Sender>> {
        writer
            .open_after(|| self.broker.declare_exchange(&self.broker.publishing))
            .await
    }

    pub(super) async fn publish(&self, message: &Outgoing) -> Result<(), PublishError> {
        let name = message.channel();
        let deadline = Instant::now() + self.broker.options.timeout;
        let publish = wire::outgoing(&self.broker.options.exchange, message)
            .map_err(|problem| PublishError::invalid(name, problem))?;
        if let Some(delay) = message.delay() {
            return Box::pin(self.publish_later(deadline, name, publish, delay)).await;
        }
        let mut answer = self.send(deadline, name, publish).await?;
        if self.broker.options.declare
            && let Answer::Unrouted(properties) = answer
        {
            let fallback = topology::fallback_exchange(&self.broker.options.exchange);
            let publish = Publish::new(&fallback, name, message.body().clone(), *properties);
            answer = Box::pin(self.send_to_fallback(deadline, publish)).await?;
        }
        match answer {
            Answer::Stored => Ok(()),
            Answer::Unrouted(_) => {
                let problem =
                    "no queue is bound for it: bind one, or let Clove keep it with `declare(true)`";
                Err(PublishError::new(name, BrokerError::refused(problem)))
            }
            Answer::Refused => Err(PublishError::unknown(
                name,
                "a queue refused it, and others may have taken it",
            )),
        }
    }

    async fn publish_later(
        &self,
        deadline: Instant,
        name: &str,
        publish: Publish,
        delay: Duration,
    ) -> Result<(), PublishError> {
        let broker = &self.broker;
        let declare = || async {
            if broker.options.declare {
                broker.declare_fallback(&broker.consuming).await?;
            } else {
                broker
                    .declarer()
                    .await?
                    .queue(delay::DUE, topology::quorum())
                    .await?;
            }
            broker.declare_delays().await
        };
        let declare = || self.delay_setup.run_if_set(declare);
        retry_until(deadline, declare)
            .await
            .map_err(|error| not_sent(name, error))?;

        let error = match self
            .send(deadline, name, delay::publish_later(publish, delay))
            .await
        {
            Ok(Answer::Stored) => return Ok(()),
            Ok(_) => PublishError::new(name, BrokerError::refused("no delay queue took it")),
            Err(error) => error,
        };
        self.delay_setup.set();
        broker.delays_are_missing();
        Err(error)
    }

    async fn send(
        &self,
        deadline: Instant,
        name: &str,
        publish: Publish,
    ) -> Result<Answer, PublishError> {
        let size = publish.body.len();
        let is_largest = || size > self.largest_accepted.load(Relaxed);
        let mut trial = None;
        if is_largest() {
            let turn = timeout_at(deadline, self.trial.lock()).await;
            let late = |_| not_sent(name, self.broker.publishing.no_answer());
            trial = Some(turn.map_err(late)?).filter(|_| is_largest());
        }
        let writer = trial.as_deref().unwrap_or(&self.shared);
        let sender = retry_until(deadline, || self.sender(writer))
            .await
            .map_err(|error| not_sent(name, error))?;

        match writer.send_by(deadline, &sender, publish).await {
            Ok(answer) => {
                self.largest_accepted.fetch_max(size, Relaxed);
                Ok(answer)
            }
            Err(error) if Refusal::of(&error) == Some(Refusal::PreconditionFailed) => {
                // The limit may have been lowered since.
                self.largest_accepted.store(SMALL_BODY, Relaxed);
                Err(match trial {
                    Some(_) => PublishError::invalid(
                        name,
                        format!("{error}. Send less, or raise RabbitMQ's `max_message_size`"),
                    ),
                    None => unconfirmed(name, error),
                })
            }
            Err(error) => Err(unconfirmed(name, error)),
        }
    }

    async fn send_to_fallback(
        &self,
        deadline: Instant,
        publish: Publish,
    ) -> Result<Answer, PublishError> {
        let name = publish.key.as_str();
        let open = || async {
            self.broker
                .declare_fallback(&self.broker.publishing)
                .await?;
            self.fallback.open().await
        };
        loop {
            let sender = retry_until(deadline, open)
                .await
                .map_err(|error| not_sent(name, error))?;
            match self
                .fallback
                .send_by(deadline, &sender, publish.clone())
                .await
            {
                Ok(Answer::Unrouted(_)) => self.broker.fallback_is_missing(),
                Ok(answer) => return Ok(answer),
                Err(error) if is_missing(&error) => self.broker.fallback_is_missing(),
                Err(error) => return Err(unconfirmed(name, error)),
            }
        }
    }
}

/// The failure came before the message was sent, whatever became of the request that failed.
fn not_sent(channel: &str, error: Error) -> PublishError {
    let kind = match kind_of(&error) {
        BrokerErrorKind::Refused => BrokerErrorKind::Refused,
        _ => BrokerErrorKind::NotSent,
    };
    PublishError::new(channel, BrokerError::new(kind, &error).with_source(error))
}

/// Even a refusal may have been for another message on the same channel.
fn unconfirmed(channel: &str, error: Error) -> PublishError {
    PublishError::new(channel, BrokerError::unknown(&error).with_source(error))
}
