//! What a source declares about itself.

use std::time::Duration;

use tokio::runtime::Handle;

/// What a source can do beyond reading and settling. The default declares nothing.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Terms {
    pub(crate) lease: Option<Duration>,
    pub(crate) lock_lease: Option<Duration>,
    pub(crate) release: Release,
    pub(crate) max_deliveries: Option<u32>,
    pub(crate) in_process: bool,
    pub(crate) runtime: Option<Handle>,
}

impl Terms {
    /// The broker leaves an unsettled message with this process for this long, unless it is renewed.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = Some(lease);
        self
    }

    /// The lock of an exclusive subscription lapses after this long, unless it is renewed.
    pub fn lock_lease(mut self, lease: Duration) -> Self {
        self.lock_lease = Some(lease);
        self
    }

    /// How messages that no handler has started go back to the broker.
    pub fn release(mut self, release: Release) -> Self {
        self.release = release;
        self
    }

    /// A message is dead-lettered after this many deliveries without a verdict, as when it kills its
    /// process. The source must be able to release, keep a quarantine, and report each message's
    /// [delivery count](crate::Message::with_delivery_count).
    pub fn max_deliveries(mut self, deliveries: u32) -> Self {
        self.max_deliveries = Some(deliveries.max(1));
        self
    }

    /// The messages die with the process, so a shutdown handles the backlog first. A bus that
    /// is neither this nor durable, such as Pub/Sub, has no backlog.
    pub fn in_process(mut self) -> Self {
        self.in_process = true;
        self
    }

    /// Clove calls the source on this runtime, and not on the handlers'. Acks and renewals then go on
    /// while handlers block every thread.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }
}

/// How a broker takes back a message that no handler has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release {
    /// It cannot. Clove handles everything that reaches the inbox, even during a shutdown.
    #[default]
    Never,
    /// As if it had not been delivered.
    Free,
    /// It counts as a delivery, like a crash.
    Counted,
}
