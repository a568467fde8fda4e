//! How often a failed message is tried again, and how long it waits.

use std::fmt;
use std::time::Duration;

use humantime::format_duration;

use crate::clock::WallTime;
use crate::error::Request;
use crate::{Error, Message, Outcome, text};

const DAY: Duration = Duration::from_secs(24 * 3600);
const LONGEST_RETRY_DELAY: Duration = DAY.saturating_mul(30);
/// A handler that always defers must not spin.
const SHORTEST_DEFERRAL: Duration = Duration::from_millis(1);
/// For a deferred message and for a delayed publish.
pub(crate) const LONGEST_DELAY: Duration = DAY.saturating_mul(366);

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

/// A consumer's `retry(..)` option.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// Runs of the handler, the first included. `None` leaves the limit to `within`.
    pub attempts: Option<u32>,
    /// How long after the first failure the retries go on.
    pub within: Option<Duration>,
    /// `None` retries at once.
    pub backoff: Option<Backoff>,
}

impl RetryPolicy {
    pub(crate) const ONCE: Self = Self {
        attempts: Some(1),
        within: None,
        backoff: None,
    };

    pub(crate) fn retries(&self) -> bool {
        self.attempts != Some(1)
    }

    /// The verdict on a message whose handler returned `error`. A failure that `is_excused` spends no
    /// attempt.
    pub(crate) fn judge(&self, message: &Message, error: &Error, is_excused: bool) -> Outcome {
        let reject = |reason: &str| Outcome::Reject {
            reason: text::bounded(reason),
            failures: message.failures(),
        };
        match error.request() {
            Some(Request::Reject(reason)) => reject(reason),
            Some(Request::Defer(delay)) if *delay > LONGEST_DELAY => reject(&format!(
                "Deferred for {}s, over the limit of a year",
                delay.as_secs()
            )),
            Some(Request::Defer(delay)) => {
                Outcome::retry(message, SHORTEST_DEFERRAL.max(*delay), message.failures())
            }
            Some(Request::RetryAfter(delay)) => self.fail(message, error, Some(*delay), is_excused),
            None => self.fail(message, error, None, is_excused),
        }
    }

    fn fail(
        &self,
        message: &Message,
        error: &Error,
        delay: Option<Duration>,
        is_excused: bool,
    ) -> Outcome {
        let failures = if is_excused {
            message.failures()
        } else {
            message.attempt()
        };
        let reject = |reason: String| Outcome::Reject {
            reason: text::bounded(&reason),
            failures,
        };
        let now = WallTime::now();
        let first_failure = message.first_failure().unwrap_or(now);
        let time_left = self
            .within
            .unwrap_or(Duration::MAX)
            .saturating_sub(now.since(first_failure));
        let has_no_attempt = !is_excused && self.attempts.is_some_and(|limit| failures >= limit);
        if has_no_attempt && !self.retries() {
            return reject(error.to_string());
        }
        if has_no_attempt || time_left.is_zero() {
            return reject(format!(
                "Retries exhausted after {failures} attempt(s): {error}"
            ));
        }
        // An open breaker does the waiting. The last backoff is cut short to end on the deadline.
        let backoff = self
            .backoff
            .filter(|_| !is_excused)
            .map(|backoff| backoff.delay(failures));
        let delay = delay.unwrap_or(backoff.unwrap_or_default().min(time_left));
        if delay > LONGEST_RETRY_DELAY {
            let seconds = delay.as_secs();
            return reject(format!(
                "Asked for a retry after {seconds}s, over the limit of 30 days: {error}"
            ));
        }
        let mut outcome = Outcome::retry(message, delay, failures);
        if let (Outcome::Retry { headers, .. }, Some(_)) = (&mut outcome, self.within) {
            Message::stamp_first_failure(headers, first_failure);
        }
        outcome
    }
}

/// Says how long the retries last.
impl fmt::Display for RetryPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let within = self.within.unwrap_or(Duration::MAX);
        match (self.attempts, self.backoff) {
            (Some(1), _) => f.write_str("none"),
            (None, _) => write!(f, "for {}", format_duration(within)),
            (Some(attempts), None) => write!(f, "{attempts} attempts with no wait"),
            (Some(attempts), Some(backoff)) => {
                let longest = backoff.longest_total(attempts - 1).min(within);
                write!(
                    f,
                    "{attempts} attempts over at most {}",
                    format_duration(longest)
                )
            }
        }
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
        if self.jitter {
            delay / 2 + (delay / 2).mul_f64(fastrand::f64())
        } else {
            delay
        }
    }

    /// The sum of the first `count` waits, with no jitter.
    fn longest_total(&self, count: u32) -> Duration {
        // By then the waits have stopped growing, unless the factor is next to 1.
        const GROWING: u32 = 1000;
        let plain = Self {
            jitter: false,
            ..*self
        };
        let growing: Duration = (1..=count.min(GROWING)).map(|n| plain.delay(n)).sum();
        let total = growing
            + plain
                .delay(count)
                .saturating_mul(count.saturating_sub(GROWING));
        Duration::from_millis(total.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplies_up_to_the_cap() {
        let (base, max) = (Duration::from_millis(250), Duration::from_millis(1500));
        let backoff = Backoff {
            base,
            factor: 2.0,
            max,
            jitter: false,
        };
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
            let plain = Backoff {
                base,
                factor,
                max: base * fastrand::u32(1..1000),
                jitter: false,
            };
            let failures = fastrand::u32(1..2000);
            let (full, jittered) = (
                plain.delay(failures),
                Backoff {
                    jitter: true,
                    ..plain
                }
                .delay(failures),
            );
            assert!(full <= plain.max && full <= plain.delay(failures + 1));
            assert!(full / 2 <= jittered && jittered <= full);
            *(if jittered < full * 3 / 4 {
                &mut low
            } else {
                &mut high
            }) += 1;
        }
        assert!(low > 2000 && high > 2000, "{low} against {high}");
    }
}
