//! Keeps a planned Sentinel failover from losing confirmed publishes.
//!
//! Sentinel promotes a replica some ten seconds before it tells the old primary, which takes writes
//! until then and afterwards discards them. So each batch of publishes ends with `WAIT`. What every
//! replica has is safe. For anything less, the Sentinels say whether a failover is the reason.

use std::time::Duration;

use parking_lot::Mutex;
use redis::{ConnectionAddr, Pipeline, Value};
use tokio::time::Instant;

use super::sentinel::Sentinels;
use crate::BrokerError;

const WAIT_MILLISECONDS: u64 = 100;
/// For this long, publishes do not wait for a replica that has missed a `WAIT`.
const SKIP_MISSING_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct FailoverGuard {
    /// When a replica last missed a `WAIT`, and how many did not.
    shortfall: Mutex<Option<(Instant, u64)>>,
}

/// A `WAIT` that was sent.
pub(super) struct Wait {
    replicas: u64,
    awaited: u64,
}

impl FailoverGuard {
    pub(super) fn add_wait(&self, sentinels: &Sentinels, pipeline: &mut Pipeline) -> Wait {
        // Sentinel may have found its first replica since it was asked.
        let replicas = sentinels.replicas().max(1);
        let awaited = match *self.shortfall.lock() {
            Some((at, present)) if at.elapsed() < SKIP_MISSING_FOR => present,
            _ => replicas,
        };
        pipeline.cmd("WAIT").arg(awaited).arg(WAIT_MILLISECONDS);
        Wait { replicas, awaited }
    }

    /// Fails if what was written to `primary` before `wait` may be discarded.
    pub(super) async fn confirm(
        &self,
        sentinels: &Sentinels,
        primary: &ConnectionAddr,
        wait: &Wait,
        reply: Option<Value>,
    ) -> Result<(), BrokerError> {
        let copies = match reply {
            Some(Value::Int(copies)) => copies.try_into().unwrap_or(0),
            _ => 0,
        };
        if copies >= wait.replicas {
            return Ok(());
        }
        if copies < wait.awaited {
            *self.shortfall.lock() = Some((Instant::now(), copies));
        }
        match sentinels.view().await {
            Some(view) if view.is_failing_over || view.primary.addr() != primary => Err(
                BrokerError::unknown(format!("Sentinel is replacing Redis at {primary}")),
            ),
            // Sentinels that are down must not stop publishing.
            _ => Ok(()),
        }
    }
}
