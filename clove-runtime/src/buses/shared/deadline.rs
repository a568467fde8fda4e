//! Waits that end.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::adapter::Backoff;
use crate::{BrokerError, Error, Result};

/// Fails with "no answer within .." if `work` takes longer than `limit`.
pub(crate) async fn with_timeout<T, E: Into<Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    match timeout(limit, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(BrokerError::unknown(format_args!("no answer within {limit:?}")).into()),
    }
}

/// Repeats `attempt`, with short pauses, until it succeeds or `deadline` comes. For a publisher that
/// waits out a reconnect.
pub(crate) async fn retry_until<T, F: Future<Output = Result<T>>>(
    deadline: Instant,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut failures = 0;
    loop {
        let error = match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error,
            Err(_) => BrokerError::unknown("the broker did not answer in time").into(),
        };
        failures += 1;
        let resume = Instant::now() + Backoff::RECONNECT.delay(failures.min(3));
        if resume >= deadline {
            return Err(error);
        }
        sleep_until(resume).await;
    }
}

/// Refuses an option that is under a millisecond, which brokers read as "for ever", or over a year.
pub(crate) fn check_durations(options: &[(&str, Duration)]) -> Result<()> {
    let sensible = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    match options
        .iter()
        .find(|(_, duration)| !sensible.contains(duration))
    {
        Some((name, duration)) => {
            let text = format!("`{name}` is {duration:?}: set it between 1 ms and a year");
            Err(BrokerError::invalid(text).into())
        }
        None => Ok(()),
    }
}
