//! One subscription's side of the adapter contract.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Inbox;
use crate::delivery::Consumer;
use crate::engine::{self, Running};
use crate::{Headers, Message, Result};

/// A message, with what the broker needs to settle it.
#[derive(Debug)]
pub struct Delivery<R> {
    /// What the handler sees.
    pub message: Message,
    /// The adapter's own handle on it, such as an entry id or a delivery tag.
    pub receipt: R,
}

/// Reads one subscription's messages, and carries out the verdicts on them.
///
/// Clove calls these methods concurrently. When one fails, Clove logs the error, shows it in health
/// and calls again after a backoff, without running the handler again. So a write must be safe to
/// repeat, and must give up within a deadline.
pub trait Source: Send + Sync + Sized + 'static {
    /// See [`Delivery::receipt`]. Cloned once for each delivery.
    type Receipt: Clone + Send + Sync + 'static;

    /// Connects, calls [`Inbox::connected`], then fills the inbox for as long as the connection
    /// lasts. Clove stops it by dropping the future.
    fn read(&self, inbox: &Inbox<Self::Receipt>) -> impl Future<Output = Result<()>> + Send;

    /// Lets the broker forget these messages: all that were handled since the last call began.
    fn ack(&self, receipts: &[Self::Receipt]) -> impl Future<Output = Result<()>> + Send;

    /// Delivers the message again, to this subscription alone, no sooner than `delay` from now, with
    /// `headers` in place of its own and all else unchanged. The original is acked only once that
    /// copy is safe. Never called on a bus whose retries are [`None`](super::Retries::None).
    fn retry(
        &self,
        delivery: &Delivery<Self::Receipt>,
        delay: Duration,
        headers: &Headers,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Stops delivering the message. If the bus keeps dead letters, the original is acked only once
    /// its copy is safe.
    fn reject(
        &self,
        delivery: &Delivery<Self::Receipt>,
        reason: &str,
        failures: u32,
    ) -> impl Future<Output = Result<()>> + Send;

    /// How long the broker leaves an unsettled message with this process. With `Some`, Clove calls
    /// [`renew`](Self::renew) and [`release`](Self::release). With `None`, it handles everything
    /// that reaches the inbox, even during a shutdown.
    fn lease(&self) -> Option<Duration> {
        None
    }

    /// Extends the lease on messages that are still this process's. Called three times a lease.
    fn renew(&self, _receipts: &[Self::Receipt]) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Hands back messages that no handler has started, for any replica to take at once. It must not
    /// count as a delivery.
    fn release(&self, _receipts: &[Self::Receipt]) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// For a source whose messages die with the process: how many have yet to reach the inbox and
    /// are due by `due_by` (or at all, for `None`). Clove keeps reading them during a shutdown.
    fn backlog(&self, _due_by: Option<Instant>) -> Option<usize> {
        None
    }

    /// Called after Clove drops a `read`: before a hand-back, before suspects run, and at a shutdown. It
    /// stops the broker from sending more, and pushes or hands back what was on its way.
    fn pause(&self, _inbox: &Inbox<Self::Receipt>) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Moves a message given to [`Inbox::set_aside`] to where `read_suspect` finds it.
    fn set_aside(
        &self,
        delivery: &Delivery<Self::Receipt>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.release(std::slice::from_ref(&delivery.receipt))
    }

    /// Pushes one [suspect](super::CrashCap), or returns `false`. Called after [`Inbox::found_suspect`],
    /// while the source is paused and nothing else runs.
    fn read_suspect(
        &self,
        _inbox: &Inbox<Self::Receipt>,
    ) -> impl Future<Output = Result<bool>> + Send {
        async { Ok(false) }
    }

    /// Called once, after the drain. It must not ack anything.
    fn close(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Hides the source's type, for [`Bus::subscribe`](super::Bus::subscribe) to return.
    fn boxed(self) -> BoxSource {
        BoxSource(Box::new(|consumer| engine::start(self, consumer)))
    }
}

type Start = dyn FnOnce(Arc<Consumer>) -> Box<dyn Running> + Send;

/// Any [`Source`].
pub struct BoxSource(Box<Start>);

impl BoxSource {
    pub(crate) fn start(self, consumer: Arc<Consumer>) -> Box<dyn Running> {
        self.0(consumer)
    }
}
