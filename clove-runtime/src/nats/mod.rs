//! The bus on NATS JetStream 2.9 or later: channels are subjects, and subscriptions are durable consumers.

#[cfg(feature = "dead-letters")]
mod admin;
mod api;
mod builder;
mod consume;
mod names;
mod pull;
mod rescue;
mod source;
mod store;
mod timers;
mod topology;
mod wire;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use api::{Api, Fault};
pub use builder::JetStreamBuilder;
use builder::Options;
use parking_lot::Mutex;
use source::ConsumerSource;
use tokio::time::Instant;

use crate::adapter::{BoxSource, Outgoing, Source, Subscription, keep_trying, within};
#[cfg(feature = "dead-letters")]
use crate::adapter::{Counts, Decide};
use crate::{BoxBus, Bus, Capabilities, PublishError, Result, Retries};

/// A bus on NATS JetStream, with confirmed publishes, durable delayed retries and dead letters.
///
/// In a pattern, `*` is one dot-separated token, and a final `>` is one or more.
///
/// ```no_run
/// # async fn example() -> clove_runtime::Result<()> {
/// let bus = clove_runtime::nats::JetStream::connect("nats://localhost").await?;
/// # Ok(()) }
/// ```
pub struct JetStream(Arc<Shared>);

struct Shared {
    api: Api,
    options: Options,
    /// Whether Clove made the client, and so closes it.
    owns_client: bool,
    /// Subjects, and first tokens with a `.` after them, that a stream is known to have. A publish to any
    /// other would get no answer if someone merely listens there.
    streamed: Mutex<HashSet<String>>,
}

impl JetStream {
    /// Connects to a `nats://` or `tls://` URL with the default options.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url).await
    }

    /// The options, starting from their defaults.
    pub fn builder() -> JetStreamBuilder {
        JetStreamBuilder::default()
    }
}

impl Bus for JetStream {
    fn capabilities(&self) -> Capabilities {
        Capabilities { retries: Retries::Delayed, patterns: true }
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        let (Shared { api, options, .. }, channel) = (&*self.0, message.channel());
        let subject = names::subject(options, channel, false)
            .map_err(|flaw| PublishError::invalid(channel, flaw))?;
        let (headers, deadline) = (wire::outgoing(&message), Instant::now() + options.timeout);
        let store = || api.store(&subject, headers.clone(), message.body().clone(), deadline);
        // The client would keep it while it is disconnected, and send it after the caller has given up.
        let ready = || async {
            api.check_connected()?;
            self.0.ensure_stream(&subject).await
        };
        let mut stored = Err(Fault::NoResponders);
        // A second try makes a deleted stream again.
        for _ in 0..2 {
            if api.check_connected().is_err() || !self.0.has_stream(&subject) {
                Box::pin(keep_trying(deadline, ready))
                    .await
                    .map_err(|error| PublishError::not_stored(channel, error))?;
            }
            stored = store().await;
            if matches!(stored, Err(Fault::NoResponders | Fault::NoAnswer(_))) {
                self.0.streamed.lock().clear();
            }
            if !matches!(stored, Err(Fault::NoResponders)) {
                break;
            }
        }
        stored.map(drop).map_err(|fault| match fault {
            Fault::TooLarge(_) => PublishError::invalid(channel, fault),
            Fault::NoAnswer(_) => PublishError::unknown(channel, fault),
            Fault::NoResponders | Fault::Refused { .. } => PublishError::not_stored(channel, fault),
        })
    }

    fn boxed(self) -> BoxBus {
        BoxBus::new(self)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        Ok(ConsumerSource::join(Arc::clone(&self.0), subscription).await?.boxed())
    }

    fn check(&self, subscription: &Subscription) -> Result<()> {
        Ok(names::subject(&self.0.options, subscription.channel, subscription.pattern).map(drop)?)
    }

    #[cfg(feature = "dead-letters")]
    async fn visit_dead_letters(
        &self,
        subscriptions: &[Subscription],
        decide: Decide<'_>,
    ) -> Result<bool> {
        admin::visit(&self.0, subscriptions, decide).await.map(|()| true)
    }

    #[cfg(feature = "dead-letters")]
    async fn counts(&self, subscription: &Subscription) -> Result<Counts> {
        admin::count(&self.0, subscription).await
    }

    #[cfg(feature = "dead-letters")]
    async fn inspect(&self, subscription: &Subscription) -> Result<()> {
        self.0.inspect(subscription).await
    }

    fn system(&self) -> &'static str {
        "nats"
    }

    async fn close(&self) {
        if self.0.owns_client {
            let _ = within(self.0.options.timeout, self.0.api.client.drain()).await;
        }
    }
}

impl fmt::Debug for JetStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JetStream").field("prefix", &self.0.options.prefix).finish_non_exhaustive()
    }
}
