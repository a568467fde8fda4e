//! Starts one subscription's tasks, and stops them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::gate::{Demand, Event, Gate};
use super::inbox::Inbox;
use super::ledger::Ledger;
use super::monitor::Signal;
use super::poison::quarantine;
use super::shared::Shared;
use super::source::Source;
use super::terms::Terms;
use super::throttle::{Hold, breaker, rate, turn};
use super::{settle, upkeep, worker};
use crate::delivery::Consumer;
use crate::error::catching;
use crate::retry::Backoff;
use crate::{Health, State};

/// A read that lasted this long had a working connection, so the backoff starts again.
const STABLE_READ: Duration = Duration::from_secs(5);

/// A started subscription, whatever its adapter. Dropping it stops its tasks, as a crash would.
pub(crate) trait Running: Send + Sync {
    fn health(&self) -> Health;
    /// Ahead of the broker, which tells the other replicas.
    fn set_paused(&self, is_paused: bool);
    /// Takes no more from a broker. What only this process holds is still taken.
    fn stop_intake(&self);
    /// Waits until nothing is held or due by `due_by`, then gives the count of messages ever received.
    fn quiet(&self, due_by: Option<Instant>) -> BoxFuture<'_, u64>;
    /// Abandons what still runs, and closes the source. Returns by `deadline`.
    fn finish(&self, deadline: Instant) -> BoxFuture<'_, ()>;
}

struct Engine<S: Source> {
    source: Arc<S>,
    shared: Arc<Shared<S::Receipt>>,
    workers: Mutex<JoinSet<()>>,
    /// Ends once it has closed the source.
    broker_task: Mutex<JoinSet<()>>,
    _upkeep: JoinSet<()>,
}

pub(super) fn start<S: Source>(
    source: S,
    terms: Terms,
    consumer: Arc<Consumer>,
) -> Box<dyn Running> {
    consumer.status.start();
    let runtime = terms.runtime.clone().unwrap_or_else(Handle::current);
    let source = Arc::new(source);
    let shared = Arc::new(Shared::new(Arc::clone(&consumer), terms));

    // A shutdown can come before any task has run, and must not take this replica for a standby.
    if shared.terms.in_process
        && consumer.labels.subscription.exclusive
        && let Some(Ok(true)) = source.lock().now_or_never()
    {
        shared.ledger.update(|ledger| ledger.begin_turn(None));
    }

    let workers = (0..consumer.labels.subscription.max_in_flight)
        .map(|index| supervised(&consumer, worker::work(Arc::clone(&shared), index)));
    let mut broker_task = JoinSet::new();
    let task = talk_to_broker(Arc::clone(&source), Arc::clone(&shared));
    broker_task.spawn_on(supervised(&consumer, task), &runtime);
    let mut upkeep = JoinSet::new();
    let task = keep_up(Arc::clone(&source), Arc::clone(&shared));
    upkeep.spawn_on(supervised(&consumer, task), &runtime);
    Box::new(Engine {
        workers: Mutex::new(workers.collect()),
        broker_task: Mutex::new(broker_task),
        _upkeep: upkeep,
        source,
        shared,
    })
}

/// A panic outside a handler or an adapter's call, as in a log subscriber, leaves the subscription
/// unable to go on.
fn supervised<F: Future<Output = ()>>(
    consumer: &Arc<Consumer>,
    task: F,
) -> impl Future<Output = ()> + use<F> {
    let consumer = Arc::clone(consumer);
    async move {
        let task = async {
            task.await;
            Ok(())
        };
        if let Err(error) = catching(task).await {
            consumer.fail(&error);
        }
    }
}

/// Moves messages from and to the broker. As one task, so that a busy subscription wakes it once.
async fn talk_to_broker<S: Source>(source: Arc<S>, shared: Arc<Shared<S::Receipt>>) {
    let inbox = Inbox(Arc::clone(&shared));
    let talking = async {
        tokio::join!(
            keep_reading(&*source, &inbox),
            settle::send_acks(&*source, &shared),
            settle::send_writes(&*source, &shared),
            turn::take_turns(&*source, &shared),
        )
    };
    let finished = async {
        shared
            .ledger
            .wait_until(Signal::Phase, |ledger| ledger.gate() == Gate::Stopped)
            .await;
        shared
            .ledger
            .wait_until(Signal::Any, Ledger::is_settled)
            .await;
    };
    tokio::select! {
        biased;
        _ = talking => {}
        () = finished => {}
    }
    if shared.consumer.labels.subscription.exclusive {
        turn::unlock(&*source, &shared).await;
    }
    if let Err(error) = catching(source.close()).await {
        shared
            .consumer
            .status
            .warn(&format!("the subscription did not close cleanly: {error}"));
    }
}

