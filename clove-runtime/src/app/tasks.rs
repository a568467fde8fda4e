//! Work that runs beside the consumers, and stops before they are drained.

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::App;
use crate::Result;
use crate::error::catching;
use crate::health::Fatal;

/// Gets ready, as by binding a port, and returns the work itself.
type Prepare<C> =
    dyn FnOnce(App<C>) -> BoxFuture<'static, Result<BoxFuture<'static, Result<()>>>> + Send;

pub(crate) struct Task<C> {
    pub(crate) name: String,
    pub(crate) prepare: Box<Prepare<C>>,
    /// It goes on through the drain, and ends with the application.
    pub(crate) outlasts_drain: bool,
}

pub(super) struct Tasks {
    drained: Mutex<JoinSet<()>>,
    lasting: Mutex<JoinSet<()>>,
    fatal: Fatal,
}

impl Tasks {
    pub(super) fn new(fatal: Fatal) -> Self {
        Self {
            drained: Mutex::default(),
            lasting: Mutex::default(),
            fatal,
        }
    }

    pub(super) fn spawn(
        &self,
        name: String,
        outlasts_drain: bool,
        work: BoxFuture<'static, Result<()>>,
    ) {
        let fatal = self.fatal.clone();
        let tasks = if outlasts_drain {
            &self.lasting
        } else {
            &self.drained
        };
        tasks.lock().spawn(async move {
            if let Err(error) = catching(work).await {
                tracing::error!(task = name, "failed: {error}");
                fatal.set(format!("The task `{name}` failed: {error}"));
            }
        });
    }

    /// Waits for the tasks to end, and cancels them at `deadline`.
    pub(super) async fn drain(&self, deadline: Instant) {
        let mut tasks = std::mem::take(&mut *self.drained.lock());
        if timeout_at(deadline, async {
            while tasks.join_next().await.is_some() {}
        })
        .await
        .is_err()
        {
            tracing::warn!("cancelled {} task(s) at the drain timeout", tasks.len());
        }
    }

    pub(super) fn end(&self) {
        self.lasting.lock().abort_all();
    }
}
