//! Lets one task, of all processes, create or change a stream at a time.
//!
//! An update replaces a stream's whole configuration, so two at once undo each other. On a lone
//! server they can also leave a subject stored twice, or not at all, until a restart.

use std::time::Duration;

use async_nats::HeaderMap;
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use super::api::Api;
use super::{error, store};
use crate::buses::shared::stable_hash;
use crate::{Error, Result};

/// Has one message for each stream that is being changed.
pub(super) const LOCK_STREAM: &str = "CLOVE-LOCKS";
pub(super) const EXPECTED_SEQUENCE: &str = "Nats-Expected-Last-Subject-Sequence";
const LOCK_ROOT: &str = "_CLOVE.locks";
/// How long a process that dies keeps its lock.
const LEASE: Duration = Duration::from_secs(4);

/// Keeps this process's own tasks from all trying for the server's lock at once. Names share a fixed number of locks.
#[derive(Default)]
pub(super) struct LocalLocks([Mutex<()>; 32]);

impl LocalLocks {
    pub(super) async fn lock(&self, stream: &str) -> MutexGuard<'_, ()> {
        self.0[stable_hash(stream) as usize % self.0.len()]
            .lock()
            .await
    }
}

pub(super) fn stream_config() -> Value {
    let max_age = LEASE.as_nanos() as u64;
    json!({ "subjects": [format!("{LOCK_ROOT}.>")], "max_age": max_age, "max_bytes": 1 << 20 })
}

/// Runs `change`, which must read the stream afresh, while no other process changes `stream`.
pub(super) async fn exclusively(
    api: &Api,
    stream: &str,
    change: impl Future<Output = Result<()>>,
) -> Result<()> {
    let sequence = acquire(api, stream).await?;
    let changed = change.await;
    // Failing that, it expires.
    let _ = store::delete(api, LOCK_STREAM, sequence).await;
    changed
}

async fn acquire(api: &Api, stream: &str) -> Result<u64> {
    let subject = format!("{LOCK_ROOT}.{stream}");
    let mut only_if_free = HeaderMap::new();
    only_if_free.insert(EXPECTED_SEQUENCE, "0");
    // Others may get the lock first, and one of them may die with it.
    let deadline = api.deadline() + LEASE * 3;
    loop {
        let headers = Some(only_if_free.clone());
        let error = match api
            .store(&subject, headers, Bytes::new(), api.deadline())
            .await
        {
            Ok(sequence) => return Ok(sequence),
            Err(error) => error,
        };
        if !(is_conflict(&error) || error::is_transient(&error)) || Instant::now() > deadline {
            let doing = format!("the stream {stream:?} cannot be locked by a publish to {subject}");
            return Err(error.context(doing));
        }
        sleep(Duration::from_millis(fastrand::u64(2..30))).await;
    }
}

/// Whether a write with [`EXPECTED_SEQUENCE`] lost to another.
pub(super) fn is_conflict(error: &Error) -> bool {
    use error::{SUBJECT_IN_PROCESS, WRONG_LAST_SEQUENCE, WRONG_LAST_SEQUENCE_IN_PROCESS};
    matches!(
        error::code(error),
        Some(WRONG_LAST_SEQUENCE | SUBJECT_IN_PROCESS | WRONG_LAST_SEQUENCE_IN_PROCESS)
    )
}
