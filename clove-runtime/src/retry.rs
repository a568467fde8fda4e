//! How often a failed message is tried again, and how long it waits.

use std::time::Duration;

use crate::{Error, Message, Outcome, text};

const LONGEST_DELAY: Duration = Duration::from_secs(30 * 24 * 3600);

/// A consumer's `retry(..)` option.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// Runs of the handler, the first included.
    pub attempts: u32,
    /// `None` retries at once.
    pub backoff: Option<Backoff>,
}

impl RetryPolicy {
    /// The verdict on a message whose handler returned `error`.
    pub(crate) fn judge(
        &self,
        subscription: &'static str,
        message: &Message,
        error: &Error,
    ) -> Outcome {
        if let Some(reason) = error.reject_reason() {
            return Outcome::Reject { reason: text::bounded(reason), failures: message.failures() };
        }
        let failures = message.attempt();
        if failures >= self.attempts {
            let reason = match self.attempts {
                1 => error.to_string(),
                _ => format!("Retries exhausted after {failures} attempt(s): {error}"),
            };
            return Outcome::Reject { reason: text::bounded(&reason), failures };
        }
        let backoff = || self.backoff.map_or(Duration::ZERO, |backoff| backoff.delay(failures));
        let delay = error.requested_delay().unwrap_or_else(backoff);
        if delay > LONGEST_DELAY {
            let reason = format!(
                "Asked for a retry after {}s, over the limit of 30 days: {error}",
                delay.as_secs()
            );
            return Outcome::Reject { reason: text::bounded(&reason), failures };
        }
        let headers = message.headers_for_copy(failures, None);
        Outcome::Retry { subscription, delay, headers, failures }
    }
}

/// A delay that grows with each failure.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The delay after the first failure.
    pub base: Duration,
    /// What each further failure multiplies it by.
    pub factor: f64,
    /// The longest delay.
    pub max: Duration,
    /// Whether half of each delay is random.
    pub jitter: bool,
}

impl Backoff {
    /// Between tries to reach a broker, or to have it accept a write.
    pub const RECONNECT: Self = Self {
        base: Duration::from_millis(50),
        factor: 2.0,
        max: Duration::from_secs(2),
        jitter: true,
    };

    /// The wait after `failures` failures in a row.
    pub fn delay(&self, failures: u32) -> Duration {
        let growth = self.factor.powf(f64::from(failures.saturating_sub(1)));
        let grown = Duration::try_from_secs_f64(self.base.as_secs_f64() * growth);
        let delay = grown.map_or(self.max, |grown| grown.min(self.max));
        if self.jitter { delay / 2 + (delay / 2).mul_f64(fastrand::f64()) } else { delay }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplies_up_to_the_cap() {
        let (base, max) = (Duration::from_millis(250), Duration::from_millis(1500));
        let backoff = Backoff { base, factor: 2.0, max, jitter: false };
        let delays = [1, 2, 3, 4, u32::MAX].map(|failures| backoff.delay(failures).as_millis());
        assert_eq!(delays, [250, 500, 1000, 1500, 1500]);
    }

    #[test]
    fn jitter_spreads_over_the_upper_half() {
        fastrand::seed(3);
        let (mut low, mut high) = (0, 0);
        for _ in 0..5000 {
            let base = Duration::from_millis(fastrand::u64(1..100_000));
            let factor = 1.0 + fastrand::f64() * 9.0;
            let plain = Backoff { base, factor, max: base * fastrand::u32(1..1000), jitter: false };
            let failures = fastrand::u32(1..2000);
            let (full, jittered) =
                (plain.delay(failures), Backoff { jitter: true, ..plain }.delay(failures));
            assert!(full <= plain.max && full <= plain.delay(failures + 1));
            assert!(full / 2 <= jittered && jittered <= full);
            *(if jittered < full * 3 / 4 { &mut low } else { &mut high }) += 1;
        }
        assert!(low > 2000 && high > 2000, "{low} against {high}");
    }
}
