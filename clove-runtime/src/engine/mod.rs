//! Runs one subscription: source → inbox → workers → verdicts → source.

mod group;
mod inbox;
mod intake;
mod ledger;
mod pace;
mod settle;
mod upkeep;
mod worker;

use std::sync::Arc;

use futures_util::future::BoxFuture;
pub(crate) use group::Group;
pub use inbox::Inbox;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
pub use worker::in_handler;

use crate::adapter::Source;
use crate::delivery::Consumer;
use crate::error::catching;
use crate::{Health, State};

/// A started subscription, whatever its adapter. Dropping it stops its tasks, as a crash would.
pub(crate) trait Running: Send + Sync {
    fn health(&self) -> Health;
    /// Whether its messages die with the process.
    fn is_in_process(&self) -> bool;
    /// Takes no more from a broker. What only this process holds is still taken.
    fn stop_intake(&self);
    /// Waits until nothing is held or due by `due_by`, then gives the count of messages ever received.
    fn quiet(&self, due_by: Option<Instant>) -> BoxFuture<'_, u64>;
    /// Abandons what still runs, and closes the source. Returns by `deadline`.
    fn finish(&self, deadline: Instant) -> BoxFuture<'_, ()>;
}

struct Engine<S: Source> {
    source: Arc<S>,
    inbox: Arc<Inbox<S::Receipt>>,
    stop: CancellationToken,
    stopped: CancellationToken,
    workers: Mutex<JoinSet<()>>,
    _pump: JoinSet<()>,
}

pub(crate) fn start<S: Source>(source: S, consumer: Arc<Consumer>) -> Box<dyn Running> {
    consumer.status.set(State::Consuming, None);
    let slots = consumer.subscription.max_in_flight;
    let (source, inbox) = (Arc::new(source), Arc::new(Inbox::new(consumer)));
    let (stop, stopped) = (CancellationToken::new(), CancellationToken::new());

    let slice = source.backlog(None).map_or(worker::BROKER_SLICE, |_| worker::IN_PROCESS_SLICE);
    let workers = (0..slots).map(|slot| worker::work(Arc::clone(&inbox), slot, slice)).collect();
    let mut pump = JoinSet::new();
    pump.spawn(exchange(Arc::clone(&source), Arc::clone(&inbox), stop.clone(), stopped.clone()));
    pump.spawn(keep_watch(Arc::clone(&source), Arc::clone(&inbox)));
    Box::new(Engine { source, inbox, stop, stopped, workers: Mutex::new(workers), _pump: pump })
}

/// Everything that moves messages to or from the broker.
async fn exchange<S: Source>(
    source: Arc<S>,
    inbox: Arc<Inbox<S::Receipt>>,
    stop: CancellationToken,
    stopped: CancellationToken,
) {
    let (source, inbox) = (&*source, &*inbox);
    let intake = async {
        intake::run(source, inbox, &stop).await;
        stopped.cancel();
    };
    tokio::join!(intake, settle::acks(source, inbox), settle::copies(source, inbox));
}

async fn keep_watch<S: Source>(source: Arc<S>, inbox: Arc<Inbox<S::Receipt>>) {
    tokio::join!(
        upkeep::renew_leases(&*source, &inbox),
        upkeep::report_long_deliveries(&*source, &inbox)
    );
}

impl<S: Source> Engine<S> {
    fn log_abandoned(&self) {
        let consumer = &self.inbox.consumer;
        // Before the ledger is locked: a source may hold its own lock while it pushes.
        let backlog = self.source.backlog(None).unwrap_or(0);
        let mut ledger = self.inbox.ledger.lock();
        for slot in ledger.slots.iter_mut().filter_map(Option::take) {
            let id = slot.id.as_deref();
            tracing::warn!(
                consumer = consumer.name,
                id,
                "abandoned a delivery unacked at the drain timeout"
            );
        }
        ledger.running = 0;
        let count = ledger.waiting.len() + backlog;
        if count > 0 {
            consumer.meters.dropped(count);
            tracing::warn!(
                consumer = consumer.name,
                count,
                "shut down with {count} message(s) not handled"
            );
        }
        ledger.drop_waiting();
    }
}

impl<S: Source> Running for Engine<S> {
    fn health(&self) -> Health {
        let status = &self.inbox.consumer.status;
        let _long =
            upkeep::long_delivery(&*self.source, &self.inbox).map(|text| status.show(&text));
        let mut row = status.row();
        if row.state == State::Consuming && self.inbox.ledger.lock().is_stalled_by_refusals() {
            row.state = State::Reconnecting;
        }
        row
    }

    fn is_in_process(&self) -> bool {
        self.source.backlog(None).is_some()
    }

    fn stop_intake(&self) {
        self.inbox.ledger.lock().closing = true;
        self.inbox.has_work.notify_waiters();
        if self.source.lease().is_some() {
            self.inbox.update(|ledger| ledger.hand_back_waiting());
        }
        if !self.is_in_process() {
            self.stop.cancel();
            self.inbox.consumer.status.set(State::Stopped, Some("shutting down"));
        }
    }

    fn quiet(&self, due_by: Option<Instant>) -> BoxFuture<'_, u64> {
        Box::pin(async move {
            let (inbox, began) = (&self.inbox, Instant::now());
            loop {
                let received =
                    inbox.until(&inbox.turned, |it| it.is_empty().then_some(it.received)).await;
                if self.source.backlog(due_by).unwrap_or(0) == 0 {
                    return received;
                }
                // Another replica may take what is due, so nothing need ever arrive here.
                let arrival =
                    inbox.until(&inbox.turned, |it| (it.received != received).then_some(()));
                let pause = began.elapsed() / 8 + std::time::Duration::from_millis(1);
                let _ = tokio::time::timeout(pause, arrival).await;
            }
        })
    }

    fn finish(&self, deadline: Instant) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let status = &self.inbox.consumer.status;
            self.stop.cancel();
            let mut workers = std::mem::take(&mut *self.workers.lock());
            // A handler that blocks its thread cannot be cancelled.
            let _ = timeout_at(deadline, workers.shutdown()).await;
            self.log_abandoned();
            let closing = async {
                self.stopped.cancelled().await;
                self.inbox.idle().await;
                catching(self.source.close()).await
            };
            match timeout_at(deadline, closing).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => {
                    status.warn(&format!("the subscription did not close cleanly: {error}"))
                }
                Err(_) => {
                    let count = self.inbox.ledger.lock().unsettled();
                    status.warn(&format!(
                        "the broker did not answer in time: {count} verdict(s) are unconfirmed"
                    ));
                }
            }
            status.set(State::Stopped, Some("shut down"));
        })
    }
}
