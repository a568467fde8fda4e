//! The signals that ask a process to stop.

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC as Signal, ctrl_c};

pub(super) struct Signals {
    kinds: Vec<Signal>,
    received: u32,
}

impl Signals {
    pub(super) fn listen() -> std::io::Result<Self> {
        #[cfg(unix)]
        let kinds = vec![
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ];
        #[cfg(windows)]
        let kinds = vec![ctrl_c()?];
        Ok(Self { kinds, received: 0 })
    }

    pub(super) async fn next(&mut self) {
        let kinds = self.kinds.iter_mut().map(|kind| Box::pin(kind.recv()));
        futures_util::future::select_all(kinds).await;
        self.received += 1;
    }

    /// Waits until two have arrived in all.
    pub(super) async fn second(&mut self) {
        while self.received < 2 {
            self.next().await;
        }
    }
}
