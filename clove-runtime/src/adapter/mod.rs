//! What an adapter implements, and what Clove gives it.
//!
//! A [`Bus`] publishes and subscribes. Each subscription is a [`Source`], which reads from the broker
//! into an [`Inbox`] and carries out verdicts. Clove owns the rest: the concurrency limit, how far to
//! read ahead, reconnecting, repeating refused writes, health and the drain.

#[cfg(feature = "dead-letters")]
mod admin;
mod boxed;
pub mod carried;
mod crash_cap;
mod deadline;
mod log_limit;
mod outgoing;
mod redial;
mod redo;
mod source;
#[cfg(any(feature = "amqp", feature = "nats", feature = "redis"))]
mod tls;
mod topic;

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "dead-letters")]
pub use admin::{Counts, Decide, Fate, next_page_size};
pub use boxed::BoxBus;
pub use bytes::Bytes;
pub use crash_cap::CrashCap;
pub use deadline::{keep_trying, within};
pub use log_limit::LogLimit;
pub use outgoing::Outgoing;
pub use redial::Redial;
pub use redo::Redo;
use serde_json::Value;
pub use source::{BoxSource, Delivery, Source};
#[cfg(any(feature = "amqp", feature = "nats", feature = "redis"))]
pub use tls::Tls;
pub use topic::topic_matches;

pub use crate::engine::{Inbox, in_handler};
pub use crate::health::Trouble;
pub use crate::message::ATTEMPT_HEADER;
pub use crate::retry::Backoff;
use crate::{Error, PublishError, Result};

/// A connection to a broker: what a `#[bus]` function returns.
///
/// Every wait on the network must have a deadline.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a bus",
    note = "return an adapter such as `MemoryBus::new()`, or implement `clove_runtime::Bus`"
)]
pub trait Bus: Send + Sync + Sized + 'static {
    /// What the broker can do. The boot fails if a consumer needs more.
    fn capabilities(&self) -> Capabilities;

    /// Sends a message to every subscription on its channel. Returns `Ok` only once the broker has
    /// it, and also when nobody subscribes.
    fn publish(&self, message: Outgoing) -> impl Future<Output = Result<(), PublishError>> + Send;

    /// Creates the subscription, or joins it. Whatever is published after this returns must reach
    /// the source, even before its first [`read`](Source::read).
    fn subscribe(
        &self,
        subscription: &Subscription,
    ) -> impl Future<Output = Result<BoxSource>> + Send;

    /// Refuses a subscription that cannot work on this broker, saying how to fix it. Called at boot
    /// before anything subscribes.
    fn check(&self, _subscription: &Subscription) -> Result<()> {
        Ok(())
    }

    /// Whether the broker sends `channel` to a subscriber of `pattern`. The test harness routes by it.
    fn matches(&self, pattern: &str, channel: &str) -> bool {
        topic_matches(pattern, channel)
    }

    /// The broker's name in traces: OpenTelemetry's `messaging.system`.
    fn system(&self) -> &'static str {
        "clove"
    }

    /// Whether messages can have headers. If not, Clove adds none of its own.
    fn has_headers(&self) -> bool {
        true
    }

    /// Shows `decide` each dead letter of these subscriptions, and carries out its
    /// answer. It must stream them, skip those that die after it begins, and lose none if it is cut
    /// short. Returns `false` if the bus keeps none.
    #[cfg(feature = "dead-letters")]
    fn visit_dead_letters(
        &self,
        _subscriptions: &[Subscription],
        _decide: Decide<'_>,
    ) -> impl Future<Output = Result<bool>> + Send {
        async { Ok(false) }
    }

    /// What the broker holds for a subscription. It must not create the subscription.
    #[cfg(feature = "dead-letters")]
    fn counts(&self, _subscription: &Subscription) -> impl Future<Output = Result<Counts>> + Send {
        async { Ok(Counts::default()) }
    }

    /// Fails as [`subscribe`](Self::subscribe) would over what the broker has or lacks, and changes nothing.
    /// The `check` command calls it.
    #[cfg(feature = "dead-letters")]
    fn inspect(&self, _subscription: &Subscription) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Closes the connection, as the last step of a shutdown.
    fn close(&self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Hides the adapter's type, so that the arms of a `match` can return different ones.
    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    /// Replaces JSON on this bus, both ways. Payloads pass through `serde_json::Value`.
    fn codec<E: Into<Error>, D: Into<Error>>(
        self,
        encode: impl Fn(&Value) -> Result<Vec<u8>, E> + Send + Sync + 'static,
        decode: impl Fn(&[u8]) -> Result<Value, D> + Send + Sync + 'static,
    ) -> BoxBus {
        let mut bus = self.boxed();
        bus.format.codec = Some((
            Arc::new(move |value| encode(value).map_err(Into::into)),
            Arc::new(move |body| decode(body).map_err(Into::into)),
        ));
        bus
    }

    /// Sets the largest body, in bytes, that is published or decoded. The default is 8 MiB.
    fn max_payload(self, bytes: usize) -> BoxBus {
        let mut bus = self.boxed();
        bus.format.max_payload = bytes;
        bus
    }
}

/// What a bus promises its consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether a failed message comes back, and when.
    pub retries: Retries,
    /// Whether a consumer may subscribe to a `pattern(..)`.
    pub patterns: bool,
}

/// What a bus does with a failed message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retries {
    /// It never comes back.
    None,
    /// It comes back at once.
    Immediate,
    /// It comes back after the delay asked for.
    Delayed,
}

/// What one consumer subscribes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subscription {
    /// The channel, or a selector in the broker's own syntax.
    pub channel: &'static str,
    /// Whether `channel` is a selector.
    pub pattern: bool,
    /// The subscriber's durable identity. Replicas share it, and share its messages.
    pub name: &'static str,
    /// How many handlers run at once. Clove enforces it.
    pub max_in_flight: usize,
    /// Every subscription that the application has on this bus, also those that `only` and `except`
    /// leave to other processes. It may be empty, and its items have no siblings of their own.
    ///
    /// What was published while a channel had no subscription is kept for all of these that read
    /// it. So an adapter that creates a channel's first subscription creates these too.
    pub siblings: &'static [Subscription],
}

impl Subscription {
    /// A subscription to one channel, with one handler at a time.
    pub const fn new(channel: &'static str, name: &'static str) -> Self {
        Self { channel, pattern: false, name, max_in_flight: 1, siblings: &[] }
    }

    /// Whether the two share their messages, however else they are set up.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.channel, self.pattern, self.name) == (other.channel, other.pattern, other.name)
    }
}

/// Refuses an option that is under a millisecond, which brokers read as "for ever", or over a year.
pub fn check_durations(options: &[(&str, Duration)]) -> Result<()> {
    let sensible = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    match options.iter().find(|(_, duration)| !sensible.contains(duration)) {
        Some((name, duration)) => {
            Err(format!("`{name}` is {duration:?}: set it between 1 ms and a year").into())
        }
        None => Ok(()),
    }
}

/// A hash (FNV-1a) that never changes, for names that a broker stores.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
