//! Moves retries from the sorted set to the retry stream when they are due.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::entry::Receipt;
use super::group::Group;
use crate::BrokerError;
use crate::adapter::Inbox;
use crate::buses::redis::error::ErrorCode;
use crate::buses::redis::script::{Script, script};

static PROMOTE: Script = script!("scripts/promote.lua");
const NO_ARGUMENTS: &[&str] = &[];

/// Redis's clock decides what is due. This process's only says when to ask.
#[derive(Default)]
pub(super) struct Delayed {
    next_run: Mutex<Option<Instant>>,
    brought_forward: Notify,
}

impl Delayed {
    /// Runs until the connection fails. A refusal is reported, and stops nothing else.
    pub(super) async fn keep_promoting(
        &self,
        group: &Group,
        inbox: &Inbox<Receipt>,
    ) -> Result<(), BrokerError> {
        let options = group.options();
        let keys = group.keys();
        let mut _reported = None;
        loop {
            match group
                .link()
                .run(&PROMOTE, &[&keys.delayed, &keys.retry], NO_ARGUMENTS)
                .await
            {
                Ok(Some(0)) => continue,
                Ok(until_next) => {
                    _reported = None;
                    let until_next = until_next.map_or(Duration::MAX, Duration::from_millis);
                    self.promote_within(until_next.min(options.sweep_interval));
                }
                Err(error) if error.code().is_some() => {
                    _reported = Some(inbox.report(&format!(
                        "due retries could not be moved, and will be tried again: {error}"
                    )));
                    self.promote_within(options.scan_interval());
                }
                Err(error) => return Err(error),
            }
            self.wait_for_next_run().await;
        }
    }

    pub(super) fn promote_within(&self, delay: Duration) {
        let wanted = Instant::now() + delay;
        let mut next_run = self.next_run.lock();
        if next_run.is_none_or(|at| wanted < at) {
            *next_run = Some(wanted);
            self.brought_forward.notify_one();
        }
    }

    async fn wait_for_next_run(&self) {
        loop {
            let Some(at) = *self.next_run.lock() else {
                return;
            };
            if timeout_at(at, self.brought_forward.notified())
                .await
                .is_err()
            {
                *self.next_run.lock() = None;
            }
        }
    }
}
