//! What holds a subscription back although it has free handlers: an operator's pause, another
//! replica's turn, an open breaker, or a rate limit.
//!
//! Each of the last three has a module, with its state and the task that moves it on.

pub(super) mod breaker;
pub(super) mod rate;
pub(super) mod turn;

use breaker::Breaker;
use rate::Permits;
use tokio::time::Instant;
use turn::Turn;

use crate::delivery::Consumer;

/// Why a subscription is not consuming, as health tells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hold {
    Paused,
    Standby,
    BreakerOpen,
}

#[derive(Default)]
pub(super) struct Throttle {
    pub(super) is_paused: bool,
    pub(super) turn: Turn,
    pub(super) breaker: Option<Breaker>,
    pub(super) permits: Option<Permits>,
}

impl Throttle {
    pub(super) fn new(consumer: &Consumer) -> Self {
        Self {
            is_paused: false,
            turn: if consumer.labels.subscription.exclusive {
                Turn::Standby
            } else {
                Turn::Shared
            },
            breaker: consumer.breaker.map(Breaker::new),
            permits: consumer.rate.map(Permits::new),
        }
    }

    #[inline]
    pub(super) fn is_unused(&self) -> bool {
        matches!(
            self,
            Self {
                is_paused: false,
                turn: Turn::Shared,
                breaker: None,
                permits: None
            }
        )
    }

    pub(super) fn hold(&self) -> Option<Hold> {
        if self.is_paused {
            Some(Hold::Paused)
        } else if self.turn == Turn::Standby {
            Some(Hold::Standby)
        } else if self
            .breaker
            .as_ref()
            .is_some_and(|breaker| !breaker.is_closed())
        {
            Some(Hold::BreakerOpen)
        } else {
            None
        }
    }

    /// Whether nothing starts until someone else acts: an operator, or another replica.
    pub(super) fn is_suspended(&self) -> bool {
        self.is_paused || self.turn == Turn::Standby
    }

    /// Whether the wait is long enough that messages should stay in the broker.
    pub(super) fn pauses_reading(&self) -> bool {
        self.is_paused
            || self
                .breaker
                .as_ref()
                .is_some_and(|breaker| breaker.starts_allowed() == 0)
            || self.permits.as_ref().is_some_and(Permits::is_next_far_off)
    }

    pub(super) fn starts_allowed(&self) -> usize {
        if self.is_suspended() {
            return 0;
        }
        let by_breaker = self
            .breaker
            .as_ref()
            .map_or(usize::MAX, Breaker::starts_allowed);
        by_breaker.min(self.permits.as_ref().map_or(usize::MAX, Permits::available))
    }

    /// The probe that was counted did not start after all.
    pub(super) fn cancel_probe(&mut self) {
        if let Some(breaker) = &mut self.breaker {
            breaker.cancel_probe();
        }
    }

    pub(super) fn count_start(&mut self, now: Instant) {
        if let Some(breaker) = &mut self.breaker {
            breaker.count_start(now);
        }
        if let Some(permits) = &mut self.permits {
            permits.take();
        }
    }
}
