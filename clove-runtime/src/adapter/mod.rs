//! What an adapter implements, and what Clove gives it.
//!
//! A [`Bus`] publishes and subscribes. Each subscription is a [`Source`], which reads from the broker
//! into an [`Inbox`] and carries out verdicts. Clove owns the rest: the concurrency limit, how far to
//! read ahead, poison messages, reconnecting, repeating refused writes, health and the drain.
//!
//! Everything else is optional, and is declared in the bus's [`Features`] or the source's [`Terms`].

mod admin;
mod boxed;
mod bus;
mod features;
mod io_thread;
#[cfg(feature = "dead-letters")]
pub(crate) mod paging;
#[cfg(any(feature = "amqp", feature = "nats", feature = "redis"))]
mod tls;
mod topic;
mod wrapper;

pub use admin::{Admin, Counts, Cursor};
pub use boxed::BoxBus;
pub use bus::Bus;
pub use bytes::Bytes;
pub use features::{Capabilities, Features};
pub use futures_util::future::BoxFuture;
pub use io_thread::IoThread;
#[cfg(any(feature = "amqp", feature = "nats", feature = "redis"))]
pub use tls::Tls;
pub use topic::topic_matches;
pub use wrapper::reveal;

pub use crate::engine::{
    BoxSource, Delivery, Demand, Fetch, Inbox, PartialAck, Release, Source, Terms, in_handler,
};
pub use crate::health::HealthGuard;
pub use crate::log_limit::LogLimit;
pub use crate::message::ATTEMPT_HEADER;
pub use crate::outgoing::Outgoing;
pub use crate::retry::{Backoff, Retries};
pub use crate::subscription::Subscription;
