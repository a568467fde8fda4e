//! A subscription's timed work: moving due retries, noticing idle entries, and tidying up.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::entry::Receipt;
use super::source::StreamSource;
use crate::Result;
use crate::adapter::{HealthGuard, Inbox};
use crate::buses::redis::fault::Fault;
use crate::buses::redis::link::{Script, script};
use crate::buses::shared::with_timeout;

static PROMOTE: Script = script!("scripts/promote.lua");
static TIDY: Script = script!("scripts/precedes.lua", "scripts/tidy.lua");

/// Rings at the earliest time that it was asked to.
#[derive(Default)]
pub(super) struct Alarm {
    at: Mutex<Option<Instant>>,
    moved: Notify,
}

impl Alarm {
    pub(super) fn ring_within(&self, delay: Duration) {
        let (mut at, wanted) = (self.at.lock(), Instant::now() + delay);
        if at.is_none_or(|at| wanted < at) {
            *at = Some(wanted);
            self.moved.notify_one();
        }
    }

    async fn rung(&self) {
        loop {
            let Some(at) = *self.at.lock() else { return };
            if timeout_at(at, self.moved.notified()).await.is_err() {
                *self.at.lock() = None;
            }
        }
    }
}

impl StreamSource {
    /// Runs until the connection fails. Redis's clock decides what is due; ours only says when to ask.
    pub(super) async fn promote_retries(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let (options, keys) = (&self.bus.options, [&self.keys.delayed, &self.keys.retry]);
        let mut _shown;
        loop {
            let promoted =
                self.bus.link.run::<i64>(&PROMOTE, 2, |command| command.arg(&keys)).await;
            let wait = match promoted.as_ref().map(|&milliseconds| u64::try_from(milliseconds)) {
                Ok(Ok(0)) => continue,
                Ok(Ok(milliseconds)) => {
                    options.sweep_interval.min(Duration::from_millis(milliseconds))
                }
                Ok(Err(_)) => options.sweep_interval,
                Err(_) => options.scan_interval(),
            };
            _shown = tolerate(promoted, "due retries could not be moved", inbox)?;
            self.next_retry.ring_within(wait);
            self.next_retry.rung().await;
        }
    }

    /// Runs until the connection fails. It is also what notices that while every handler is busy.
    pub(super) async fn watch_pending(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let options = &self.bus.options;
        let patience = (options.block_timeout * 2).max(Duration::from_secs(1));
        let (mut tidied, mut _shown) = (Instant::now(), None);
        loop {
            sleep(options.scan_interval()).await;
            if with_timeout(patience, self.scan()).await? {
                self.recovery.wanted.notify_one();
            }
            if tidied.elapsed() >= options.sweep_interval {
                tidied = Instant::now();
                _shown = tolerate(
                    self.tidy(false).await,
                    "old consumer names could not be removed",
                    inbox,
                )?;
                self.bus.trim_soon(&self.keys.stream);
                self.bus.advance_tally().await;
            }
        }
    }

    pub(super) async fn tidy(&self, leaving: bool) -> Result<(), Fault> {
        let keys = [&self.keys.stream, &self.keys.retry, &self.keys.mark];
        let idle = self.bus.options.claim_idle.as_millis();
        self.bus
            .link
            .run(&TIDY, 3, |command| self.identify(command.arg(&keys)).arg(idle).arg(leaving))
            .await
    }
}

/// A refusal is reported, and new messages go on. A lost connection ends the read.
fn tolerate<T>(
    result: Result<T, Fault>,
    what: &str,
    inbox: &Inbox<Receipt>,
) -> Result<Option<HealthGuard>, Fault> {
    match result {
        Ok(_) => Ok(None),
        Err(refusal @ Fault::Refused(_)) => {
            Ok(Some(inbox.report(&format!("{what}, and will be tried again: {refusal}"))))
        }
        Err(fault) => Err(fault),
    }
}
