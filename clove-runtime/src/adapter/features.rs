//! What a bus declares about itself.

use std::sync::Arc;

use super::admin::Admin;

/// What a bus promises its consumers. [`Features`] has the rest, and can grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether a failed message comes back, and when.
    pub retries: Retries,
    /// Whether a consumer may subscribe to a `pattern(..)`.
    pub patterns: bool,
}

/// What a bus does with a failed message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retries {
    /// It never comes back.
    None,
    /// It comes back at once.
    Immediate,
    /// It comes back after the delay asked for.
    Delayed,
}

/// What a bus can do beyond its [`Capabilities`]. Start from `Features::default()`.
#[derive(Clone)]
#[must_use]
pub struct Features {
    pub(crate) system: &'static str,
    pub(crate) headers: bool,
    pub(crate) fifo: bool,
    pub(crate) durable: bool,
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

    /// The bus keeps dead letters, and operators reach them and its counts through `admin`.
    pub fn admin(mut self, admin: impl Admin + 'static) -> Self {
        self.admin = Some(Arc::new(admin));
        self
    }
}

impl Default for Features {
    fn default() -> Self {
        Self { system: "clove", headers: true, fifo: true, durable: false, admin: None }
    }
}
