//! Clove runs annotated functions as consumers of a message broker.
//!
//! An application calls `clove_build::generate()` in its `build.rs` and [`app!`] in its crate root,
//! then declares [buses](macro@bus), [consumers](macro@consumer), [services](macro@service) and
//! [scoped values](macro@di) in folders of those names. [`AppBuilder::run`] starts it.
//!
//! | Feature | Adds |
//! |---|---|
//! | `redis`, `amqp`, `nats` | `redis::RedisStreams` and `redis::RedisPubSub`, `amqp::RabbitMq`, `nats::JetStream` |
//! | `validate` | `#[consumer(validate)]`, which enforces a payload's JSON Schema |
//! | `msgpack` | `MsgPack<T>` payloads |
//! | `dead-letters` | `App::dead_letters` and `App::status` |
//! | `cli` | `AppBuilder::cli`, which makes the application its own admin tool |
//! | `metrics` | Counters through the `metrics` facade |
//! | `otel` | OpenTelemetry's messaging spans, and W3C context in headers |
//! | `axum` | `AppBuilder::serve`, the probes' routes, and `Ctx` as an extractor |
//! | `asyncapi` | `AppBuilder::asyncapi` |
//! | `conformance` | The test suite for [adapters](adapter) |

pub mod adapter;
mod app;
#[cfg(feature = "asyncapi")]
mod asyncapi;
#[cfg(feature = "axum")]
pub mod axum;
mod broker_error;
mod buses;
mod channel;
#[cfg(feature = "cli")]
mod cli;
mod clock;
mod codec;
#[cfg(feature = "conformance")]
pub mod conformance;
mod context;
mod dead_letter;
mod delivery;
mod engine;
mod error;
mod feature_macros;
mod health;
mod log_limit;
mod message;
mod outcome;
mod outgoing;
mod publish;
mod retry;
mod subscription;
mod telemetry;
mod text;

#[cfg(any(feature = "amqp", feature = "nats", feature = "redis"))]
pub use adapter::Tls;
pub use adapter::{BoxBus, Bus, Capabilities};
pub use app::{App, AppBuilder, BootError, Dispatch, HarnessError, Location, Override, Problem};
#[cfg(feature = "dead-letters")]
pub use app::{DeadLetters, SubscriptionStatus};
pub use broker_error::{BrokerError, BrokerErrorKind, PublishError};
#[cfg(feature = "amqp")]
pub use buses::amqp;
pub use buses::memory;
pub use buses::memory::MemoryBus;
#[cfg(feature = "nats")]
pub use buses::nats;
#[cfg(feature = "redis")]
pub use buses::redis;
pub use channel::{Channel, ChannelFor};
pub use clove_macros::{bus, consumer, di, service};
#[cfg(feature = "msgpack")]
pub use codec::MsgPack;
pub use codec::Raw;
pub use context::{ContextError, Hooks, Scope, Trigger};
pub use dead_letter::DeadLetter;
pub use delivery::BatchError;
pub use error::{Defer, Error, Reject, Result, RetryAfter, defer, reject, retry_after};
pub use health::{Health, State};
pub use message::{Headers, Message};
pub use outcome::Outcome;
pub use publish::{Publish, Publisher};
pub use retry::Retries;

/// What most files of an application import.
pub mod prelude {
    pub use crate::{Bus, Channel, Hooks, MemoryBus, Message, Outcome, Result, Trigger};
    pub use crate::{bus, consumer, defer, di, reject, retry_after, service};
}

/// Defines `Ctx`, `Buses` and `app()` from what `clove_build::generate()` found.
///
/// Call it once, in `src/lib.rs` or `src/main.rs`.
#[macro_export]
macro_rules! app {
    () => {
        #[doc(hidden)]
        #[allow(warnings, clippy::all, clippy::pedantic)]
        pub mod __clove {
            // Everything generated goes through this name, so the dependency can be renamed.
            pub(crate) use $crate::__private as rt;
            include!(env!(
                "CLOVE_GENERATED",
                "Clove has generated nothing for this crate: add `clove-build` to \
                 [build-dependencies], and a build.rs with `fn main() { clove_build::generate(); }`"
            ));
        }
        #[doc(inline)]
        #[allow(unused_imports)]
        pub use __clove::{Buses, Ctx, Overrides, app};
    };
}

/// What generated code calls. Not a public interface.
#[doc(hidden)]
pub mod __private {
    #[cfg(feature = "asyncapi")]
    pub use crate::app::Description;
    pub use crate::app::{Application, Boot, HandlerResult, Registration};
    #[cfg(feature = "asyncapi")]
    pub use crate::asyncapi::{NoSchema, Probe};
    #[cfg(feature = "axum")]
    pub use crate::axum::__private as axum;
    pub use crate::channel::{bare_channel, consumed_as};
    pub use crate::codec::validate::*;
    pub use crate::codec::{Encode, Format, Payload};
    pub use crate::context::{Context, Lifetime, Needs, Provides, Scopes, open_scope, slot_key};
    pub use crate::delivery::{BatchPolicy, BreakerPolicy, Input, RatePolicy};
    pub use crate::feature_macros::*;
    pub use crate::retry::{Backoff, RetryPolicy};
    pub use crate::{
        AppBuilder, BoxBus, Bus, ContextError, Error, Hooks, Location, Message, Override,
        Publisher, Result, Scope, Trigger,
    };
    pub use futures_util::future::BoxFuture;
    pub use inventory;
    pub use tokio::sync::OnceCell;
}
