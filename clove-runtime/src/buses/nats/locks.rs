//! Lets one task, of all processes, create or change a stream at a time.
//!
//! An update replaces a stream's whole configuration, so two at once undo each other. On a lone
//! server they can also leave a subject stored twice, or not at all, until a restart.

use std::time::Duration;

use async_nats::HeaderMap;
use bytes::Bytes;
use serde_json::json;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use super::Shared;
use super::api::{Fault, reason};
use crate::Result;
use crate::buses::shared::stable_hash;

/// Has one message for each stream that is being changed.
pub(super) const LOCK_STREAM: &str = "CLOVE-LOCKS";
const LOCK_ROOT: &str = "_CLOVE.locks";
/// How long a process that dies keeps its lock.
const LEASE: Duration = Duration::from_secs(4);

/// Keeps this process's own tasks from asking the server all at once. Names share a fixed number of locks.
#[derive(Default)]
pub(super) struct LocalLocks([Mutex<()>; 32]);

impl LocalLocks {
    pub(super) async fn lock(&self, stream: &str) -> MutexGuard<'_, ()> {
        self.0[stable_hash(stream) as usize % self.0.len()].lock().await
    }
}

impl Shared {
    /// Runs `change`, which must read the stream afresh, while no other process changes `stream`.
    pub(super) async fn exclusively<T>(
        &self,
        stream: &str,
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let sequence = self.acquire(stream).await?;
        let changed = change.await;
        // Failing that, it expires.
        let _ = self.delete(LOCK_STREAM, sequence).await;
        changed
    }

    async fn acquire(&self, stream: &str) -> Result<u64> {
        if self.stream_info(LOCK_STREAM, None).await?.is_none() {
            let config = json!({
                "subjects": [format!("{LOCK_ROOT}.>")], "max_age": LEASE.as_nanos() as u64, "max_bytes": 1 << 20,
            });
            self.create_stream(LOCK_STREAM, config).await?;
        }
        let subject = format!("{LOCK_ROOT}.{stream}");
        let mut only_if_free = HeaderMap::new();
        only_if_free.insert("Nats-Expected-Last-Subject-Sequence", "0");
        let deadline = self.api.deadline() + LEASE;
        loop {
            let headers = Some(only_if_free.clone());
            let fault =
                match self.api.store(&subject, headers, Bytes::new(), self.api.deadline()).await {
                    Ok(sequence) => return Ok(sequence),
                    Err(fault) => fault,
                };
            if !(is_held(&fault) || fault.is_transient()) || Instant::now() > deadline {
                return Err(format!(
                    "the stream {stream:?} cannot be locked by a publish to {subject}: {fault}"
                )
                .into());
            }
            sleep(Duration::from_millis(fastrand::u64(2..30))).await;
        }
    }
}

fn is_held(fault: &Fault) -> bool {
    use reason::{SUBJECT_IN_PROCESS, WRONG_LAST_SEQUENCE, WRONG_LAST_SEQUENCE_IN_PROCESS};
    matches!(
        fault.reason(),
        Some(WRONG_LAST_SEQUENCE | SUBJECT_IN_PROCESS | WRONG_LAST_SEQUENCE_IN_PROCESS)
    )
}
