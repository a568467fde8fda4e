//! What the engine asks of an adapter, for one subscription.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::delivery::Delivery;
use super::inbox::Inbox;
use super::running::{self, Running};
use super::terms::Terms;
use crate::delivery::Consumer;
use crate::{BrokerError, Error, Headers, Result};

/// Reads one subscription's messages, and carries out the verdicts on them.
///
/// Clove calls these methods concurrently. When one fails, Clove logs the error, shows it in health
/// and calls again after a backoff, without running the handler again. So a write must be safe to
/// repeat, and must give up within a deadline.
///
/// The first four methods are required. Clove calls each of the others only if the source's
/// [`terms`](Self::terms) or the bus's features say that it can.
///
/// ```
/// use std::time::Duration;
///
/// use clove_runtime::adapter::{Delivery, Inbox, Source};
/// use clove_runtime::{Headers, Message, Result};
/// use tokio::sync::{Mutex, mpsc};
///
/// /// A source for a bus that keeps nothing, and so has nothing to settle.
/// struct Receiver(Mutex<mpsc::Receiver<Message>>);
///
/// impl Source for Receiver {
///     type Receipt = ();
///
///     async fn read(&self, inbox: &Inbox<()>) -> Result<()> {
///         let mut receiver = self.0.lock().await;
///         inbox.connected();
///         loop {
///             inbox.room(0).await;
///             let message = receiver.recv().await.ok_or("the sender is gone")?;
///             inbox.push([Delivery { message, receipt: () }]);
///         }
///     }
///
///     async fn ack(&self, _: &[()]) -> Result<()> {
///         Ok(())
///     }
///
///     async fn retry(&self, _: &Delivery<()>, _: Duration, _: &Headers) -> Result<()> {
///         Ok(())
///     }
///
///     async fn reject(&self, _: &Delivery<()>, _: &str, _: u32) -> Result<()> {
///         Ok(())
///     }
/// }
/// ```
pub trait Source: Send + Sync + Sized + 'static {
    /// See [`Delivery::receipt`]. Cloned once for each delivery.
    type Receipt: Clone + Send + Sync + 'static;

    /// Connects, calls [`Inbox::connected`], then fills the inbox as it demands, for as long as the
    /// connection lasts.
    ///
    /// It keeps running while no messages are wanted, so this is also the place to probe the
    /// connection and to move retries that are due. Clove drops it only just before
    /// [`close`](Self::close).
    fn read(&self, inbox: &Inbox<Self::Receipt>) -> impl Future<Output = Result<()>> + Send;

    /// Lets the broker forget these messages. If it accepts only some, return a [`PartialAck`].
    fn ack(&self, receipts: &[Self::Receipt]) -> impl Future<Output = Result<()>> + Send;

    /// Delivers the message again, to this subscription alone, no sooner than `delay` from now, with
    /// `headers` in place of its own and all else unchanged. The original is acked only once that
    /// copy is safe. Never called on a bus that does not retry.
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

    /// What else this source can do. Clove asks once, before it starts reading.
    fn terms(&self) -> Terms {
        Terms::default()
    }

    /// With [`Terms::lease`]: extends the lease on the messages that are still this process's. It
    /// must not count as a delivery, and must leave alone a message that has been released or settled
    /// meanwhile. Called three times a lease.
    fn renew(&self, _receipts: &[Self::Receipt]) -> impl Future<Output = Result<()>> + Send {
        async { Err(not_implemented("renew")) }
    }

    /// With [`Terms::release`]: gives back messages that no handler has started, for any replica to
    /// take at once. They keep their order, ahead of newer messages, in the queue that they came from,
    /// which may be the quarantine.
    fn release(
        &self,
        _deliveries: &[Delivery<Self::Receipt>],
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(not_implemented("release")) }
    }

    /// With [`Terms::max_deliveries`]: like a [`retry`](Self::retry) with no delay, but the copy goes
    /// to the back of the subscription's quarantine, a queue that [`read`](Self::read) does not read.
    /// The message may have come from there.
    fn quarantine(
        &self,
        _delivery: &Delivery<Self::Receipt>,
        _headers: &Headers,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(not_implemented("quarantine")) }
    }

    /// With [`Terms::max_deliveries`]: takes up to `limit` messages from the front of the quarantine,
    /// those that a dead process left unsettled included, and does not wait for more. Their
    /// delivery counts began again when they were copied there.
    fn read_quarantine(
        &self,
        _limit: usize,
    ) -> impl Future<Output = Result<Vec<Delivery<Self::Receipt>>>> + Send {
        async { Err(not_implemented("read_quarantine")) }
    }

    /// For an [exclusive](crate::adapter::Subscription::exclusive) subscription: takes or renews a lock
    /// that one replica holds at a time, for [`Terms::lock_lease`] from this call. Returns whether this
    /// one holds it. Without a lease it may wait for the lock. Clove reads nothing until then.
    ///
    /// If the subscription is also [ordered](crate::adapter::Subscription::ordered), whatever the last
    /// holder left unsettled must be read next, in the broker's order and before any newer message:
    /// from `read_quarantine` if it was there, and otherwise from `read`. Return `false` for as long as
    /// that cannot be. From then on, `read` must fail before it skips a message. A failed `read` ends
    /// the turn.
    fn lock(&self) -> impl Future<Output = Result<bool>> + Send {
        async { Err(not_implemented("lock")) }
    }

    /// Frees the lock, if this replica holds it. All that it held has been settled or released, unless
    /// a shutdown abandoned a handler.
    fn unlock(&self) -> impl Future<Output = Result<()>> + Send {
        async { Err(not_implemented("unlock")) }
    }

    /// With [`Terms::in_process`]: how many messages have yet to reach the inbox and are due by
    /// `due_by`, or at all for `None`.
    fn backlog(&self, _due_by: Option<Instant>) -> usize {
        0
    }

    /// Called once, after the drain. It must not ack anything.
    fn close(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Hides the source's type, for a bus's `subscribe` to return.
    fn boxed(self) -> BoxSource {
        BoxSource {
            terms: self.terms(),
            start: Box::new(|terms, consumer| running::start(self, terms, consumer)),
        }
    }
}

fn not_implemented(method: &str) -> Error {
    BrokerError::invalid(format_args!(
        "what the adapter declares calls for `Source::{method}`: implement it"
    ))
    .into()
}

type Start = dyn FnOnce(Terms, Arc<Consumer>) -> Box<dyn Running> + Send;

/// Any [`Source`].
pub struct BoxSource {
    pub(crate) terms: Terms,
    start: Box<Start>,
}

impl BoxSource {
    pub(crate) fn start(self, consumer: Arc<Consumer>) -> Box<dyn Running> {
        (self.start)(self.terms, consumer)
    }
}

/// The error of a [`Source::ack`] that the broker accepted in part. Clove repeats only the rest.
#[derive(Debug)]
pub struct PartialAck {
    pub(super) failed: Vec<usize>,
    cause: BrokerError,
}

impl PartialAck {
    /// `failed` has the positions, among the receipts given to `ack`, of those that were not acked.
    pub fn new(failed: Vec<usize>, cause: BrokerError) -> Self {
        Self { failed, cause }
    }
}

impl fmt::Display for PartialAck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of a batch of acks failed", self.failed.len())
    }
}

impl StdError for PartialAck {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.cause)
    }
}
