//! A running application.

mod boot;
mod builder;
#[cfg(feature = "dead-letters")]
mod dead_letters;
mod harness;
mod pause;
mod plan;
mod registration;
mod report;
mod selection;
mod signals;
#[cfg(feature = "dead-letters")]
mod status;
mod tasks;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use boot::{Boot, Override};
pub use builder::AppBuilder;
#[cfg(feature = "dead-letters")]
pub use dead_letters::DeadLetters;
use futures_util::FutureExt;
use futures_util::future::join_all;
pub use harness::{Dispatch, HarnessError};
use parking_lot::Mutex;
#[cfg(any(feature = "asyncapi", feature = "cli"))]
pub(crate) use plan::consumers;
#[cfg(feature = "asyncapi")]
pub use registration::Description;
pub use registration::{Application, HandlerResult, Registration};
pub use report::{BootError, Location, Problem};
#[cfg(feature = "dead-letters")]
pub use status::SubscriptionStatus;
pub(crate) use tasks::Task;
use tasks::Tasks;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::delivery::Consumer;
use crate::engine::Group;
use crate::error::catching;
use crate::telemetry::Labels;
use crate::{BoxBus, Bus, Error, Health, State};

/// What teardown gets when the drain has used up its whole timeout.
const TEARDOWN_GRACE: Duration = Duration::from_secs(1);

/// A booted application. Cheap to clone.
///
/// ```
/// use clove_runtime::{App, State};
///
/// /// `app` is what the generated `app().start().await` returns.
/// async fn report_and_stop<Ctx: Clone>(app: App<Ctx>) {
///     for row in app.health() {
///         if row.state != State::Consuming {
///             println!("{}: {:?}", row.consumer, row.detail);
///         }
///     }
///     app.shutdown().await;
/// }
/// ```
///
/// Dropping the last clone stops its consumers as a crash would, unless a task holds one. Call
/// [`shutdown`](Self::shutdown).
#[derive(Clone)]
pub struct App<C> {
    ctx: C,
    shared: Arc<Shared>,
}

struct Shared {
    boot: Boot,
    members: Vec<Member>,
    drain_timeout: Duration,
    /// Locked for the whole of a start or a shutdown.
    phase: tokio::sync::Mutex<Phase>,
    running: Mutex<Option<Arc<Group>>>,
    tasks: Tasks,
    stopping: CancellationToken,
}

#[derive(PartialEq)]
enum Phase {
    Booted,
    Consuming,
    ShutDown,
}

struct Member {
    consumer: Arc<Consumer>,
    bus: BoxBus,
    /// The consumer's and the bus's.
    files: [Location; 2],
}

impl Member {
    fn reads(&self, channel: &str) -> bool {
        let subscription = self.consumer.labels.subscription;
        if subscription.pattern {
            self.bus.matches(subscription.channel, channel)
        } else {
            subscription.channel == channel
        }
    }

    fn cannot_subscribe(&self, error: &Error) -> Problem {
        let Labels { name, bus, .. } = self.consumer.labels;
        Problem::new(
            format!("`{name}` cannot subscribe on the bus `{bus}`: {error}"),
            self.files,
        )
    }
}

impl<C: Clone> App<C> {
    fn new(ctx: C, boot: Boot, members: Vec<Member>, drain_timeout: Duration) -> Self {
        let shared = Shared {
            tasks: Tasks::new(boot.fatal.clone()),
            boot,
            members,
            drain_timeout,
            phase: Phase::Booted.into(),
            running: Mutex::default(),
            stopping: CancellationToken::new(),
        };
        Self {
            ctx,
            shared: Arc::new(shared),
        }
    }

    /// Tasks get ready first, so that a port in use fails the boot before any message is taken.
    async fn launch(&self, tasks: Vec<Task<C>>, start_consumers: bool) -> Result<(), BootError> {
        let mut ready = Vec::new();
        for Task {
            name,
            prepare,
            outlasts_drain,
        } in tasks
        {
            let failed = |error| {
                BootError::new(vec![Problem::new(
                    format!("`{name}` cannot start: {error}"),
                    [],
                )])
            };
            let work = catching(prepare(self.clone())).await.map_err(failed)?;
            ready.push((name, outlasts_drain, work));
        }
        if start_consumers {
            self.start_consumers().await?;
        }
        for (name, outlasts_drain, work) in ready {
            self.shared.tasks.spawn(name, outlasts_drain, work);
        }
        Ok(())
    }

    /// The buses and singletons, outside any scope.
    pub fn ctx(&self) -> C {
        self.ctx.clone()
    }

    /// One row for each subscription.
    pub fn health(&self) -> Vec<Health> {
        match self.shared.running() {
            Some(group) => group.health(),
            None => self
                .shared
                .members
                .iter()
                .map(|member| member.consumer.status.row())
                .collect(),
        }
    }

    /// For a readiness probe: every subscription is consuming, paused or on standby, and no shutdown
    /// has begun.
    pub fn is_ready(&self) -> bool {
        let is_connected =
            |state| matches!(state, State::Consuming | State::Paused | State::Standby);
        self.is_live()
            && !self.shared.stopping.is_cancelled()
            && self.health().iter().all(|row| is_connected(row.state))
    }

    /// For a liveness probe: no [task](AppBuilder::task) has failed, the application's or Clove's own.
    /// A broker's outage does not count, since a restart would not end it.
    pub fn is_live(&self) -> bool {
        self.shared.boot.fatal.get().is_none()
    }

    /// Begins a [`shutdown`](Self::shutdown), and does not wait for it. For a handler or a task, which the
    /// shutdown itself waits for.
    pub fn stop(&self) {
        drop(self.shared.spawn_shutdown());
    }

