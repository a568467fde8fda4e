//! Configures and boots an application.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::boot::Boot;
use super::plan::{self, Planned};
use super::selection::Selection;
use super::{App, BootError, Member, Problem};
use crate::adapter::LogLimit;
use crate::consumer::{Consumer, Registered};
use crate::context::Application;
use crate::health::Status;

/// What the generated `app()` returns.
#[must_use = "an application does nothing until `start` or `run` is awaited"]
pub struct AppBuilder<C: Application> {
    drain_timeout: Duration,
    start_consumers: bool,
    overrides: C::Overrides,
    selection: Selection,
}

impl<C: Application> Default for AppBuilder<C> {
    fn default() -> Self {
        Self {
            drain_timeout: Duration::from_secs(30),
            start_consumers: true,
            overrides: C::Overrides::default(),
            selection: Selection::default(),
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
        self.selection.only.extend(names.into_iter().map(Into::into));
        self
    }

    /// Leaves out these consumers, named as for [`only`](Self::only).
    pub fn except(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.selection.except.extend(names.into_iter().map(Into::into));
        self
    }

    /// Replaces buses and singletons. The closure's argument is shaped like `ctx`:
    /// `.overrides(|with| with.bus.events.set(MemoryBus::new()))`.
    pub fn overrides(mut self, replace: impl FnOnce(&mut C::Overrides)) -> Self {
        replace(&mut self.overrides);
        self
    }

    /// Connects every bus, checks every consumer, and only then subscribes. If it fails, whatever it
    /// made has been torn down.
    pub async fn start(self) -> Result<App<C>, BootError> {
        let mut boot = Boot::default();
        let ctx = C::boot(self.overrides, &mut boot).await;
        let mut planned = plan::consumers::<C>();
        let mut problems = std::mem::take(&mut boot.problems);
        problems.extend(plan::duplicates(&planned));
        problems.extend(self.selection.apply(&mut planned));
        problems.extend(plan::check(&planned, &boot));
        let Some(ctx) = ctx.filter(|_| problems.is_empty()) else {
            boot.tear_down(Instant::now() + self.drain_timeout + super::TEARDOWN_GRACE).await;
            return Err(BootError(problems));
        };

        let members = planned.iter().filter_map(|planned| member(planned, &ctx, &boot)).collect();
        let app = App::new(ctx, boot, members, self.drain_timeout);
        if self.start_consumers
            && let Err(error) = app.start_consumers().await
        {
            app.shutdown().await;
            return Err(error);
        }
        Ok(app)
    }

    /// Starts, waits for SIGINT or SIGTERM, and shuts down.
    pub async fn run(self) -> Result<(), BootError> {
        let signal = stop_signal().map_err(|error| {
            BootError(vec![Problem::new(format!("Signals cannot be caught: {error}"), [])])
        })?;
        let mut signal = std::pin::pin!(signal);
        // A boot that hangs must still answer Ctrl-C. It has taken no message yet.
        let app = tokio::select! {
            biased;
            app = self.start() => app?,
            () = &mut signal => return Ok(()),
        };
        signal.await;
        app.shutdown().await;
        Ok(())
    }
}

fn member<C: Application>(planned: &Planned<C>, ctx: &C, boot: &Boot) -> Option<Member> {
    let (registration, subscription) = (planned.registration, planned.subscription());
    let connected = boot.connected(registration.bus)?;
    let handler =
        Registered { registration, ctx: ctx.clone(), format: connected.bus.format.clone() };
    let consumer = Consumer {
        name: planned.name,
        bus: connected.name,
        subscription,
        retry: registration.retry,
        timeout: registration.timeout,
        handler: Box::new(handler),
        teardowns: C::HAS_REQUEST_VALUES.then(|| boot.teardowns.clone()),
        isolation: Arc::clone(&boot.isolation),
        status: Status::new(connected.name, planned.name, &subscription),
        log_limit: LogLimit::default(),
    };
    let files = [planned.location, connected.location];
    Some(Member { consumer: Arc::new(consumer), bus: Arc::clone(&connected.bus), files })
}

#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        interrupt.recv().await;
    })
}
