//! Setup that has to be done again after a failure, such as declaring queues.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Result;

/// Remembers that setup is due. It stays due if it fails, is cancelled, or is asked for again meanwhile.
#[derive(Default)]
pub(crate) struct PendingSetup {
    asked: AtomicU64,
    done: AtomicU64,
    turn: tokio::sync::Mutex<()>,
}

impl PendingSetup {
    /// Makes it due.
    pub(crate) fn set(&self) {
        self.asked.fetch_add(1, Relaxed);
    }

    /// Whether it is due.
    pub(crate) fn is_set(&self) -> bool {
        self.asked.load(Relaxed) != self.done.load(Relaxed)
    }

    /// Runs `setup` if it is due, one caller at a time.
    pub(crate) async fn run_if_set<F: Future<Output = Result<()>>>(
        &self,
        setup: impl FnOnce() -> F,
    ) -> Result<()> {
        let _turn = self.turn.lock().await;
        let asked = self.asked.load(Relaxed);
        if self.is_set() {
            setup().await?;
            self.done.store(asked, Relaxed);
        }
        Ok(())
    }
}
