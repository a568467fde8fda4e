//! One check's view of the broker.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Suite;
use super::replica::{Replica, Subscribed};
use crate::adapter::{Admin, Subscription};
use crate::{BoxBus, Bus, Message, Publisher, Result, State};

pub(super) struct Bench<'a, 'b> {
    pub(super) suite: &'a Suite<'b>,
    pub(super) publisher: Publisher,
    root: String,
}

impl<'a, 'b> Bench<'a, 'b> {
    pub(super) fn new(suite: &'a Suite<'b>, bus: &BoxBus) -> Self {
        Self {
            suite,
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
            self.publisher
                .publish_raw(channel, number.to_string())
                .await?;
        }
        Ok(())
    }

    pub(super) async fn listen(&self, subscription: Subscription) -> Result<Replica> {
        self.consume(subscription, None, |_| async { Ok(()) }).await
    }

    /// Starts a replica with a bus of its own. `delay` is its backoff.
    pub(super) async fn consume<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        subscription: Subscription,
        delay: Option<Duration>,
        handle: impl Fn(&Message) -> F + Send + Sync + 'static,
    ) -> Result<Replica> {
        Ok(self.subscribe(subscription).await?.start(delay, handle))
    }

    /// The first half of [`consume`](Self::consume), for a check that changes the source's terms.
    pub(super) async fn subscribe(&self, subscription: Subscription) -> Result<Subscribed> {
        let bus = (self.suite.connect)().await?;
        bus.check(&subscription)?;
        let source = bus.subscribe(&subscription).await?;
        Ok(Subscribed {
            bus,
            source,
            subscription,
            patience: self.suite.patience,
        })
    }

    pub(super) fn is_fifo(&self) -> bool {
        self.publisher.bus().features.fifo
    }

    pub(super) fn admin(&self) -> Result<&dyn Admin> {
        Ok(self
            .publisher
            .bus()
            .features
            .admin
            .as_deref()
            .ok_or("the bus declares no `Admin`")?)
    }

    pub(super) async fn wait_for_state(&self, replica: &Replica, state: State) -> Result<()> {
        self.eventually(|| async { expect("the state", replica.health().state, state) })
            .await
    }

    /// Repeats `attempt` until it succeeds. When patience runs out, gives its last error.
    pub(super) async fn eventually<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let deadline = Instant::now() + self.suite.patience;
        loop {
            let result = attempt().await;
            if result.is_ok() || Instant::now() > deadline {
                return result;
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}

pub(super) fn expect<T: PartialEq + Debug>(what: &str, found: T, wanted: T) -> Result<()> {
    if found == wanted {
        Ok(())
    } else {
        Err(format!("{what} was {found:?}, and should be {wanted:?}").into())
    }
}