    /// Waits until a shutdown begins.
    pub async fn stopping(&self) {
        self.shared.stopping.cancelled().await;
    }

    /// Subscribes every consumer, if the builder was told not to. Does nothing the second time.
    pub async fn start_consumers(&self) -> Result<(), BootError> {
        self.shared.start_consumers().await
    }

    /// Waits until this process has nothing left to do: on a memory bus its queues and retries, and
    /// on a broker the messages that it holds and their acks.
    pub async fn drain(&self) {
        if let Some(group) = self.shared.running() {
            group.drain(None).await;
        }
    }

    /// Stops intake, waits for running handlers and their acks, tears down, and closes the buses.
    ///
    /// It ends within the drain timeout and one more second. Deliveries that still run at the timeout
    /// are cancelled, logged and left unacked.
    pub async fn shutdown(&self) {
        self.shared.spawn_shutdown().await;
    }
}

#[cfg(feature = "cli")]
impl<C> App<C> {
    /// Finds what would keep the consumers from subscribing, and changes nothing.
    pub(crate) async fn inspect_brokers(&self) -> Result<(), BootError> {
        let mut problems = Vec::new();
        for member in &self.shared.members {
            let Some(admin) = &member.bus.features.admin else {
                continue;
            };
            let inspected = catching(admin.inspect(&member.consumer.labels.subscription)).await;
            problems.extend(inspected.err().map(|error| member.cannot_subscribe(&error)));
        }
        if problems.is_empty() {
            Ok(())
        } else {
            Err(BootError::new(problems))
        }
    }

    pub(crate) fn has_only_memory_buses(&self) -> bool {
        self.shared
            .boot
            .buses
            .iter()
            .all(|it| it.bus.downcast::<crate::MemoryBus>().is_some())
    }

    pub(crate) fn consumes(&self, bus: &str, channel: &str) -> bool {
        self.shared
            .members
            .iter()
            .any(|member| member.consumer.labels.bus == bus && member.reads(channel))
    }

    /// Whether the bus has no codec of its own.
    pub(crate) fn speaks_json(&self, bus: &str) -> bool {
        self.shared
            .boot
            .connected(bus)
            .is_some_and(|it| it.bus.format.codec.is_none())
    }

    pub(crate) fn publisher(&self, name: &str) -> Result<crate::Publisher, String> {
        let connected = self
            .shared
            .boot
            .connected(name)
            .ok_or_else(|| self.shared.no_such_bus(name))?;
        Ok(crate::Publisher::new(connected.name, connected.bus.clone()))
    }
}

impl Shared {
    fn running(&self) -> Option<Arc<Group>> {
        self.running.lock().clone()
    }

    fn no_such_consumer(&self, name: &str) -> String {
        let names: Vec<_> = self
            .members
            .iter()
            .map(|member| member.consumer.labels.name)
            .collect();
        format!(
            "no consumer or folder is called `{name}`; choose from: {}",
            names.join(", ")
        )
    }

    fn no_such_bus(&self, name: &str) -> String {
        let names: Vec<_> = self.boot.buses.iter().map(|bus| bus.name).collect();
        format!(
            "there is no bus `{name}`; the buses are: {}",
            names.join(", ")
        )
    }

    async fn start_consumers(&self) -> Result<(), BootError> {
        let mut phase = self.phase.lock().await;
        match *phase {
            Phase::Booted => {}
            Phase::Consuming => return Ok(()),
            Phase::ShutDown => {
                return Err(BootError::new(vec![Problem::new(
                    "The application has shut down.",
                    [],
                )]));
            }
        }
        // Every subscription exists before any handler runs and publishes.
        let subscribing = self
            .members
            .iter()
            .map(|it| catching(it.bus.subscribe(&it.consumer.labels.subscription)));
        let mut sources = Vec::new();
        let mut problems = Vec::new();
        for (member, subscribed) in self.members.iter().zip(join_all(subscribing).await) {
            match subscribed {
                Ok(source) => sources.push((source, &member.consumer)),
                Err(error) => problems.push(member.cannot_subscribe(&error)),
            }
        }
        if !problems.is_empty() {
            return Err(BootError::new(problems));
        }
        let running = sources.into_iter().map(|(source, consumer)| {
            let Labels {
                name,
                bus,
                subscription,
                ..
            } = consumer.labels;
            tracing::info!(
                consumer = name,
                bus,
                channel = subscription.channel,
                subscription = subscription.name,
                retries = consumer.retry.to_string(),
                "consuming"
            );
            source.start(Arc::clone(consumer))
        });
        *self.running.lock() = Some(Arc::new(Group(running.collect())));
        *phase = Phase::Consuming;
        Ok(())
    }

    /// In a task of its own, because the caller may be a handler or a task that the shutdown cancels.
    fn spawn_shutdown(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        self.stopping.cancel();
        let shared = Arc::clone(self);
        tokio::spawn(async move { shared.shut_down().await }).map(drop)
    }

    async fn shut_down(&self) {
        let mut phase = self.phase.lock().await;
        let deadline = Instant::now() + self.drain_timeout;
        if let Some(group) = self.running() {
            group.stop_intake();
        }
        // What the tasks publish to a memory bus is still drained.
        self.tasks.drain(deadline).await;
        if let Some(group) = self.running() {
            group.shut_down(deadline).await;
        }
        *self.running.lock() = None;
        *phase = Phase::ShutDown;
        self.boot.tear_down(deadline + TEARDOWN_GRACE).await;
        self.tasks.end();
    }
}

impl<C: Clone> fmt::Debug for App<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("App")
            .field("health", &self.health())
            .finish_non_exhaustive()
    }
}
