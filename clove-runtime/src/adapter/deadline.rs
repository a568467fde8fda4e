//! Waits that end.

use std::time::Duration;

use tokio::time::Instant;

use crate::Result;

/// Fails with "no answer within .." if `work` takes longer than `limit`.
pub async fn within<T, E: Into<crate::Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    match tokio::time::timeout(limit, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(format!("no answer within {limit:?}").into()),
    }
}

/// Repeats `attempt`, with short pauses, until it succeeds or `deadline` comes. For a publisher that waits
/// out a reconnect.
pub async fn keep_trying<T, F: Future<Output = Result<T>>>(
    deadline: Instant,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut failures = 0;
    loop {
        let attempted = tokio::time::timeout_at(deadline, attempt()).await;
        let error =
            match attempted.unwrap_or_else(|_| Err("the broker did not answer in time".into())) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
        failures += 1;
        let resume = Instant::now() + super::Backoff::RECONNECT.delay(failures.min(3));
        if resume >= deadline {
            return Err(error);
        }
        tokio::time::sleep_until(resume).await;
    }
}
