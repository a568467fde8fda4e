//! Makes an application's singletons, and later tears them down.

use std::sync::Arc;

use tokio::time::{Instant, timeout_at};
use tokio_util::task::TaskTracker;

use super::{Location, Problem};
use crate::context::Scopes;
use crate::error::catching;
use crate::health::Fatal;
use crate::{BoxBus, Bus, Hooks, Publisher, Result};

/// One replaceable bus or singleton in [`AppBuilder::overrides`](super::AppBuilder::overrides).
pub struct Override<T>(Option<T>);

impl<T> Default for Override<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Override<Arc<T>> {
    /// Uses `value`, or an `Arc` of it that the test keeps a clone of. The factory does not run.
    pub fn set(&mut self, value: impl Into<Arc<T>>) {
        self.0 = Some(value.into());
    }
}

impl Override<BoxBus> {
    /// Uses `bus`. The factory does not run.
    pub fn set(&mut self, bus: impl Bus) {
        self.0 = Some(bus.boxed());
    }
}

pub(super) struct Connected {
    pub(super) name: &'static str,
    pub(super) location: Location,
    pub(super) bus: BoxBus,
}

/// What generated code makes the singletons with. A factory is `None` when something that it needs
/// has failed; the others still run, so that one boot finds every problem.
#[derive(Default)]
pub struct Boot {
    /// For the factories of services.
    pub service_hooks: Hooks,
    /// For the factories of buses, which close last.
    pub bus_hooks: Hooks,
    pub(super) buses: Vec<Connected>,
    pub(super) problems: Vec<Problem>,
    pub(super) teardowns: TaskTracker,
    pub(super) fatal: Fatal,
    pub(super) isolation: Arc<tokio::sync::Mutex<()>>,
}

impl Boot {
    /// Makes a service or a singleton value.
    pub async fn singleton<T>(
        &mut self,
        name: &'static str,
        location: Location,
        replacement: Override<Arc<T>>,
        factory: Option<impl Future<Output = Result<T>>>,
    ) -> Option<Arc<T>> {
        if replacement.0.is_some() {
            return replacement.0;
        }
        let made = catching(factory?).await;
        let problem = |error| {
            Problem::new(
                format!("`{name}` could not be created: {error}"),
                [location],
            )
        };
        made.map(Arc::new)
            .map_err(|error| self.problems.push(problem(error)))
            .ok()
    }

    /// Connects a bus.
    pub async fn bus(
        &mut self,
        name: &'static str,
        location: Location,
        replacement: Override<BoxBus>,
        factory: Option<impl Future<Output = Result<BoxBus>>>,
    ) -> Option<Publisher> {
        let made = match replacement.0 {
            Some(bus) => Ok(bus),
            None => catching(factory?).await,
        };
        let problem = |error| {
            Problem::new(
                format!("The bus `{name}` could not connect: {error}"),
                [location],
            )
        };
        let bus = made
            .map_err(|error| self.problems.push(problem(error)))
            .ok()?;
        let closing = bus.clone();
        self.bus_hooks
            .on_destroy(|| async move { closing.close().await });
        self.buses.push(Connected {
            name,
            location,
            bus: bus.clone(),
        });
        Some(Publisher::new(name, bus))
    }

    /// The scopes of the root context: none.
    pub fn scopes<V: Default>(&self) -> Scopes<V> {
        Scopes::none(self.teardowns.clone())
    }

    pub(super) fn connected(&self, name: &str) -> Option<&Connected> {
        self.buses.iter().find(|bus| bus.name == name)
    }

    /// Abandoned scopes, then services, then buses. Past `deadline`, a hook runs only as far as it
    /// can without waiting.
    pub(super) async fn tear_down(&self, deadline: Instant) {
        self.teardowns.close();
        let _ = timeout_at(deadline, self.teardowns.wait()).await;
        for hooks in [&self.service_hooks, &self.bus_hooks] {
            while hooks.remaining() > 0 {
                if timeout_at(deadline, hooks.run(None)).await.is_err() {
                    tracing::warn!("a teardown hook was cut off by the shutdown deadline");
                }
            }
        }
    }
}
