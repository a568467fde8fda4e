//! A [`Sender`] that is replaced when its channel fails.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use lapin::BasicProperties;
use tokio::time::{Instant, timeout, timeout_at};

use super::error::Refusal;
use super::link::Link;
use super::sender::{Answer, Publish, Sender};
use crate::buses::shared::Reconnecting;
use crate::{BrokerError, Error, Result};

/// A channel that a queue refuses is replaced once it is this old.
const SHORTEST_USE: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    link: Link,
    sender: Reconnecting<Sender>,
}

impl Writer {
    pub(super) fn new(link: &Link) -> Self {
        Self {
            link: link.clone(),
            sender: Reconnecting::default(),
        }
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
        message: Publish,
    ) -> Result<Answer> {
        let sent = timeout_at(deadline, sender.send(message)).await;
        let answer = sent.map_err(|_| self.timed_out(sender))??;
        self.replace_if_refused(sender, &answer);
        Ok(answer)
    }

    /// Returns once a queue has the message.
    pub(super) async fn store(&self, message: Publish) -> Result<()> {
        let sender = self.open().await?;
        let key = message.key.clone();
        let mut sending = pin!(sender.send(message));
        let answer = loop {
            match timeout(self.link.timeout, &mut sending).await {
                Ok(answer) => break answer?,
                // It arrives when the block ends, and so would any repeat of it.
                Err(_) if self.link.is_blocked() => {}
                Err(_) => return Err(self.timed_out(&sender)),
            }
        };
        self.replace_if_refused(&sender, &answer);
        let refusal = match answer {
            Answer::Stored => return Ok(()),
            Answer::Unrouted(_) => Refusal::NoRoute,
            Answer::Refused => Refusal::Nack,
        };
        let refused = format!("RabbitMQ refused a message for {:?}", key.as_str());
        Err(BrokerError::refused(refused).with_source(refusal).into())
    }

    /// Like [`store`](Self::store), but fails at once during a memory or disk alarm.
    pub(super) async fn store_unless_blocked(&self, message: Publish) -> Result<()> {
        self.check_writable().await?;
        let stored = self.link.unless_blocked(self.store(message)).await;
        stored.unwrap_or_else(|| Err(self.link.no_answer()))
    }

    /// Fails during an alarm, which RabbitMQ tells a connection of only when that publishes. A real
    /// message would be stuck on its way until the alarm ends, and arrive as a duplicate.
    pub(super) async fn check_writable(&self) -> Result<()> {
        let writing = self.store(Publish::empty("", BasicProperties::default()));
        self.link.unless_blocked(writing).await.transpose()?;
        self.link.check_unblocked()
    }

    /// When a length limit is lifted, RabbitMQ goes on refusing the channels that it had told of it.
    fn replace_if_refused(&self, sender: &Sender, answer: &Answer) {
        if matches!(answer, Answer::Refused) && sender.opened_at.elapsed() > SHORTEST_USE {
            self.sender
                .forget_if(|current| std::ptr::eq(current, sender));
        }
    }

    /// Later messages get a new channel. Those that wait on this one keep it until they are done.
    fn timed_out(&self, sender: &Sender) -> Error {
        self.sender
            .forget_if(|current| std::ptr::eq(current, sender));
        self.link.no_answer()
    }
}