async fn keep_reading<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    let Shared {
        consumer, ledger, ..
    } = &*inbox.0;
    let mut failures = 0_u32;
    loop {
        let began = Instant::now();
        let cause = match catching(source.read(inbox)).await {
            Ok(()) => "the broker ended the subscription".to_owned(),
            Err(error) => error.to_string(),
        };
        if consumer.status.disconnected(&cause) {
            consumer.meters.reconnecting();
        }
        // The read may have been too large to arrive in time.
        ledger.update(Ledger::slow_start);
        // Messages may have been lost on their way, and the next turn begins with those.
        ledger.update(Ledger::end_turn);
        failures = if began.elapsed() > STABLE_READ {
            1
        } else {
            failures.saturating_add(1)
        };
        sleep(Backoff::RECONNECT.delay(failures)).await;
    }
}

async fn keep_up<S: Source>(source: Arc<S>, shared: Arc<Shared<S::Receipt>>) {
    tokio::join!(
        quarantine::run(&*source, &shared),
        upkeep::renew_leases(&*source, &shared),
        upkeep::release_long_waits(&shared),
        upkeep::time_retries(&shared),
        upkeep::log_long_deliveries(&shared),
        upkeep::log_holds(&shared),
        breaker::probe_while_open(&shared),
        rate::grant_permits(&shared),
    );
}

impl<S: Source> Running for Engine<S> {
    fn health(&self) -> Health {
        self.shared.show_hold();
        let status = &self.shared.consumer.status;
        let _shown = upkeep::long_delivery(&self.shared).map(|text| status.show(&text));
        let is_full = self.shared.ledger.read(Ledger::has_held_back_enough);
        let _full = is_full
            .then(|| status.show("not reading: too many messages are held back behind their keys"));
        let mut row = status.row();
        if row.state == State::Consuming && self.shared.ledger.read(Ledger::is_stalled_by_refusals)
        {
            row.state = State::Reconnecting;
        }
        row
    }

    fn set_paused(&self, is_paused: bool) {
        self.shared.set_paused(is_paused);
    }

    fn stop_intake(&self) {
        let ledger = &self.shared.ledger;
        if self.shared.terms.in_process && !ledger.read(|it| it.throttle().is_suspended()) {
            ledger.update(|ledger| ledger.apply(Event::Drain));
        } else {
            ledger.update(|ledger| ledger.apply(Event::Stop));
            self.shared.consumer.status.stop("shutting down");
        }
    }

    fn quiet(&self, due_by: Option<Instant>) -> BoxFuture<'_, u64> {
        let is_quiet = move |ledger: &Ledger<S::Receipt>| {
            let is_too_late = |due| due_by.is_some_and(|limit| due > limit);
            ledger.is_idle()
                && (ledger.throttle().is_paused
                    || ledger.waiting().next_retry().is_none_or(is_too_late))
        };
        Box::pin(async move {
            let ledger = &self.shared.ledger;
            let began = Instant::now();
            loop {
                let received = ledger.wait(Signal::Phase, |it| is_quiet(it).then(|| it.received()));
                let received = received.await;
                let takes_more = ledger.read(|it| {
                    let is_stuck = it.throttle().is_paused || it.has_held_back_enough();
                    it.demand() != Demand::Stopping && !is_stuck
                });
                if !takes_more || self.source.backlog(due_by) == 0 {
                    return received;
                }
                // Another replica may take what is due, so nothing need ever arrive here.
                let arrival = ledger.wait_until(Signal::Phase, |it| it.received() != received);
                let _ = timeout(began.elapsed() / 8 + Duration::from_millis(1), arrival).await;
            }
        })
    }

    fn finish(&self, deadline: Instant) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let Shared {
                consumer, ledger, ..
            } = &*self.shared;
            let name = consumer.labels.name;
            let mut workers = std::mem::take(&mut *self.workers.lock());
            // A handler that blocks its thread cannot be cancelled.
            let _ = timeout_at(deadline, workers.shutdown()).await;
            let (abandoned, dropped) = ledger.update(Ledger::abandon);
            for id in &abandoned {
                let id = id.as_deref();
                tracing::warn!(
                    consumer = name,
                    id,
                    "abandoned a delivery unacked at the drain timeout"
                );
            }

            let mut broker_task = std::mem::take(&mut *self.broker_task.lock());
            if timeout_at(deadline, broker_task.join_next()).await.is_err() {
                let count = ledger.read(|ledger| ledger.unsettled().len());
                consumer.status.warn(&format!(
                    "the broker did not answer in time: {count} verdict(s) are unconfirmed"
                ));
            }
            let is_standby = ledger.read(|ledger| ledger.throttle().hold() == Some(Hold::Standby));
            let count = dropped
                + if is_standby {
                    0
                } else {
                    self.source.backlog(None)
                };
            if count > 0 {
                consumer.meters.dropped(count);
                tracing::warn!(
                    consumer = name,
                    count,
                    "shut down with {count} message(s) not handled"
                );
            }
            consumer.status.stop("shut down");
        })
    }
}
