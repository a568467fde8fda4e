//! The rate limit: each start of a handler takes a permit, and permits come evenly spaced.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::delivery::RatePolicy;
use crate::engine::ledger::Ledger;
use crate::engine::monitor::Signal;
use crate::engine::shared::Shared;

/// Timers are not much finer than this. So a high rate gets several permits at a time, and a permit
/// that is used this late does not delay the next.
const RESOLUTION: Duration = Duration::from_millis(5);
/// A broker that pushes may send a message before its permit. It should not wait here for longer.
const FAR_OFF: Duration = Duration::from_secs(60);

pub(in crate::engine) struct Permits {
    available: usize,
    /// This many are added at each `interval`.
    step: usize,
    interval: Duration,
}

impl Permits {
    pub(super) fn new(rate: RatePolicy) -> Self {
        let step = (RESOLUTION.div_duration_f64(rate.period) * f64::from(rate.starts)).ceil();
        Self {
            available: 1,
            step: step as usize,
            interval: rate.period.mul_f64(step / f64::from(rate.starts)),
        }
    }

    pub(in crate::engine) fn available(&self) -> usize {
        self.available
    }

    /// The most that are ever available.
    pub(in crate::engine) fn burst(&self) -> usize {
        2 * self.step - 1
    }

    pub(super) fn take(&mut self) {
        self.available -= 1;
    }

    pub(super) fn forfeit(&mut self) {
        self.available = 0;
    }

    pub(super) fn is_next_far_off(&self) -> bool {
        self.available == 0 && self.interval > FAR_OFF
    }
}

/// Adds permits as they are used. An idle subscription saves none up.
pub(in crate::engine) async fn grant_permits<R: Clone>(shared: &Shared<R>) {
    if shared.consumer.rate.is_none() {
        return;
    }
    let mut granted_at = Instant::now();
    loop {
        let has_space = |ledger: &Ledger<R>| {
            let permits = ledger.throttle().permits.as_ref()?;
            (permits.available < permits.step).then_some(permits.interval)
        };
        let interval = shared.ledger.wait(Signal::Any, has_space).await;
        if granted_at.elapsed() > RESOLUTION {
            granted_at = Instant::now();
        }
        granted_at += interval;
        sleep_until(granted_at).await;
        shared.ledger.update(|ledger| {
            if let Some(permits) = &mut ledger.throttle_mut().permits {
                permits.available += permits.step;
            }
        });
    }
}
