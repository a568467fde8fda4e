use clove_runtime::prelude::*;
use tokio::sync::watch;

/// Prints each finished step, and counts them.
pub struct Progress(watch::Sender<usize>);

/// This file's name makes it `ctx.progress`.
#[service]
fn progress() -> Progress {
    Progress(watch::Sender::new(0))
}

impl Progress {
    pub fn done(&self, step: String) {
        println!("{step}");
        self.0.send_modify(|count| *count += 1);
    }

    pub async fn wait_for(&self, steps: usize) {
        let _ = self.0.subscribe().wait_for(|count| *count >= steps).await;
    }
}
