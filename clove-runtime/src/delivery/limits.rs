//! The options that hold a consumer back, and what a breaker is told.

use std::time::Duration;

use crate::Error;

/// A consumer's `breaker` option.
#[derive(Clone, Copy, Debug)]
pub struct BreakerPolicy {
    /// This many failures in a row open it.
    pub failures: u32,
    /// The longest wait between probes.
    pub max: Duration,
}

/// A consumer's `rate` option.
#[derive(Clone, Copy, Debug)]
pub struct RatePolicy {
    /// How many handlers may start in each `period`.
    pub starts: u32,
    /// A second, a minute or an hour.
    pub period: Duration,
    /// Whether each replica has this rate, and not all of them together.
    pub per_replica: bool,
}

/// What one call of a handler says about whatever the handler depends on.
#[derive(Clone, Copy)]
pub(crate) enum CallResult<'a> {
    Success,
    Failure(&'a Error),
    /// Its messages were rejected or deferred, or did not decode.
    Neither,
}

impl<'a> CallResult<'a> {
    /// From the error on each of the call's messages. One success outweighs any failures.
    pub(super) fn of(errors: &[Option<&'a Error>]) -> Self {
        if errors.iter().any(Option::is_none) {
            return Self::Success;
        }
        let failure = errors.iter().flatten().find(|error| error.is_failure());
        failure.map_or(Self::Neither, |error| Self::Failure(error))
    }
}
