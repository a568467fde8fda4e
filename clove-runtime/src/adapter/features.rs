//! What a bus declares about itself.

use std::sync::Arc;

use super::admin::Admin;
use crate::retry::Retries;

/// What a bus promises its consumers. [`Features`] has the rest, and can grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether a failed message comes back, and when.
    pub retries: Retries,
    /// Whether a consumer may subscribe to a `pattern(..)`.
    pub patterns: bool,
}

/// What a bus can do beyond its [`Capabilities`]. Start from `Features::default()`.
#[derive(Clone)]
#[must_use]
pub struct Features {
    pub(crate) system: &'static str,
    pub(crate) headers: bool,
    pub(crate) fifo: bool,
    pub(crate) durable: bool,
    pub(crate) delays: bool,
    pub(crate) lock: bool,
    pub(crate) ordering: bool,
    pub(crate) pause: bool,
    pub(crate) admin: Option<Arc<dyn Admin>>,
}

impl Features {
    /// The broker's name in traces: OpenTelemetry's `messaging.system`. The default is `clove`.
    pub fn system(mut self, name: &'static str) -> Self {
        self.system = name;
        self
    }

    /// Whether messages can have headers. If not, Clove adds none of its own. The default is yes.
    pub fn headers(mut self, headers: bool) -> Self {
        self.headers = headers;
        self
    }

    /// Whether a lone consumer gets messages in the order that they were published. The default is
    /// yes.
    pub fn fifo(mut self, fifo: bool) -> Self {
        self.fifo = fifo;
        self
    }

    /// Messages outlive the processes that consume them, and wait for a channel's first subscriptions.
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }

    /// Whether a publish can have a [delay](super::Outgoing::delay). The default is no.
    pub fn delays(mut self, delays: bool) -> Self {
        self.delays = delays;
        self
    }

    /// Whether its sources have a [`lock`](super::Source::lock), which a rate over all replicas needs.
    /// The default is no.
    pub fn lock(mut self, lock: bool) -> Self {
        self.lock = lock;
        self
    }

    /// Whether its sources keep what [`lock`](super::Source::lock) asks for an ordered subscription.
    /// The default is no.
    pub fn ordering(mut self, ordering: bool) -> Self {
        self.ordering = ordering;
        self
    }

    /// Whether its admin can [pause](Admin::set_paused) a subscription. The default is no.
    pub fn pause(mut self, pause: bool) -> Self {
        self.pause = pause;
        self
    }

    /// The bus keeps dead letters, and operators reach them and its counts through `admin`.
    pub fn admin(mut self, admin: impl Admin + 'static) -> Self {
        self.admin = Some(Arc::new(admin));
        self
    }
}

impl Default for Features {
    fn default() -> Self {
        Self {
            system: "clove",
            headers: true,
            fifo: true,
            durable: false,
            delays: false,
            lock: false,
            ordering: false,
            pause: false,
            admin: None,
        }
    }
}
