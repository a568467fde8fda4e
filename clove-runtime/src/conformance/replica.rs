//! A consumer that records what it is given.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::bench::expect;
use crate::adapter::{BoxSource, Subscription, Terms};
use crate::delivery::{Consumer, Handler, Input};
use crate::engine::Group;
use crate::retry::{Backoff, RetryPolicy};
use crate::telemetry::Labels;
use crate::{BoxBus, Bus, Health, Hooks, Message, Result, Trigger};

/// How long to watch for something that should not happen.
pub(super) const QUIET: Duration = Duration::from_millis(500);
pub(super) const ATTEMPTS: u32 = 3;

/// A replica that has subscribed, and does not read yet.
pub(super) struct Subscribed {
    pub(super) bus: BoxBus,
    pub(super) source: BoxSource,
    pub(super) subscription: Subscription,
    pub(super) patience: Duration,
}

impl Subscribed {
    pub(super) fn start<F: Future<Output = Result<()>> + Send + 'static>(
        self,
        delay: Option<Duration>,
        handle: impl Fn(&Message) -> F + Send + Sync + 'static,
    ) -> Replica {
        let Self {
            bus,
            source,
            subscription,
            patience,
        } = self;
        let seen = watch::Sender::new(Vec::new());
        let backoff = delay.map(|base| Backoff {
            base,
            factor: 1.0,
            max: base,
            jitter: false,
        });
        let recorder = Recorder {
            seen: seen.clone(),
            handle,
        };
        let labels = Labels {
            name: "conformance",
            bus: "conformance",
            system: "clove",
            subscription,
        };
        let consumer = Consumer::new(labels, bus.capabilities().retries, recorder);
        let consumer = Consumer {
            retry: RetryPolicy {
                attempts: Some(ATTEMPTS),
                within: None,
                backoff,
            },
            ..consumer
        };
        let terms = source.terms.clone();
        let group = Group(vec![source.start(Arc::new(consumer))]);
        Replica {
            terms,
            group,
            bus,
            seen,
            patience,
        }
    }
}

#[derive(Clone)]
pub(super) struct Seen {
    pub(super) message: Message,
    pub(super) at: Instant,
}

struct Recorder<H> {
    seen: watch::Sender<Vec<Seen>>,
    handle: H,
}

impl<H, F> Handler for Recorder<H>
where
    H: Fn(&Message) -> F + Send + Sync,
    F: Future<Output = Result<()>> + Send + 'static,
{
    fn call<'a>(
        &'a self,
        input: Input<'a>,
        _: Option<(Trigger, Hooks)>,
    ) -> BoxFuture<'a, Result<()>> {
        let Input::One(message) = input else {
            unreachable!("no check uses batches")
        };
        self.seen.send_modify(|seen| {
            seen.push(Seen {
                message: message.clone(),
                at: Instant::now(),
            })
        });
        Box::pin((self.handle)(message))
    }
}

/// A running replica. Dropping it is a crash.
pub(super) struct Replica {
    pub(super) terms: Terms,
    group: Group,
    bus: BoxBus,
    seen: watch::Sender<Vec<Seen>>,
    patience: Duration,
}

impl Replica {
    pub(super) fn health(&self) -> Health {
        self.group.health().remove(0)
    }

    /// Begins a shutdown.
    pub(super) fn stop_intake(&self) {
        self.group.stop_intake();
    }

    /// Waits until the replica holds nothing, and gives how many messages its source has pushed.
    pub(super) async fn received(&self) -> Result<u64> {
        let received = timeout(self.patience, self.group.0[0].quiet(None)).await;
        Ok(received.map_err(|_| format!("messages stayed unsettled; {:?}", self.health()))?)
    }

    pub(super) fn seen(&self) -> Vec<Seen> {
        self.seen.borrow().clone()
    }

    pub(super) async fn wait_for(&self, count: usize) -> Result<()> {
        let mut seen = self.seen.subscribe();
        if timeout(self.patience, seen.wait_for(|seen| seen.len() >= count))
            .await
            .is_ok()
        {
            return Ok(());
        }
        let arrived = self.seen.borrow().len();
        Err(format!(
            "{arrived} of {count} deliveries arrived; {:?}",
            self.health()
        )
        .into())
    }

    /// Waits for the message whose body is `number`.
    pub(super) async fn wait_for_number(&self, number: u32) -> Result<()> {
        let mut seen = self.seen.subscribe();
        let arrival = seen.wait_for(|seen| numbers(seen).contains(&number));
        if timeout(self.patience, arrival).await.is_ok() {
            return Ok(());
        }
        Err(format!("message {number} did not arrive; {:?}", self.health()).into())
    }

    /// Waits for `count` deliveries, and fails if another follows. Then shuts down.
    pub(super) async fn exactly(self, count: usize) -> Result<Vec<Seen>> {
        self.wait_for(count).await?;
        sleep(QUIET).await;
        let seen = self.stop().await;
        expect("the number of deliveries", seen.len(), count)?;
        Ok(seen)
    }

    pub(super) async fn stop(self) -> Vec<Seen> {
        self.group.shut_down(Instant::now() + self.patience).await;
        self.bus.close().await;
        self.seen()
    }
}

pub(super) fn numbers(seen: &[Seen]) -> Vec<u32> {
    seen.iter()
        .filter_map(|seen| str::from_utf8(seen.message.body()).ok()?.parse().ok())
        .collect()
}

/// The numbers that these replicas handled between them, lowest first.
pub(super) fn sorted(replicas: &[Vec<Seen>]) -> Vec<u32> {
    let mut all = numbers(&replicas.concat());
    all.sort_unstable();
    all
}
