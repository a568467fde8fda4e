//! A bus whose adapter's type is hidden.

use std::any::Any;
use std::fmt;

use futures_util::future::BoxFuture;

use super::{BoxSource, Bus, Capabilities, Outgoing, Subscription};
#[cfg(feature = "dead-letters")]
use super::{Counts, Decide};
use crate::codec::Format;
use crate::{PublishError, Result};

/// Any [`Bus`], with its codec and its payload limit.
pub struct BoxBus {
    pub(crate) adapter: Box<dyn DynBus>,
    pub(crate) format: Format,
}

impl BoxBus {
    /// What [`Bus::boxed`] does. An adapter that overrides that with this call is compiled once, in its own
    /// crate, and not again with each change to an application.
    pub fn new(bus: impl Bus) -> Self {
        Self { adapter: Box::new(bus), format: Format::default() }
    }

    pub(crate) fn downcast<B: Bus>(&self) -> Option<&B> {
        (&*self.adapter as &dyn Any).downcast_ref()
    }
}

impl Bus for BoxBus {
    fn capabilities(&self) -> Capabilities {
        self.adapter.capabilities()
    }

    fn publish(&self, message: Outgoing) -> impl Future<Output = Result<(), PublishError>> + Send {
        self.adapter.publish(message)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        self.adapter.subscribe(subscription).await
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        self.adapter.check(subscription)
    }

    fn matches(&self, pattern: &str, channel: &str) -> bool {
        self.adapter.matches(pattern, channel)
    }

    #[cfg(feature = "dead-letters")]
    async fn visit_dead_letters(
        &self,
        subscriptions: &[Subscription],
        decide: Decide<'_>,
    ) -> Result<bool> {
        self.adapter.visit_dead_letters(subscriptions, decide).await
    }

    #[cfg(feature = "dead-letters")]
    async fn counts(&self, subscription: &Subscription) -> Result<Counts> {
        self.adapter.counts(subscription).await
    }

    #[cfg(feature = "dead-letters")]
    async fn inspect(&self, subscription: &Subscription) -> Result<()> {
        self.adapter.inspect(subscription).await
    }

    fn system(&self) -> &'static str {
        self.adapter.system()
    }

    fn has_headers(&self) -> bool {
        self.adapter.has_headers()
    }

    fn close(&self) -> impl Future<Output = ()> + Send {
        self.adapter.close()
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

/// [`Bus`] with boxed futures.
pub(crate) trait DynBus: Any + Send + Sync {
    fn capabilities(&self) -> Capabilities;
    fn publish(&self, message: Outgoing) -> BoxFuture<'_, Result<(), PublishError>>;
    fn subscribe<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<BoxSource>>;
    fn check(&self, subscription: &Subscription) -> Result<()>;
    fn matches(&self, pattern: &str, channel: &str) -> bool;
    #[cfg(feature = "dead-letters")]
    fn visit_dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
        decide: Decide<'a>,
    ) -> BoxFuture<'a, Result<bool>>;
    #[cfg(feature = "dead-letters")]
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>>;
    #[cfg(feature = "dead-letters")]
    fn inspect<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<()>>;
    fn system(&self) -> &'static str;
    fn has_headers(&self) -> bool;
    fn close(&self) -> BoxFuture<'_, ()>;
}

impl<B: Bus> DynBus for B {
    fn capabilities(&self) -> Capabilities {
        Bus::capabilities(self)
    }

    fn publish(&self, message: Outgoing) -> BoxFuture<'_, Result<(), PublishError>> {
        Box::pin(Bus::publish(self, message))
    }

    fn subscribe<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<BoxSource>> {
        Box::pin(Bus::subscribe(self, subscription))
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        Bus::check(self, subscription)
    }

    fn matches(&self, pattern: &str, channel: &str) -> bool {
        Bus::matches(self, pattern, channel)
    }

    #[cfg(feature = "dead-letters")]
    fn visit_dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
        decide: Decide<'a>,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(Bus::visit_dead_letters(self, subscriptions, decide))
    }

    #[cfg(feature = "dead-letters")]
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>> {
        Box::pin(Bus::counts(self, subscription))
    }

    #[cfg(feature = "dead-letters")]
    fn inspect<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<()>> {
        Box::pin(Bus::inspect(self, subscription))
    }

    fn system(&self) -> &'static str {
        Bus::system(self)
    }

    fn has_headers(&self) -> bool {
        Bus::has_headers(self)
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(Bus::close(self))
    }
}
