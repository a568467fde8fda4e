//! A thread for a bus's connections, out of the handlers' reach.

use std::pin::pin;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

use crate::Result;

/// A tokio runtime on a thread of its own, which ends when this is dropped.
///
/// A handler that blocks its thread also stops the sockets and timers of its runtime. So an adapter
/// opens its consumers' connections [within](Self::enter) one of these, and gives its
/// [`handle`](Self::handle) in each source's terms. Acks, leases and heartbeats then go on.
#[derive(Debug)]
pub struct IoThread {
    handle: Handle,
    _stop: oneshot::Sender<()>,
}

impl IoThread {
    /// Starts the thread. It logs to the caller's `tracing` subscriber.
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        // With no subscriber yet, the thread follows the global one that is installed later.
        let subscriber =
            Some(dispatcher::get_default(Dispatch::clone)).filter(|it| !it.is::<NoSubscriber>());
        std::thread::Builder::new()
            .name("clove-io".to_owned())
            .spawn(move || {
                let _logging = subscriber.as_ref().map(dispatcher::set_default);
                let _ = runtime.block_on(stopped);
            })?;
        Ok(Self {
            handle,
            _stop: stop,
        })
    }

    /// The runtime.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Runs `work` in the caller's task. The sockets, timers and tasks that it creates belong to
    /// this thread.
    pub async fn enter<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        std::future::poll_fn(|context| {
            let _entered = self.handle.enter();
            work.as_mut().poll(context)
        })
        .await
    }
}
