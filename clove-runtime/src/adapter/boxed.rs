//! A bus whose adapter's type is hidden.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::bus::Bus;
use super::features::{Capabilities, Features};
use super::wrapper::{reveal, wrapped_by};
use crate::codec::Format;
use crate::engine::BoxSource;
use crate::outgoing::Outgoing;
use crate::subscription::Subscription;
use crate::{PublishError, Result};

/// Any [`Bus`], with its codec and its payload limit. Clones are the same bus.
#[derive(Clone)]
pub struct BoxBus {
    pub(crate) adapter: Arc<dyn DynBus>,
    pub(crate) format: Format,
    pub(crate) features: Features,
    capabilities: Capabilities,
    inner: Option<Box<BoxBus>>,
}

impl BoxBus {
    /// What [`Bus::boxed`] does. An adapter that overrides that with this call is compiled once, in
    /// its own crate, and not again with each change to an application.
    pub fn new(bus: impl Bus) -> Self {
        if let Some(boxed) = (&bus as &dyn Any).downcast_ref::<Self>() {
            return boxed.clone();
        }
        let inner = wrapped_by(&bus);
        Self {
            format: inner
                .as_ref()
                .map(|inner| inner.format.clone())
                .unwrap_or_default(),
            features: Bus::features(&bus),
            capabilities: bus.capabilities(),
            inner: inner.map(Box::new),
            adapter: Arc::new(bus),
        }
    }

    /// The adapter, or one that it wraps, if that is a `B`.
    pub(crate) fn downcast<B: Bus>(&self) -> Option<&B> {
        (&*self.adapter as &dyn Any)
            .downcast_ref()
            .or_else(|| self.inner.as_ref()?.downcast())
    }
}

impl Bus for BoxBus {
    fn capabilities(&self) -> Capabilities {
        reveal(self);
        self.capabilities
    }

    fn publish(&self, message: Outgoing) -> impl Future<Output = Result<(), PublishError>> + Send {
        self.adapter.publish_boxed(message)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        self.adapter.subscribe_boxed(subscription).await
    }

    fn features(&self) -> Features {
        self.features.clone()
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        self.adapter.check_boxed(subscription)
    }

    fn matches(&self, pattern: &str, channel: &str) -> bool {
        self.adapter.matches_boxed(pattern, channel)
    }

    fn close(&self) -> impl Future<Output = ()> + Send {
        self.adapter.close_boxed()
    }

    fn boxed(self) -> Self {
        self
    }
}

impl fmt::Debug for BoxBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoxBus").finish_non_exhaustive()
    }
}

/// [`Bus`] as a trait object.
pub(crate) trait DynBus: Any + Send + Sync {
    fn publish_boxed(&self, message: Outgoing) -> BoxFuture<'_, Result<(), PublishError>>;
    fn subscribe_boxed<'a>(&'a self, to: &'a Subscription) -> BoxFuture<'a, Result<BoxSource>>;
    fn check_boxed(&self, subscription: &Subscription) -> Result<()>;
    fn matches_boxed(&self, pattern: &str, channel: &str) -> bool;
    fn close_boxed(&self) -> BoxFuture<'_, ()>;
}

impl<B: Bus> DynBus for B {
    fn publish_boxed(&self, message: Outgoing) -> BoxFuture<'_, Result<(), PublishError>> {
        Box::pin(self.publish(message))
    }

    fn subscribe_boxed<'a>(&'a self, to: &'a Subscription) -> BoxFuture<'a, Result<BoxSource>> {
        Box::pin(self.subscribe(to))
    }

    fn check_boxed(&self, subscription: &Subscription) -> Result<()> {
        self.check(subscription)
    }

    fn matches_boxed(&self, pattern: &str, channel: &str) -> bool {
        self.matches(pattern, channel)
    }

    fn close_boxed(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.close())
    }
}
