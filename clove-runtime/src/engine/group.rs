//! The subscriptions of one application, drained and stopped together.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::running::Running;
use crate::Health;

/// After the drain, the time left for the broker to confirm the last writes.
const CLOSE_GRACE: Duration = Duration::from_millis(250);

pub(crate) struct Group(pub(crate) Vec<Box<dyn Running>>);

impl Group {
    pub(crate) fn health(&self) -> Vec<Health> {
        self.0.iter().map(|running| running.health()).collect()
    }

    /// Waits until no subscription holds a message, or has one due by `due_by`.
    pub(crate) async fn drain(&self, due_by: Option<Instant>) {
        // A handler may publish to a subscription that was already seen idle, so it takes two
        // identical passes.
        let mut previous = None;
        loop {
            let mut received = 0;
            for running in &self.0 {
                received += running.quiet(due_by).await;
            }
            if previous.replace(received) == Some(received) {
                return;
            }
        }
    }

    /// `index` is the subscription's position in the group.
    pub(crate) fn set_paused(&self, index: usize, is_paused: bool) {
        self.0[index].set_paused(is_paused);
    }

    pub(crate) fn stop_intake(&self) {
        for running in &self.0 {
            running.stop_intake();
        }
    }

    /// Stops intake, drains until `deadline`, and abandons the rest.
    pub(crate) async fn shut_down(&self, deadline: Instant) {
        self.stop_intake();
        let _ = timeout_at(deadline, self.drain(Some(deadline))).await;
        let deadline = deadline.min(Instant::now() + Duration::from_secs(1)) + CLOSE_GRACE;
        join_all(self.0.iter().map(|running| running.finish(deadline))).await;
    }
}
