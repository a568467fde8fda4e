//! The application's own publishes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::time::{Instant, timeout_at};

use super::declare::is_missing;
use super::sender::{Answer, Envelope, Sender};
use super::writer::Writer;
use super::{Shared, unrouted, wire};
use crate::adapter::Outgoing;
use crate::buses::shared::retry_until;
use crate::{PublishError, Result};

/// Taken to be under any broker's `max_message_size`.
const SMALL_BODY: usize = 1024;

pub(super) struct Publisher {
    bus: Arc<Shared>,
    shared: Writer,
    /// The broker does not tell its size limit, and closes the channel of a body that is over it. So
    /// one that is larger than any before goes here, alone.
    trial: tokio::sync::Mutex<Writer>,
    largest_accepted: AtomicUsize,
    fallback: Writer,
}

impl Publisher {
    pub(super) async fn open(bus: Arc<Shared>) -> Result<Self> {
        let publisher = Self {
            shared: Writer::new(&bus.publishing),
            trial: Writer::new(&bus.publishing).into(),
            largest_accepted: SMALL_BODY.into(),
            fallback: Writer::new(&bus.publishing),
            bus,
        };
        publisher.sender(&publisher.shared).await?;
        Ok(publisher)
    }

    async fn sender(&self, writer: &Writer) -> Result<Arc<Sender>> {
        writer.open_after(|| self.bus.declare_exchange(&self.bus.publishing)).await
    }

    pub(super) async fn publish(&self, message: &Outgoing) -> Result<(), PublishError> {
        let name = message.channel();
        let deadline = Instant::now() + self.bus.options.timeout;
        let mut answer = self.send(deadline, message).await?;
        if self.bus.options.declare
            && let Answer::Unrouted(properties) = answer
        {
            let fallback = unrouted::fallback_exchange(&self.bus.options);
            let envelope = Envelope::new(&fallback, name, message.body().clone(), *properties);
            answer = Box::pin(self.send_to_fallback(deadline, envelope)).await?;
        }
        match answer {
            Answer::Stored => Ok(()),
            Answer::Unrouted(_) => Err(PublishError::not_stored(
                name,
                "no queue is bound for it: bind one, or let Clove keep it with `declare(true)`",
            )),
            Answer::Refused => {
                Err(PublishError::unknown(name, "a queue refused it, and others may have taken it"))
            }
        }
    }

    async fn send(&self, deadline: Instant, message: &Outgoing) -> Result<Answer, PublishError> {
        let name = message.channel();
        let size = message.body().len();
        let envelope = wire::outgoing(&self.bus.options.exchange, message)
            .map_err(|flaw| PublishError::invalid(name, flaw))?;

        let is_largest = || size > self.largest_accepted.load(Relaxed);
        let mut trial = None;
        if is_largest() {
            let turn = timeout_at(deadline, self.trial.lock()).await;
            let late = |_| PublishError::not_stored(name, self.bus.publishing.no_answer());
            trial = Some(turn.map_err(late)?).filter(|_| is_largest());
        }
        let writer = trial.as_deref().unwrap_or(&self.shared);
        let sender = retry_until(deadline, || self.sender(writer))
            .await
            .map_err(|error| PublishError::not_stored(name, error))?;

        match writer.send_by(deadline, &sender, envelope).await {
            Ok(answer) => {
                self.largest_accepted.fetch_max(size, Relaxed);
                Ok(answer)
            }
            Err(error) if error.to_string().contains("message size") => {
                // The limit may have been lowered since.
                self.largest_accepted.store(SMALL_BODY, Relaxed);
                Err(match trial {
                    Some(_) => PublishError::invalid(
                        name,
                        format!("{error}. Send less, or raise RabbitMQ's `max_message_size`"),
                    ),
                    None => PublishError::unknown(name, error),
                })
            }
            Err(error) => Err(PublishError::unknown(name, error)),
        }
    }

    async fn send_to_fallback(
        &self,
        deadline: Instant,
        envelope: Envelope,
    ) -> Result<Answer, PublishError> {
        let name = envelope.key.as_str();
        let open = || async {
            self.bus.declare_fallback(&self.bus.publishing).await?;
            self.fallback.open().await
        };
        loop {
            let sender = retry_until(deadline, open)
                .await
                .map_err(|error| PublishError::not_stored(name, error))?;
            match self.fallback.send_by(deadline, &sender, envelope.clone()).await {
                Ok(Answer::Unrouted(_)) => self.bus.must_declare_fallback.set(),
                Ok(answer) => return Ok(answer),
                Err(error) if is_missing(&error) => self.bus.must_declare_fallback.set(),
                Err(error) => return Err(PublishError::unknown(name, error)),
            }
        }
    }
}
