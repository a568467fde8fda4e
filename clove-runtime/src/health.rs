//! What each subscription is doing, for probes and logs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::Serialize;

use crate::log_limit::LogLimit;
use crate::subscription::Subscription;
use crate::text;

const MAX_DETAILS: usize = 4;

/// One subscription's row in [`App::health`](crate::App::health).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// The bus's name.
    pub bus: String,
    /// The consumer's display name, such as `billing/order_created`.
    pub consumer: String,
    /// The channel or pattern.
    pub channel: String,
    /// The subscription's name.
    pub subscription: String,
    /// Whether messages are being taken.
    pub state: State,
    /// What is wrong, if anything is: a lost connection, a refused write, a very slow handler.
    pub detail: Option<String>,
    /// When `state` last changed. Serialized as RFC 3339.
    #[serde(serialize_with = "text::rfc3339")]
    pub since: SystemTime,
}

/// Whether a subscription is taking messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// It is.
    Consuming,
    /// An operator has paused it, or its breaker is open. `detail` says which.
    Paused,
    /// Only one replica is active at a time, and it is another.
    Standby,
    /// The broker cannot be reached, or refuses what consuming needs. Clove keeps trying.
    Reconnecting,
    /// It has not been started, it has been shut down, or one of its tasks has died.
    Stopped,
}

/// The live record behind a [`Health`] row.
pub(crate) struct Status {
    row: Mutex<Health>,
    /// What `row` says in place of `Consuming`.
    hold: Mutex<Option<Hold>>,
    problems: Mutex<BTreeMap<u64, String>>,
    next_problem: AtomicU64,
    log: LogLimit,
}

struct Hold {
    state: State,
    detail: String,
    since: SystemTime,
}

impl Status {
    pub(crate) fn new(bus: &str, consumer: &str, subscription: &Subscription) -> Arc<Self> {
        let row = Health {
            bus: bus.to_owned(),
            consumer: consumer.to_owned(),
            channel: subscription.channel.to_owned(),
            subscription: subscription.name.to_owned(),
            state: State::Stopped,
            detail: Some("not started".to_owned()),
            since: SystemTime::now(),
        };
        Arc::new(Self {
            row: Mutex::new(row),
            hold: Mutex::default(),
            problems: Mutex::default(),
            next_problem: AtomicU64::new(0),
            log: LogLimit::for_consumer(consumer),
        })
    }

    pub(crate) fn start(&self) {
        self.row.lock().set(State::Consuming, None);
    }

    /// After this, the connection no longer matters.
    pub(crate) fn stop(&self, detail: &str) {
        self.row.lock().set(State::Stopped, Some(detail));
    }

    pub(crate) fn connected(&self) {
        let mut row = self.row.lock();
        if row.state == State::Reconnecting {
            row.set(State::Consuming, None);
            let Health { bus, consumer, .. } = row.clone();
            drop(row);
            tracing::info!(bus, consumer, "consuming again");
        }
    }

    /// Returns whether it was connected until now.
    pub(crate) fn disconnected(&self, cause: &str) -> bool {
        let mut row = self.row.lock();
        let before = row.state;
        if before == State::Stopped {
            return false;
        }
        row.set(State::Reconnecting, Some(cause));
        drop(row);
        self.warn(&format!("reconnecting: {cause}"));
        before != State::Reconnecting
    }

    /// Sets why the subscription takes no messages although it is connected, and logs a change.
    pub(crate) fn set_hold(&self, reason: Option<(State, String)>) {
        let mut hold = self.hold.lock();
        let before = hold.take();
        let since = before.as_ref().map(|hold| (hold.state, hold.since));
        *hold = reason.map(|(state, detail)| Hold {
            state,
            detail: text::bounded(&detail),
            since: since
                .filter(|(was, _)| *was == state)
                .map_or_else(SystemTime::now, |it| it.1),
        });
        if hold.as_ref().map(|hold| hold.state) == before.map(|hold| hold.state) {
            return;
        }
        let change = hold
            .as_ref()
            .map_or("active".to_owned(), |hold| text::printable(&hold.detail));
        drop(hold);
        let mut row = self.row.lock();
        if row.state == State::Consuming {
            row.since = SystemTime::now();
        }
        let Health { bus, consumer, .. } = row.clone();
        drop(row);
        if let Some(suppressed) = self.log.admit() {
            tracing::info!(bus, consumer, suppressed, "{change}");
        }
    }

    pub(crate) fn row(&self) -> Health {
        let mut row = self.row.lock().clone();
        if let Some(hold) = self
            .hold
            .lock()
            .as_ref()
            .filter(|_| row.state == State::Consuming)
        {
            row.set(hold.state, Some(&hold.detail));
            row.since = hold.since;
        }
        let mut details = Vec::from_iter(row.detail.take());
        for problem in self.problems.lock().values() {
            if details.len() < MAX_DETAILS && !details.contains(problem) {
                details.push(problem.clone());
            }
        }
        row.detail = (!details.is_empty()).then(|| details.join("; "));
        row
    }

    /// Logs `problem`, at a bounded rate.
    pub(crate) fn warn(&self, problem: &str) {
        if let Some(suppressed) = self.log.admit() {
            let Health { bus, consumer, .. } = self.row.lock().clone();
            let problem = text::bounded(problem);
            tracing::warn!(bus, consumer, suppressed, "{}", text::printable(&problem));
        }
    }

    /// Shows `problem` in the row's detail until the result is dropped.
    pub(crate) fn show(self: &Arc<Self>, problem: &str) -> HealthGuard {
        let id = self.next_problem.fetch_add(1, Ordering::Relaxed);
        self.problems.lock().insert(id, text::bounded(problem));
        HealthGuard {
            status: Arc::clone(self),
            id,
        }
    }

    /// [`warn`](Self::warn) and [`show`](Self::show).
    pub(crate) fn report(self: &Arc<Self>, problem: &str) -> HealthGuard {
        self.warn(problem);
        self.show(problem)
    }
}

impl Health {
    fn set(&mut self, state: State, detail: Option<&str>) {
        if self.state != state {
            self.since = SystemTime::now();
        }
        self.state = state;
        self.detail = detail.map(text::bounded);
    }
}

/// Keeps a problem in a subscription's health for as long as it lives.
#[must_use = "the problem leaves the health report when this is dropped"]
pub struct HealthGuard {
    status: Arc<Status>,
    id: u64,
}

impl Drop for HealthGuard {
    fn drop(&mut self) {
        self.status.problems.lock().remove(&self.id);
    }
}

/// The first failure that only a restart can mend. Clones are the same.
#[derive(Clone, Default)]
pub(crate) struct Fatal(tokio::sync::watch::Sender<Option<String>>);

impl Fatal {
    pub(crate) fn set(&self, failure: String) {
        self.0.send_modify(|first| {
            first.get_or_insert(failure);
        });
    }

    pub(crate) fn get(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    pub(crate) async fn wait(&self) {
        // It fails only when every sender is gone, and this is one.
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }
}
