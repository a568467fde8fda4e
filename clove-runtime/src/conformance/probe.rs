//! What the checks are made of: a consumer that records what it is given.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Connect;
use crate::adapter::Subscription;
use crate::delivery::{Consumer, Handler, Input};
use crate::engine::Group;
use crate::retry::{Backoff, RetryPolicy};
use crate::telemetry::Labels;
use crate::{BoxBus, Bus, Hooks, Message, Publisher, Result, Retries, Trigger};

/// How long to watch for something that should not happen.
const QUIET: Duration = Duration::from_millis(500);
pub(super) const ATTEMPTS: u32 = 3;

/// One check's view of the broker.
pub(super) struct Bench<'a> {
    connect: &'a Connect<'a>,
    pub(super) patience: Duration,
    pub(super) carries_metadata: bool,
    pub(super) publisher: Publisher,
    root: String,
}

impl<'a> Bench<'a> {
    pub(super) fn new(
        connect: &'a Connect<'a>,
        bus: &BoxBus,
        patience: Duration,
        carries_metadata: bool,
    ) -> Self {
        Self {
            connect,
            patience,
            carries_metadata,
            publisher: Publisher::new("conformance", bus.clone()),
            root: format!("conformance.c{:08x}", fastrand::u32(..)),
        }
    }

    /// A channel or pattern that no other check uses.
    pub(super) fn channel(&self, name: &str) -> &'static str {
        format!("{}.{name}", self.root).leak()
    }

    pub(super) fn subscription(&self, channel: &str, name: &'static str) -> Subscription {
        Subscription {
            pattern: channel.contains('*'),
            ..Subscription::new(self.channel(channel), name)
        }
    }

    /// Publishes each number as a message of its own.
    pub(super) async fn publish(&self, channel: &str, numbers: std::ops::Range<u32>) -> Result<()> {
        let channel = self.channel(channel);
        for number in numbers {
            self.publisher.publish_raw(channel, number.to_string()).await?;
        }
        Ok(())
    }

    pub(super) async fn listen(&self, subscription: Subscription) -> Result<Probe> {
        self.consume(subscription, None, |_| async { Ok(()) }).await
    }

    /// Starts a replica with a bus of its own.
    pub(super) async fn consume<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        subscription: Subscription,
        delay: Option<Duration>,
        handle: impl Fn(&Message) -> F + Send + Sync + 'static,
    ) -> Result<Probe> {
        let bus = (self.connect)().await?;
        bus.check(&subscription)?;
        let seen = watch::Sender::new(Vec::new());
        let backoff = delay.map(|base| Backoff { base, factor: 1.0, max: base, jitter: false });
        let recorder = Recorder { seen: seen.clone(), handle };
        let labels =
            Labels { name: "conformance", bus: "conformance", system: "clove", subscription };
        let consumer =
            Consumer::new(labels, bus.capabilities().retries == Retries::Delayed, recorder);
        let consumer = Consumer { retry: RetryPolicy { attempts: ATTEMPTS, backoff }, ..consumer };
        let group = Group(vec![bus.subscribe(&subscription).await?.start(Arc::new(consumer))]);
        Ok(Probe { group, bus, seen, patience: self.patience })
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
        let Input::One(message) = input else { unreachable!("no check uses batches") };
        self.seen
            .send_modify(|seen| seen.push(Seen { message: message.clone(), at: Instant::now() }));
        Box::pin((self.handle)(message))
    }
}

/// A running replica. Dropping it is a crash.
pub(super) struct Probe {
    group: Group,
    bus: BoxBus,
    seen: watch::Sender<Vec<Seen>>,
    patience: Duration,
}

impl Probe {
    pub(super) fn is_in_process(&self) -> bool {
        !self.bus.features.durable
    }

    pub(super) fn seen(&self) -> Vec<Seen> {
        self.seen.borrow().clone()
    }

    pub(super) async fn wait_for(&self, count: usize) -> Result<()> {
        let arrived =
            timeout(self.patience, self.seen.subscribe().wait_for(|seen| seen.len() >= count))
                .await
                .is_ok();
        let (seen, health) = (self.seen.borrow().len(), self.group.health());
        if arrived {
            Ok(())
        } else {
            Err(format!("{seen} of {count} deliveries arrived; {health:?}").into())
        }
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
    seen.iter().filter_map(|seen| str::from_utf8(seen.message.body()).ok()?.parse().ok()).collect()
}

pub(super) fn expect<T: PartialEq + Debug>(what: &str, found: T, wanted: T) -> Result<()> {
    if found == wanted {
        Ok(())
    } else {
        Err(format!("{what} was {found:?}, and should be {wanted:?}").into())
    }
}
