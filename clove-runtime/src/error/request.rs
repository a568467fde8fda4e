//! The errors with which a handler chooses what happens to its message.

use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use super::Error;

/// Gives up on a message now: it is dead-lettered with `reason`, and its remaining attempts are
/// skipped.
pub fn reject(reason: impl fmt::Display) -> Error {
    Reject::new(reason).into()
}

/// Fails the attempt, and has the next one wait `delay` in place of the backoff: for a handler that was
/// told to slow down.
///
/// It spends an attempt, so with none left the message is dead-lettered. So is one whose delay is over 30
/// days. On a bus that cannot delay, the wait happens in this process and holds the handler's place.
pub fn retry_after(delay: Duration, reason: impl fmt::Display) -> Error {
    RetryAfter::new(delay, reason).into()
}

/// Has the message delivered again after `delay`, up to a year: for one that came too early. It is no
/// failure, spends no attempt, and is not logged.
pub fn defer(delay: Duration) -> Error {
    Defer::new(delay).into()
}

/// [`reject`] as a standard error, for handlers that return `anyhow` or `thiserror` types.
///
/// It takes effect from anywhere in the chain of causes.
#[derive(Debug)]
pub struct Reject(String, Request);

/// [`retry_after`] as a standard error, as [`Reject`] is for [`reject`].
#[derive(Debug)]
pub struct RetryAfter(String, Request);

/// [`defer`] as a standard error, as [`Reject`] is for [`reject`].
#[derive(Debug)]
pub struct Defer(String, Request);

impl Reject {
    /// A rejection that dead-letters the message with `reason`.
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(reason.to_string(), Request::Reject(reason.to_string()))
    }
}

impl RetryAfter {
    /// A failure whose retry waits `delay`.
    pub fn new(delay: Duration, reason: impl fmt::Display) -> Self {
        Self(reason.to_string(), Request::RetryAfter(delay))
    }
}

impl Defer {
    /// A request to get the message again after `delay`.
    pub fn new(delay: Duration) -> Self {
        Self(format!("deferred for {delay:?}"), Request::Defer(delay))
    }
}

macro_rules! impl_error {
    ($($name:ident)*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl StdError for $name {
            fn source(&self) -> Option<&(dyn StdError + 'static)> {
                Some(&self.1)
            }
        }
    )*};
}

impl_error!(Reject RetryAfter Defer);

/// The source of each of those errors. A transparent wrapper hides an error from a downcast, but it
/// passes its source on.
#[derive(Debug)]
pub(crate) enum Request {
    Reject(String),
    RetryAfter(Duration),
    Defer(Duration),
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reject(_) => "the message is rejected",
            Self::RetryAfter(_) | Self::Defer(_) => "the message is to be delivered again later",
        })
    }
}

impl StdError for Request {}
