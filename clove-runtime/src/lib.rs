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
#[cfg(feature = "amqp")]
pub mod amqp;
mod app;
#[cfg(feature = "asyncapi")]
mod asyncapi;
#[cfg(feature = "axum")]
pub mod axum;
mod channel;
#[cfg(feature = "cli")]
mod cli;
mod codec;
#[cfg(feature = "conformance")]
pub mod conformance;
mod context;
mod dead_letter;
mod delivery;
mod engine;
mod error;
mod health;
pub mod memory;
mod message;
#[cfg(feature = "nats")]
pub mod nats;
mod outcome;
mod publish;
#[cfg(feature = "redis")]
pub mod redis;
mod retry;
mod switches;
mod telemetry;
mod text;

#[cfg(any(feature = "amqp", feature = "nats", feature = "redis"))]
pub use adapter::Tls;
pub use adapter::{BoxBus, Bus, Capabilities, Retries};
pub use app::{App, AppBuilder, BootError, Dispatch, HarnessError, Location, Override, Problem};
#[cfg(feature = "dead-letters")]
pub use app::{DeadLetters, SubscriptionStatus};
pub use channel::{Channel, ChannelFor};
pub use clove_macros::{bus, consumer, di, service};
#[cfg(feature = "msgpack")]
pub use codec::MsgPack;
pub use codec::Raw;
pub use context::{ContextError, Hooks, Scope, Trigger};
pub use dead_letter::DeadLetter;
pub use delivery::BatchError;
pub use error::{Error, Reject, Result, RetryAfter, reject, retry_after};
pub use health::{Health, State};
pub use memory::MemoryBus;
pub use message::{Headers, Message};
pub use outcome::Outcome;
pub use publish::{Publish, PublishError, Publisher};

/// What most files of an application import.
pub mod prelude {
    pub use crate::{Bus, Channel, Hooks, MemoryBus, Message, Outcome, Result, Trigger};
    pub use crate::{bus, consumer, di, reject, retry_after, service};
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
    pub use crate::app::Boot;
    #[cfg(feature = "asyncapi")]
    pub use crate::asyncapi::{Description, NoSchema, Probe};
    #[cfg(feature = "axum")]
    pub use crate::axum::__private as axum;
    pub use crate::channel::{bare_channel, consumed_as};
    pub use crate::codec::validate::*;
    pub use crate::codec::{Encode, Format, Payload};
    pub use crate::context::{
        Application, Lifetime, Needs, Provides, Scopes, open_scope, slot_key,
    };
    pub use crate::delivery::{BatchPolicy, HandlerResult, Input, Registration};
    pub use crate::retry::{Backoff, RetryPolicy};
    pub use crate::switches::*;
    pub use crate::{
        AppBuilder, BoxBus, Bus, ContextError, Error, Hooks, Location, Message, Override,
        Publisher, Result, Scope, Trigger,
    };
    pub use futures_util::future::BoxFuture;
    pub use inventory;
    pub use tokio::sync::OnceCell;
}
