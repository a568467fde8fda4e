//! The in-process bus, for development, tests and services that run as one process.

mod admin;
mod broker;
mod queue;
mod records;
mod routes;
mod source;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use broker::Broker;
use parking_lot::Mutex;
pub use records::Published;
use source::MemorySource;
use tokio::sync::Notify;

use crate::adapter::{BoxSource, Features, Outgoing, Source, Subscription, in_handler, reveal};
use crate::{BoxBus, Bus, Capabilities, DeadLetter, PublishError, Result, Retries};

/// A bus that lives in this process and keeps nothing when it ends.
///
/// It has delayed retries and [patterns](crate::adapter::topic_matches). Clones are the same bus, so
/// two applications that share one behave as replicas.
#[derive(Clone)]
pub struct MemoryBus {
    shared: Arc<Shared>,
    capabilities: Capabilities,
    features: Features,
    capacity: usize,
    publish_timeout: Duration,
}

#[derive(Default)]
struct Shared {
    broker: Mutex<Broker>,
    has_room: Notify,
}

impl MemoryBus {
    /// An empty bus that can do everything.
    pub fn new() -> Self {
        Self {
            shared: Arc::default(),
            capabilities: Capabilities {
                retries: Retries::Delayed,
                patterns: true,
            },
            features: Features::default()
                .delays(true)
                .lock(true)
                .ordering(true)
                .pause(true),
            capacity: 65_536,
            publish_timeout: Duration::from_secs(5),
        }
    }

    /// Claims only what the production broker can do, so that its boot errors show up here. Without
    /// delayed retries it delays no publish, and with no retries it has none of what the `without_`
    /// methods take away.
    pub fn with_capabilities(mut self, capabilities: Capabilities) -> Self {
        self.capabilities = capabilities;
        self
    }

    /// Like a broker that cannot delay a publish.
    pub fn without_delays(mut self) -> Self {
        self.features = self.features.delays(false);
        self
    }

    /// Like a broker on which a consumer cannot be `ordered`.
    pub fn without_ordering(mut self) -> Self {
        self.features = self.features.ordering(false);
        self
    }

    /// Like a broker that cannot keep replicas on standby: no `ordered`, and no `rate` over all of them.
    pub fn without_standby(mut self) -> Self {
        self.features = self.features.lock(false);
        self
    }

    /// Like a broker on which a consumer cannot be paused.
    pub fn without_pause(mut self) -> Self {
        self.features = self.features.pause(false);
        self
    }

    /// How many messages a subscription may queue before publishers wait. The default is 65,536. A
    /// queue is also full at 64 MiB. Handlers may fill it twice over, so that one which publishes to
    /// its own channel is not stuck behind other publishers.
    pub fn capacity(mut self, messages: usize) -> Self {
        self.capacity = messages.max(1);
        self
    }

    /// How long a publisher waits for room before it fails. The default is 5 seconds.
    pub fn publish_timeout(mut self, timeout: Duration) -> Self {
        self.publish_timeout = timeout;
        self
    }

    /// `view` decodes a body.
    pub(crate) fn published(&self, view: impl Fn(&[u8]) -> serde_json::Value) -> Vec<Published> {
        self.shared.broker.lock().records.published(view)
    }

    pub(crate) fn dead(&self) -> Vec<(Subscription, DeadLetter)> {
        self.shared
            .broker
            .lock()
            .records
            .dead()
            .map(|dead| (dead.subscription, dead.letter()))
            .collect()
    }

    /// Takes the message out of `slot`, or names the subscription whose queue is full.
    fn offer(&self, slot: &mut Option<Outgoing>) -> Result<(), &'static str> {
        self.shared
            .broker
            .lock()
            .offer(slot, self.capacity, in_handler)
    }

    #[cold]
    async fn wait_for_room(
        &self,
        mut slot: Option<Outgoing>,
        mut full: &'static str,
    ) -> Result<(), PublishError> {
        let waiting = async {
            loop {
                let room = self.shared.has_room.notified();
                let Err(subscription) = self.offer(&mut slot) else {
                    return;
                };
                full = subscription;
                room.await;
            }
        };
        tokio::time::timeout(self.publish_timeout, waiting).await.map_err(|_| {
            let cause = format!(
                "the queue of subscription {full:?} stayed full for {:?}: speed up its handler, or raise \
                 `MemoryBus::capacity`",
                self.publish_timeout
            );
            PublishError::not_stored(slot.as_ref().map_or("", Outgoing::channel), cause)
        })
    }
}

impl Default for MemoryBus {
    fn default() -> Self {
        Self::new()
    }
}

impl Bus for MemoryBus {
    fn capabilities(&self) -> Capabilities {
        reveal(self);
        self.capabilities
    }

    fn features(&self) -> Features {
        let mut features = self
            .features
            .clone()
            .admin(admin::MemoryAdmin(Arc::clone(&self.shared)));
        if self.capabilities.retries != Retries::Delayed {
            features = features.delays(false);
        }
        if self.capabilities.retries == Retries::None {
            features = features.lock(false).ordering(false).pause(false);
        }
        features
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        // A loop of publishes that never waits must still let the consumers run.
        tokio::task::coop::consume_budget().await;
        let mut slot = Some(message);
        match self.offer(&mut slot) {
            Ok(()) => Ok(()),
            Err(full) => Box::pin(self.wait_for_room(slot, full)).await,
        }
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        let delays = self.capabilities.retries == Retries::Delayed;
        Ok(MemorySource::join(Arc::clone(&self.shared), subscription, delays).boxed())
    }
}

impl fmt::Debug for MemoryBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryBus")
            .field("capabilities", &self.capabilities)
            .finish_non_exhaustive()
    }
}
