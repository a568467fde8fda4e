//! The ledger under its lock. Every change goes through here, so that no waiting task misses one.

use std::pin::pin;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::gate::Gate;
use super::ledger::Ledger;
use super::throttle::Hold;
use super::throttle::breaker::{self, Breaker};
use super::throttle::turn::Turn;

/// What a task can wait for. They are kept apart so that a message wakes only whom it concerns.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// A message can start, or the gate has moved.
    Work,
    /// There are acks to send.
    Acks,
    /// There are other writes to send.
    Writes,
    /// There is room for more messages, beside this many that are on their way.
    Room(usize),
    /// Something in [`Phase`] has changed.
    Phase,
    /// Anything has changed. For waits that are rare.
    Any,
}

pub(super) struct Monitor<R> {
    state: Mutex<State<R>>,
    workers: usize,
    work: Notify,
    acks: Notify,
    writes: Notify,
    room: Notify,
    phase: Notify,
    any: Notify,
}

struct State<R> {
    ledger: Ledger<R>,
    /// The ledger after the last change.
    seen: Summary,
    /// While a task waits for room: how many messages it has on their way.
    wants_room: Option<usize>,
    wants_any: bool,
}

#[derive(Clone, Copy)]
struct Summary {
    /// `None` while the ledger is steady, which is one phase and is quicker to tell.
    phase: Option<Phase>,
    gate: Gate,
    startable: usize,
    has_acks: bool,
    has_writes: bool,
}

/// What changes seldom in a busy subscription.
#[derive(Clone, Copy, PartialEq)]
struct Phase {
    gate: Gate,
    hold: Option<Hold>,
    is_standby: bool,
    breaker: Option<breaker::State>,
    is_empty: bool,
    is_idle: bool,
    next_retry: Option<Instant>,
}

impl Summary {
    fn of<R: Clone>(ledger: &Ledger<R>) -> Self {
        let throttle = ledger.throttle();
        Self {
            gate: ledger.gate(),
            phase: (!ledger.is_steady()).then(|| Phase {
                gate: ledger.gate(),
                hold: throttle.hold(),
                is_standby: throttle.turn == Turn::Standby,
                breaker: throttle.breaker.as_ref().map(Breaker::state),
                is_empty: ledger.is_empty(),
                is_idle: ledger.is_idle(),
                next_retry: ledger.waiting().next_retry(),
            }),
            startable: ledger.startable(),
            has_acks: !ledger.unsettled().acks().is_empty(),
            has_writes: ledger.unsettled().has_unsent(),
        }
    }
}

impl<R: Clone> Monitor<R> {
    pub(super) fn new(ledger: Ledger<R>, workers: usize) -> Self {
        let seen = Summary::of(&ledger);
        Self {
            state: Mutex::new(State {
                ledger,
                seen,
                wants_room: None,
                wants_any: false,
            }),
            workers,
            work: Notify::new(),
            acks: Notify::new(),
            writes: Notify::new(),
            room: Notify::new(),
            phase: Notify::new(),
            any: Notify::new(),
        }
    }

    pub(super) fn read<T>(&self, look: impl FnOnce(&Ledger<R>) -> T) -> T {
        look(&self.state.lock().ledger)
    }

    /// Changes the ledger, and wakes the tasks that were waiting for the result.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Ledger<R>) -> T) -> T {
        let mut guard = self.state.lock();
        let State {
            ledger,
            seen,
            wants_room,
            wants_any,
        } = &mut *guard;
        let result = change(ledger);
        ledger.advance();
        let now = Summary::of(ledger);
        let new_work = now
            .startable
            .saturating_sub(seen.startable)
            .min(self.workers);
        let signals = [
            (&self.work, now.gate != seen.gate),
            (&self.acks, now.has_acks && !seen.has_acks),
            (&self.writes, now.has_writes && !seen.has_writes),
            (
                &self.room,
                wants_room
                    .take_if(|requested| ledger.room(*requested) > 0)
                    .is_some(),
            ),
            (&self.phase, now.phase != seen.phase),
            (&self.any, std::mem::take(wants_any)),
        ];
        *seen = now;
        drop(guard);

        for _ in 0..new_work {
            self.work.notify_one();
        }
        for &(notify, is_due) in &signals {
            if is_due {
                notify.notify_waiters();
            }
        }
        result
    }

    /// Waits until `check` gives a value, asking again at each `signal`.
    pub(super) async fn wait<T>(
        &self,
        signal: Signal,
        mut check: impl FnMut(&Ledger<R>) -> Option<T>,
    ) -> T {
        self.poll(signal, || {
            let mut state = self.state.lock();
            let value = check(&state.ledger);
            match signal {
                _ if value.is_some() => {}
                Signal::Room(requested) => {
                    state.wants_room = Some(state.wants_room.unwrap_or(requested).min(requested));
                }
                Signal::Any => state.wants_any = true,
                _ => {}
            }
            value
        })
        .await
    }

    /// [`wait`](Self::wait), for a condition.
    pub(super) async fn wait_until(&self, signal: Signal, holds: impl Fn(&Ledger<R>) -> bool) {
        self.wait(signal, |ledger| holds(ledger).then_some(()))
            .await;
    }

    /// Like [`wait`](Self::wait), for a check that takes what it finds. Not for `Room` or `Any`.
    pub(super) async fn take<T>(
        &self,
        signal: Signal,
        mut take: impl FnMut(&mut Ledger<R>) -> Option<T>,
    ) -> T {
        self.poll(signal, || self.update(&mut take)).await
    }

    async fn poll<T>(&self, signal: Signal, mut check: impl FnMut() -> Option<T>) -> T {
        let notify = match signal {
            Signal::Work => &self.work,
            Signal::Acks => &self.acks,
            Signal::Writes => &self.writes,
            Signal::Room(_) => &self.room,
            Signal::Phase => &self.phase,
            Signal::Any => &self.any,
        };
        loop {
            let mut notified = pin!(notify.notified());
            notified.as_mut().enable();
            if let Some(value) = check() {
                return value;
            }
            notified.await;
        }
    }
}
