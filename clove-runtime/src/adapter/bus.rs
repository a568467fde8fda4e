//! A connection to a broker.

use std::sync::Arc;

use serde_json::Value;

use super::boxed::BoxBus;
use super::features::{Capabilities, Features};
use super::topic::topic_matches;
use super::wrapper::wrapped_by;
use crate::engine::BoxSource;
use crate::outgoing::Outgoing;
use crate::subscription::Subscription;
use crate::{Error, PublishError, Result};

/// A connection to a broker: what a `#[bus]` function returns.
///
/// The first three methods are required, and every wait on the network must have a deadline.
///
/// A bus that wraps another needs only those three as well. The others default to the wrapped bus's,
/// as do the codec and the payload limit.
///
/// ```
/// use clove_runtime::adapter::{BoxSource, Outgoing, Subscription};
/// use clove_runtime::{Bus, Capabilities, PublishError, Result};
///
/// /// Logs what is published on another bus.
/// struct Logged<B>(B);
///
/// impl<B: Bus> Bus for Logged<B> {
///     fn capabilities(&self) -> Capabilities {
///         self.0.capabilities()
///     }
///
///     async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
///         println!("{} bytes to {}", message.body().len(), message.channel());
///         self.0.publish(message).await
///     }
///
///     async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
///         self.0.subscribe(subscription).await
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a bus",
    note = "return an adapter such as `MemoryBus::new()`, or implement `clove_runtime::Bus`"
)]
pub trait Bus: Send + Sync + Sized + 'static {
    /// What the broker can do. The boot fails if a consumer needs more.
    fn capabilities(&self) -> Capabilities;

    /// Sends a message to every subscription on its channel. Returns `Ok` only once the broker has
    /// it, and also when nobody subscribes.
    fn publish(&self, message: Outgoing) -> impl Future<Output = Result<(), PublishError>> + Send;

    /// Creates the subscription, or joins it. Whatever is published after this returns must reach
    /// the source, even before its first `read`.
    fn subscribe(
        &self,
        subscription: &Subscription,
    ) -> impl Future<Output = Result<BoxSource>> + Send;

    /// What else the broker can do. Clove asks once, at boot.
    fn features(&self) -> Features {
        wrapped_by(self)
            .map(|inner| inner.features())
            .unwrap_or_default()
    }

    /// Refuses a subscription that cannot work on this broker, saying how to fix it. Called at boot
    /// before anything subscribes.
    fn check(&self, subscription: &Subscription) -> Result<()> {
        wrapped_by(self).map_or(Ok(()), |inner| inner.check(subscription))
    }

    /// Whether the broker sends `channel` to a subscriber of `pattern`. The test harness routes by it.
    fn matches(&self, pattern: &str, channel: &str) -> bool {
        match wrapped_by(self) {
            Some(inner) => inner.matches(pattern, channel),
            None => topic_matches(pattern, channel),
        }
    }

    /// Closes the connection, as the last step of a shutdown.
    fn close(&self) -> impl Future<Output = ()> + Send {
        let inner = wrapped_by(self);
        async move {
            if let Some(inner) = inner {
                inner.close().await;
            }
        }
    }

    /// Hides the adapter's type, so that the arms of a `match` can return different ones.
    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    /// Replaces JSON on this bus, both ways. Payloads pass through `serde_json::Value`.
    fn codec<E: Into<Error>, D: Into<Error>>(
        self,
        encode: impl Fn(&Value) -> Result<Vec<u8>, E> + Send + Sync + 'static,
        decode: impl Fn(&[u8]) -> Result<Value, D> + Send + Sync + 'static,
    ) -> BoxBus {
        let mut bus = self.boxed();
        bus.format.codec = Some((
            Arc::new(move |value| encode(value).map_err(Into::into)),
            Arc::new(move |body| decode(body).map_err(Into::into)),
        ));
        bus
    }

    /// Sets the largest body, in bytes, that is published or decoded. The default is 8 MiB.
    fn max_payload(self, bytes: usize) -> BoxBus {
        let mut bus = self.boxed();
        bus.format.max_payload = bytes;
        bus
    }
}
