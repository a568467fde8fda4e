//! Session and request scopes.

use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;

use super::{Context, ContextError, Hooks, Teardown, Trigger};
use crate::Result;

/// The lifetimes that are shorter than the application's.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Lifetime {
    Session,
    Request,
}

/// The contents of one open scope.
pub struct Frame<V> {
    /// The values made so far.
    pub values: V,
    /// What opened it.
    pub trigger: Trigger,
    /// Its teardown.
    pub hooks: Hooks,
}

impl<V> Frame<V> {
    /// The value in `cell`, made by `make` on the first read.
    pub async fn get<'a, T>(
        &'a self,
        key: &'static str,
        cell: &'a OnceCell<Arc<T>>,
        make: impl Future<Output = Result<T>>,
    ) -> Result<&'a Arc<T>, ContextError> {
        let made = cell
            .get_or_try_init(|| async { make.await.map(Arc::new) })
            .await;
        made.map_err(|error| ContextError::Factory {
            key,
            source: error.into_boxed(),
        })
    }
}

/// The scopes that a `Ctx` is inside.
pub struct Scopes<V> {
    session: Option<Arc<Frame<V>>>,
    request: Option<Arc<Frame<V>>>,
    teardowns: TaskTracker,
}

impl<V: Default> Scopes<V> {
    pub(crate) fn none(teardowns: TaskTracker) -> Self {
        Self {
            session: None,
            request: None,
            teardowns,
        }
    }

    /// The open scope that the value called `key` lives in.
    pub fn frame(&self, lifetime: Lifetime, key: &'static str) -> Result<&Frame<V>, ContextError> {
        let (frame, lifetime) = match lifetime {
            Lifetime::Session => (&self.session, "session"),
            Lifetime::Request => (&self.request, "request"),
        };
        // A clone of the context can outlive its scope, and nothing would tear down a late value.
        let open = frame.as_deref().filter(|frame| !frame.hooks.is_closed());
        open.ok_or(ContextError::ScopeUnavailable { key, lifetime })
    }

    pub(crate) fn open(&self, lifetime: Lifetime, trigger: Trigger, hooks: Hooks) -> Self {
        let frame = Some(Arc::new(Frame {
            values: V::default(),
            trigger,
            hooks,
        }));
        let (session, request) = match lifetime {
            Lifetime::Session => (frame, None),
            Lifetime::Request => (self.session.clone(), frame),
        };
        Self {
            session,
            request,
            teardowns: self.teardowns.clone(),
        }
    }
}

impl<V> Clone for Scopes<V> {
    fn clone(&self) -> Self {
        Self {
            session: self.session.clone(),
            request: self.request.clone(),
            teardowns: self.teardowns.clone(),
        }
    }
}

/// An open session or request scope. It derefs to the `Ctx` inside it.
///
/// [`close`](Self::close) tears its values down. Dropping it does so in the background.
pub struct Scope<C> {
    ctx: C,
    teardown: Teardown<TaskTracker>,
}

impl<C> Scope<C> {
    /// Tears down the scope's values, the latest first.
    pub async fn close(self) {
        self.teardown.hooks.run(None).await;
    }
}

impl<C> Deref for Scope<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.ctx
    }
}

/// Opens a scope inside `parent`, and makes its eager values.
pub async fn open_scope<C: Context>(
    parent: &C,
    lifetime: Lifetime,
    trigger: Trigger,
) -> Result<Scope<C>, ContextError> {
    let teardown = Teardown::new(parent.scopes().teardowns.clone());
    let ctx = parent.with_scopes(
        parent
            .scopes()
            .open(lifetime, trigger, teardown.hooks.clone()),
    );
    let scope = Scope { ctx, teardown };
    match scope.make_eager(lifetime).await {
        Ok(()) => Ok(scope),
        Err(error) => {
            scope.teardown.hooks.run(None).await;
            Err(error)
        }
    }
}
