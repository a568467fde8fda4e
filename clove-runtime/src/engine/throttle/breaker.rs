//! The circuit breaker: after some failures in a row it stops reading, and then tries one message at
//! a time, a *probe*, until one succeeds.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::Message;
use crate::delivery::{BreakerPolicy, CallResult};
use crate::engine::ledger::Ledger;
use crate::engine::monitor::Signal;
use crate::engine::shared::Shared;
use crate::retry::Backoff;

const FIRST_WAIT: Duration = Duration::from_secs(1);
/// How many failed messages are remembered, so that the next probe can be another.
const MAX_FAILED: usize = 63;
/// How long to wait for a message that has not failed, once there is one that has.
const SEARCH_TIME: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum State {
    Closed,
    /// Waiting until the next probe.
    Open,
    /// The probe is the next message that has not failed lately.
    ProbeNew,
    /// None has come, so the probe is any message.
    ProbeAny,
    /// The probe is running.
    Probing,
}

pub(in crate::engine) struct Breaker {
    policy: BreakerPolicy,
    state: State,
    /// In a row: while closed, of any handler, and then of the probes.
    failures: u32,
    failed_messages: VecDeque<u64>,
    last_error: String,
    /// When it last opened or began a probe.
    since: Option<Instant>,
}

impl Breaker {
    pub(super) fn new(policy: BreakerPolicy) -> Self {
        Self {
            policy,
            state: State::Closed,
            failures: 0,
            failed_messages: VecDeque::new(),
            last_error: String::new(),
            since: None,
        }
    }

    /// Takes the result of a handler that began at `began`. Returns whether a failure is excused,
    /// and so spends no attempt.
    pub(in crate::engine) fn observe(
        &mut self,
        result: CallResult<'_>,
        messages: &[Message],
        began: Instant,
    ) -> bool {
        // It was already running when the breaker opened, so it says nothing of the present.
        if self.since.is_some_and(|since| began < since)
            || !matches!(self.state, State::Closed | State::Probing)
        {
            return true;
        }
        let is_probe = self.state == State::Probing;
        match result {
            CallResult::Success => {
                self.state = State::Closed;
                self.failures = 0;
                self.failed_messages.clear();
            }
            CallResult::Failure(error) => self.count_failure(error.to_string(), messages),
            CallResult::Neither => self.cancel_probe(),
        }
        // The failure that opens it counts as the outage's too.
        is_probe || self.state == State::Open
    }

    fn count_failure(&mut self, error: String, messages: &[Message]) {
        self.last_error = error;
        self.failed_messages
            .extend(messages.iter().take(MAX_FAILED).map(fingerprint));
        self.failed_messages
            .drain(..self.failed_messages.len().saturating_sub(MAX_FAILED));
        self.failures = self.failures.saturating_add(1);
        if self.state == State::Closed {
            if self.failures < self.policy.failures {
                return;
            }
            self.failures = 0;
            self.since = Some(Instant::now());
        }
        self.state = State::Open;
    }

    pub(super) fn count_start(&mut self, now: Instant) {
        if self.state != State::Closed {
            self.state = State::Probing;
            self.since = Some(now);
        }
    }

    pub(super) fn cancel_probe(&mut self) {
        if self.state == State::Probing {
            self.state = State::ProbeNew;
        }
    }

    pub(super) fn starts_allowed(&self) -> usize {
        match self.state {
            State::Closed => usize::MAX,
            State::ProbeNew | State::ProbeAny => 1,
            State::Open | State::Probing => 0,
        }
    }

    /// Whether `message` may be the next to start.
    pub(in crate::engine) fn accepts(&self, message: &Message) -> bool {
        self.state != State::ProbeNew || !self.failed_messages.contains(&fingerprint(message))
    }

    /// While it is not closed: how many messages to fetch, so that one has not failed lately.
    pub(in crate::engine) fn candidates(&self) -> Option<usize> {
        (!self.is_closed()).then(|| self.failed_messages.len() + 1)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    pub(in crate::engine) fn state(&self) -> State {
        self.state
    }

    pub(in crate::engine) fn last_error(&self) -> &str {
        &self.last_error
    }

    fn wait_before_probe(&self) -> Duration {
        let max = self.policy.max;
        let waits = Backoff {
            base: FIRST_WAIT.min(max),
            factor: 2.0,
            max,
            jitter: true,
        };
        waits.delay(self.failures.saturating_add(1))
    }
}

/// The same for every copy of a message.
fn fingerprint(message: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    match message.id() {
        Some(id) => id.hash(&mut hasher),
        None => message.body().hash(&mut hasher),
    }
    hasher.finish()
}

/// Times the probes.
pub(in crate::engine) async fn probe_while_open<R: Clone>(shared: &Shared<R>) {
    if shared.consumer.breaker.is_none() {
        return;
    }
    loop {
        let next_step = |ledger: &Ledger<R>| {
            let breaker = ledger.throttle().breaker.as_ref()?;
            match breaker.state {
                State::Open => Some((State::Open, breaker.wait_before_probe(), State::ProbeNew)),
                State::ProbeNew if !ledger.is_empty() => {
                    Some((State::ProbeNew, SEARCH_TIME, State::ProbeAny))
                }
                _ => None,
            }
        };
        let (from, wait, to) = shared.ledger.wait(Signal::Phase, next_step).await;
        sleep(wait).await;
        shared.ledger.update(|ledger| {
            if let Some(breaker) = &mut ledger.throttle_mut().breaker
                && breaker.state == from
            {
                breaker.state = to;
            }
        });
    }
}
