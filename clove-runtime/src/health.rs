//! What each subscription is doing, for probes and logs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::Serialize;

use crate::adapter::{LogLimit, Subscription};
use crate::text;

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
    /// The broker cannot be reached, or refuses what consuming needs. Clove keeps trying.
    Reconnecting,
    /// It has not been started, or it has been shut down.
    Stopped,
}

/// The live record behind a [`Health`] row.
pub(crate) struct Status {
    row: Mutex<Health>,
    troubles: Mutex<BTreeMap<u64, String>>,
    next_trouble: AtomicU64,
    log: LogLimit,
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
            troubles: Mutex::default(),
            next_trouble: AtomicU64::new(0),
            log: LogLimit::for_consumer(consumer),
        })
    }

    /// Returns the state that it replaces.
    pub(crate) fn set(&self, state: State, detail: Option<&str>) -> State {
        let mut row = self.row.lock();
        if row.state != state {
            row.since = SystemTime::now();
        }
        row.detail = detail.map(text::bounded);
        std::mem::replace(&mut row.state, state)
    }

    pub(crate) fn row(&self) -> Health {
        let mut row = self.row.lock().clone();
        let mut details: Vec<String> = row.detail.take().into_iter().collect();
        for trouble in self.troubles.lock().values() {
            if details.len() < 4 && !details.contains(trouble) {
                details.push(trouble.clone());
            }
        }
        row.detail = (!details.is_empty()).then(|| details.join("; "));
        row
    }

    pub(crate) fn warn(&self, problem: &str) {
        if let Some(suppressed) = self.log.admit() {
            let Health { bus, consumer, .. } = self.row.lock().clone();
            let problem = text::bounded(problem);
            tracing::warn!(bus, consumer, suppressed, "{}", text::printable(&problem));
        }
    }

    /// Shows `problem` in the row's detail until the result is dropped.
    pub(crate) fn show(self: &Arc<Self>, problem: &str) -> Trouble {
        let id = self.next_trouble.fetch_add(1, Ordering::Relaxed);
        self.troubles.lock().insert(id, text::bounded(problem));
        Trouble { status: Arc::clone(self), id }
    }
}

/// A problem that a subscription's health shows for as long as this value lives.
#[must_use = "the problem leaves the health report when this is dropped"]
pub struct Trouble {
    status: Arc<Status>,
    id: u64,
}

impl Drop for Trouble {
    fn drop(&mut self) {
        self.status.troubles.lock().remove(&self.id);
    }
}
