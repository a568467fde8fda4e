//! A [`Sender`] that is replaced when its channel fails.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::link::Link;
use super::sender::{Answer, Envelope, Sender};
use crate::buses::shared::Reconnecting;
use crate::{Error, Result};

/// A channel that a queue refuses is replaced once it is this old.
const SHORTEST_USE: Duration = Duration::from_secs(1);
const REFUSED: &str = "RabbitMQ refused it: the queue is full or unavailable";
const NO_QUEUE: &str = "no queue takes";

pub(super) struct Writer {
    link: Link,
    sender: Reconnecting<Sender>,
}

impl Writer {
    pub(super) fn new(link: &Link) -> Self {
        Self { link: link.clone(), sender: Reconnecting::default() }
    }

    pub(super) async fn open(&self) -> Result<Arc<Sender>> {
        self.open_after(async || Ok(())).await
    }

    /// Runs `prepare` first, if the channel has to be opened.
    pub(super) async fn open_after<F: Future<Output = Result<()>>>(
        &self,
        prepare: impl FnOnce() -> F,
    ) -> Result<Arc<Sender>> {
        self.link.check_unblocked()?;
        self.sender.forget_if(|sender| !sender.is_open());
        let open = || async {
            prepare().await?;
            Ok(Sender::new(self.link.confirming_channel().await?))
        };
        self.sender.get(open).await
    }

    pub(super) async fn send_by(
        &self,
        deadline: Instant,
        sender: &Sender,
        envelope: Envelope,
    ) -> Result<Answer> {
        let sent = timeout_at(deadline, sender.send(envelope)).await;
        let answer = sent.map_err(|_| self.give_up(sender))??;
        self.replace_if_refused(sender, &answer);
        Ok(answer)
    }

    /// Returns once a queue has the message.
    pub(super) async fn store(&self, envelope: Envelope) -> Result<()> {
        let sender = self.open().await?;
        let key = envelope.key.clone();
        let mut sending = pin!(sender.send(envelope));
        let answer = loop {
            match timeout(self.link.timeout, &mut sending).await {
                Ok(answer) => break answer?,
                // It arrives when the block ends, and so would any repeat of it.
                Err(_) if self.link.is_blocked() => {}
                Err(_) => return Err(self.give_up(&sender)),
            }
        };
        self.replace_if_refused(&sender, &answer);
        match answer {
            Answer::Stored => Ok(()),
            Answer::Unrouted(_) => Err(format!("{NO_QUEUE} {:?}", key.as_str()).into()),
            Answer::Refused => Err(REFUSED.into()),
        }
    }

    /// When a length limit is lifted, RabbitMQ goes on refusing the channels that it had told of it.
    fn replace_if_refused(&self, sender: &Sender, answer: &Answer) {
        if matches!(answer, Answer::Refused) && sender.opened_at.elapsed() > SHORTEST_USE {
            self.sender.forget_if(|current| std::ptr::eq(current, sender));
        }
    }

    /// Later messages get a new channel. Those that wait on this one keep it until they are done.
    fn give_up(&self, sender: &Sender) -> Error {
        self.sender.forget_if(|current| std::ptr::eq(current, sender));
        self.link.no_answer()
    }
}

/// Whether [`Writer::store`] failed because the queue would not take the message.
pub(super) fn is_refused(error: &Error) -> bool {
    error.to_string() == REFUSED
}

/// Whether [`Writer::store`] failed for lack of a queue or a binding.
pub(super) fn is_unrouted(error: &Error) -> bool {
    error.to_string().starts_with(NO_QUEUE)
}
