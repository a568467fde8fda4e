//! Configures and boots an application.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::boot::Boot;
use super::plan::{self, Planned};
use super::registration::{Application, Registered};
use super::selection::Selection;
use super::signals::Signals;
use super::tasks::Task;
use super::{App, BootError, Member, Problem};
use crate::delivery::Consumer;
use crate::telemetry::Labels;
use crate::{Bus, Result};

/// What the generated `app()` returns.
#[must_use = "an application does nothing until `start` or `run` is awaited"]
pub struct AppBuilder<C: Application> {
    drain_timeout: Duration,
    start_consumers: bool,
    overrides: C::Overrides,
    selection: Selection,
    tasks: Vec<Task<C>>,
    /// Whether a consumer that cannot run fails the boot.
    checks: bool,
}

impl<C: Application> Default for AppBuilder<C> {
    fn default() -> Self {
        Self {
            drain_timeout: Duration::from_secs(30),
            start_consumers: true,
            overrides: C::Overrides::default(),
            selection: Selection::default(),
            tasks: Vec::new(),
            checks: true,
        }
    }
}

impl<C: Application> AppBuilder<C> {
    /// How long a shutdown waits for running deliveries before it abandons them unacked. The default
    /// is 30 seconds.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        // `Duration::MAX` is a natural way to say "no limit", and would overflow an `Instant`.
        self.drain_timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
        self
    }

    /// With `false`, nothing subscribes until [`App::start_consumers`].
    pub fn start_consumers(mut self, start: bool) -> Self {
        self.start_consumers = start;
        self
    }

    /// Runs only these consumers, each given by its display name (`billing/order_created`) or by a
    /// folder (`billing`). A name that matches nothing fails the boot.
    pub fn only(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.selection
            .only
            .extend(names.into_iter().map(Into::into));
        self
    }

    /// Leaves out these consumers, named as for [`only`](Self::only).
    pub fn except(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.selection
            .except
            .extend(names.into_iter().map(Into::into));
        self
    }

    /// Replaces buses and singletons. The closure's argument is shaped like `ctx`:
    /// `.overrides(|with| with.bus.events.set(MemoryBus::new()))`.
    pub fn overrides(mut self, replace: impl FnOnce(&mut C::Overrides)) -> Self {
        replace(&mut self.overrides);
        self
    }

    /// Runs `work` beside the consumers, such as an outbox's relay. It should return soon after
    /// [`App::stopping`]: a shutdown waits for it, within the drain timeout, before it drains the consumers.
    ///
    /// If it fails or panics, the application is no longer live, and [`run`](Self::run) shuts down and
    /// returns the error. The command line's other commands do not start it.
    pub fn task<F>(
        self,
        name: impl Into<String>,
        work: impl FnOnce(App<C>) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let prepare = |app| async { Ok(async { work(app).await }.boxed()) }.boxed();
        self.with_task(Task {
            name: name.into(),
            prepare: Box::new(prepare),
            outlasts_drain: false,
        })
    }

    pub(crate) fn with_task(mut self, task: Task<C>) -> Self {
        self.tasks.push(task);
        self
    }

    #[cfg(feature = "cli")]
    pub(crate) fn for_admin(self, checks: bool) -> Self {
        Self {
            tasks: Vec::new(),
            start_consumers: false,
            checks,
            ..self
        }
    }

    /// Connects every bus, checks every consumer, and only then subscribes. If it fails, whatever it
    /// made has been torn down.
    pub async fn start(self) -> Result<App<C>, BootError> {
        self.start_unless(std::future::pending()).await
    }

    async fn start_unless(
        self,
        interrupted: impl Future<Output = ()>,
    ) -> Result<App<C>, BootError> {
        let mut boot = Boot::default();
        let made = tokio::select! {
            biased;
            ctx = C::boot(self.overrides, &mut boot) => Some(ctx),
            () = interrupted => None,
        };
        boot.problems.extend(
            made.is_none()
                .then(|| Problem::new("A signal ended the boot.", [])),
        );
        let ctx = made.flatten();
        let mut planned = plan::consumers::<C>();
        let mut problems = std::mem::take(&mut boot.problems);
        problems.extend(plan::duplicates(&planned));
        problems.extend(self.selection.apply(&mut planned));
        if self.checks {
            problems.extend(plan::check(&planned, &boot));
        }
        let Some(ctx) = ctx.filter(|_| problems.is_empty()) else {
            boot.tear_down(Instant::now() + self.drain_timeout + super::TEARDOWN_GRACE)
                .await;
            return Err(BootError::new(problems));
        };

        let members = planned
            .iter()
            .filter_map(|planned| member(planned, &ctx, &boot))
            .collect();
        let app = App::new(ctx, boot, members, self.drain_timeout);
        if let Err(error) = app.launch(self.tasks, self.start_consumers).await {
            app.shutdown().await;
            return Err(error);
        }
        Ok(app)
    }

    /// Starts, waits for SIGINT or SIGTERM, and shuts down. A second signal ends the process at once,
    /// with exit code 130.
    pub async fn run(self) -> Result<(), BootError> {
        let mut signals = Signals::listen().map_err(|error| {
            BootError::new(vec![Problem::new(
                format!("Signals cannot be caught: {error}"),
                [],
            )])
        })?;
        let app = self.start_unless(signals.next()).await?;
        tokio::select! {
            () = signals.next() => {}
            () = app.stopping() => {}
            () = app.shared.boot.fatal.wait() => {}
        }
        tracing::info!("shutting down");
        tokio::select! {
            () = app.shutdown() => {}
            () = signals.second() => {
                tracing::warn!("a second signal: exiting now, with running deliveries unacked");
                std::process::exit(130);
            }
        }
        app.shared
            .boot
            .fatal
            .get()
            .map_or(Ok(()), |failure| Err(BootError::after_start(failure)))
    }
}

fn member<C: Application>(planned: &Planned<C>, ctx: &C, boot: &Boot) -> Option<Member> {
    let registration = planned.registration;
    let connected = boot.connected(registration.bus)?;
    let handler = Registered {
        registration,
        ctx: ctx.clone(),
        format: connected.bus.format.clone(),
    };
    let labels = Labels {
        name: planned.name,
        bus: connected.name,
        system: connected.bus.features.system,
        subscription: planned.subscription(),
    };
    let consumer = Consumer {
        retry: registration.retry,
        timeout: registration.timeout,
        batch: registration.batch,
        breaker: registration.breaker,
        rate: registration.rate,
        teardowns: C::HAS_REQUEST_VALUES.then(|| boot.teardowns.clone()),
        isolation: Arc::clone(&boot.isolation),
        fatal: boot.fatal.clone(),
        ..Consumer::new(labels, connected.bus.capabilities().retries, handler)
    };
    let files = [planned.location, connected.location];
    Some(Member {
        consumer: Arc::new(consumer),
        bus: connected.bus.clone(),
        files,
    })
}
