//! The server's clock, as far as the times that it puts on messages show it.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long a message may take to get here and still tell the time.
const MAX_LAG: Duration = Duration::from_millis(20);

/// Gives the earliest that the server's clock can read, so a delay measured by it is never short.
///
/// That clock can step back, and a new leader's can be behind. So a message is timed only by a reading
/// from that message or a later one.
#[derive(Default)]
pub(super) struct ServerClock(Mutex<Option<Reading>>);

#[derive(Clone, Copy)]
struct Reading {
    sequence: u64,
    stored: Duration,
    seen_at: Instant,
}

impl Reading {
    fn now(self) -> Duration {
        self.stored + self.seen_at.elapsed()
    }
}

impl ServerClock {
    /// Since 1970. Zero until it has been set.
    pub(super) fn now(&self) -> Duration {
        self.0.lock().map_or(Duration::ZERO, Reading::now)
    }

    /// Whether it needs a fresh reading to time this message. One that seems to come from the past
    /// may have waited, or the clock may have stepped back.
    pub(super) fn is_in_doubt(&self, sequence: u64, stored: Duration) -> bool {
        self.0
            .lock()
            .is_none_or(|last| sequence > last.sequence && stored + MAX_LAG < last.now())
    }

    /// Takes the time from a message, if it is the latest so far.
    pub(super) fn observe(&self, sequence: u64, stored: Duration) {
        let mut last = self.0.lock();
        if last.is_none_or(|last| sequence > last.sequence) {
            *last = Some(Reading {
                sequence,
                stored,
                seen_at: Instant::now(),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn is_never_ahead_of_the_server_for_a_message_that_it_has_observed() {
        let mut rng = fastrand::Rng::with_seed(24);
        let clock = ServerClock::default();
        let mut server = Duration::from_secs(1_000_000);
        for sequence in 1..2000 {
            server -= Duration::from_millis(rng.u64(..3) * rng.u64(..100));
            let stored = server;
            let lag = Duration::from_millis(rng.u64(..50));
            tokio::time::advance(lag).await;
            server += lag;
            clock.observe(sequence, stored);
            clock.observe(sequence - 1, server + lag);
            assert!((server - lag..=server).contains(&clock.now()));
        }
    }
}
