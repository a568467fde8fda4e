use std::time::Duration;

use clove_runtime::prelude::*;
use serde::{Deserialize, Serialize};

/// A message that tells its handler how to behave.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub n: u32,
    /// How many attempts fail.
    pub fails: u32,
    /// With this, those attempts ask for a retry after so many seconds.
    pub retry_after: Option<u64>,
    /// Its first start in a process defers it for this long.
    pub defer_ms: Option<u64>,
    pub sleep_ms: u64,
    /// Like `sleep_ms`, and keeps its thread.
    pub block_ms: u64,
    pub rejects: bool,
    pub panics: bool,
    pub kills_process: bool,
    /// Only this subscription does the above. The others just succeed.
    pub only_for: Option<String>,
    pub padding: String,
}

impl Job {
    pub fn new(n: u32) -> Self {
        Self {
            n,
            ..Self::default()
        }
    }

    pub fn failing(self, fails: u32) -> Self {
        Self { fails, ..self }
    }

    pub fn sleeping(self, sleep_ms: u64) -> Self {
        Self { sleep_ms, ..self }
    }

    pub fn rejecting(self) -> Self {
        Self {
            rejects: true,
            ..self
        }
    }

    pub(crate) async fn perform(&self, message: &Message) -> Result<()> {
        if self
            .only_for
            .as_ref()
            .is_some_and(|name| name != message.subscription())
        {
            return Ok(());
        }
        if self.sleep_ms > 0 {
            tokio::time::sleep(Duration::from_millis(self.sleep_ms)).await;
        }
        if self.block_ms > 0 {
            std::thread::sleep(Duration::from_millis(self.block_ms));
        }
        if self.kills_process {
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            )?;
        }
        assert!(!self.panics, "job {} panicked", self.n);
        if message.failures() < self.fails {
            return Err(self.retry_after.map_or("boom".into(), |seconds| {
                retry_after(Duration::from_secs(seconds), "slow down")
            }));
        }
        if self.rejects {
            Err(reject("unknown tenant"))
        } else {
            Ok(())
        }
    }
}
