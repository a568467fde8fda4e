//! Teardown, in the reverse of the order that things were made.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use crate::error::catching;

/// A factory's `hooks` parameter: registers the teardown of the value that it makes.
#[derive(Clone, Default)]
pub struct Hooks(Arc<Mutex<Stack>>);

#[derive(Default)]
struct Stack {
    hooks: Vec<BoxFuture<'static, ()>>,
    closed: bool,
}

impl Hooks {
    /// Runs `hook` when the value's scope ends, however it ends. Later hooks run first. A hook that
    /// panics is logged, and the others still run.
    pub fn on_destroy<F>(&self, hook: impl FnOnce() -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.0
            .lock()
            .hooks
            .push(Box::pin(async move { hook().await }));
    }

    /// `limit` is the time that each hook gets.
    pub(crate) async fn run(&self, limit: Option<Duration>) {
        while let Some(hook) = self.pop() {
            let result = catching(async {
                match limit {
                    None => hook.await,
                    Some(limit) => tokio::time::timeout(limit, hook).await?,
                }
                Ok(())
            });
            if let Err(error) = result.await {
                tracing::error!("a teardown hook failed: {error}");
            }
        }
    }

    pub(crate) fn remaining(&self) -> usize {
        self.0.lock().hooks.len()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.lock().closed
    }

    fn pop(&self) -> Option<BoxFuture<'static, ()>> {
        let mut stack = self.0.lock();
        stack.closed = true;
        stack.hooks.pop()
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}

/// Owns a scope's hooks. If it is dropped before they ran, they run in a task that shutdown waits for.
pub(crate) struct Teardown<T: Borrow<TaskTracker>> {
    pub(crate) hooks: Hooks,
    tracker: T,
}

impl<T: Borrow<TaskTracker>> Teardown<T> {
    pub(crate) fn new(tracker: T) -> Self {
        Self {
            hooks: Hooks::default(),
            tracker,
        }
    }
}

impl<T: Borrow<TaskTracker>> Drop for Teardown<T> {
    fn drop(&mut self) {
        let mut stack = self.hooks.0.lock();
        stack.closed = true;
        if !stack.hooks.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            drop(stack);
            let hooks = self.hooks.clone();
            self.tracker
                .borrow()
                .spawn_on(async move { hooks.run(None).await }, &runtime);
        }
    }
}
