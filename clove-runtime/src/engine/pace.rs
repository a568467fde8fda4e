//! Decides how far to read ahead of the handlers.

use std::time::Duration;

/// How much work, in handler time, may wait in the process.
const HORIZON: Duration = Duration::from_millis(20);
const MAX_MESSAGES: usize = 2048;
pub(super) const MAX_BYTES: usize = 4 * 1024 * 1024;

/// Recent handler times and message sizes.
#[derive(Default)]
pub(super) struct Pace {
    handler_time: Duration,
    message_size: usize,
    /// Slow start, as in TCP: each message handled allows one more to be read ahead.
    handled: usize,
}

impl Pace {
    pub(super) fn handled(&mut self, took: Duration) {
        self.handler_time = if self.handled == 0 {
            took
        } else {
            (self.handler_time * 7 + took) / 8
        };
        self.handled = self.handled.saturating_add(1);
    }

    /// The estimate rises at once and falls slowly, because too low an estimate costs memory.
    pub(super) fn received(&mut self, average_size: usize) {
        self.message_size = average_size.max(self.message_size - self.message_size / 4);
    }

    /// Starts again from nothing, after reading ahead turned out to be a mistake.
    pub(super) fn reset(&mut self) {
        self.handled = 0;
    }

    /// How many messages may wait while `slots` handlers run.
    pub(super) fn ahead(&self, slots: usize) -> usize {
        let by_time = HORIZON.div_duration_f32(self.handler_time) * slots as f32;
        let by_size = MAX_BYTES / self.message_size.max(1);
        (by_time as usize)
            .min(by_size)
            .min(self.handled)
            .min(MAX_MESSAGES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(count: usize, took: Duration, size: usize) -> Pace {
        let mut pace = Pace::default();
        pace.received(size);
        (0..count).for_each(|_| pace.handled(took));
        pace
    }

    #[test]
    fn follows_the_handler_and_the_payload() {
        assert_eq!(Pace::default().ahead(64), 0);
        assert_eq!(after(5000, Duration::ZERO, 200).ahead(1), MAX_MESSAGES);
        assert_eq!(after(5000, Duration::from_millis(50), 200).ahead(1), 0);
        assert_eq!(after(5000, Duration::ZERO, 1 << 20).ahead(1), 4);
    }

    #[test]
    fn never_exceeds_a_bound() {
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..2000 {
            let took = Duration::from_nanos(1 << rng.u32(..42));
            let (count, size, slots) = (rng.usize(..200), 1 << rng.u32(..24), rng.usize(1..1000));
            let ahead = after(count, took, size).ahead(slots);
            assert!(ahead <= count && ahead * size <= MAX_BYTES);
            assert!(took * ahead as u32 <= HORIZON.mul_f32(1.001) * slots as u32);
        }
    }
}
