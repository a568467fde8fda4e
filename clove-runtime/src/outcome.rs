//! The verdict on a delivery.

use std::time::Duration;

use crate::{Headers, Message};

/// What happens to a message after its handler has run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Handled: the broker may forget it.
    Ack,
    /// It is delivered again: it failed with attempts left, or was deferred.
    #[non_exhaustive]
    Retry {
        /// The only subscription that sees it again.
        subscription: &'static str,
        /// How long the bus waits first.
        delay: Duration,
        /// The producer's headers and the stamped counter.
        headers: Headers,
        /// Failed runs of the handler, this one included unless it spent no attempt.
        failures: u32,
    },
    /// Given up on: it is dead-lettered.
    Reject {
        /// Why, in at most a few kilobytes.
        reason: String,
        /// Failed runs of the handler. A deliberate `reject` is not one.
        failures: u32,
    },
}

impl Outcome {
    pub(crate) fn retry(message: &Message, delay: Duration, failures: u32) -> Self {
        let headers = message.headers_for_copy(failures, None);
        Self::Retry {
            subscription: message.subscription_name(),
            delay,
            headers,
            failures,
        }
    }

    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Ack => "ack",
            Self::Retry { .. } => "retry",
            Self::Reject { .. } => "reject",
        }
    }
}
