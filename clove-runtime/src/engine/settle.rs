//! Takes verdicts to the broker, and keeps at it until the broker accepts them.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::Inbox;
use super::ledger::{Copy, CopyKind};
use crate::Result;
use crate::adapter::{Backoff, Source};
use crate::error::catching;

/// Each call carries whatever finished during the one before, so batches form without a timer.
pub(super) async fn acks<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    let mut batch = Vec::new();
    loop {
        inbox
            .until(&inbox.has_acks, |ledger| {
                batch.clone_from(&ledger.acks);
                (!batch.is_empty()).then_some(())
            })
            .await;
        persist(inbox, "an ack", || source.ack(&batch)).await;
        inbox.update(|ledger| drop(ledger.acks.drain(..batch.len())));
        batch.clear();
    }
}

/// Copies are written side by side, so one that is refused holds up no other.
pub(super) async fn copies<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    let mut writes = FuturesUnordered::new();
    loop {
        let new = inbox.until(&inbox.has_copies, |ledger| {
            (!ledger.new_copies.is_empty()).then(|| std::mem::take(&mut ledger.new_copies))
        });
        let writing = async {
            while writes.next().await.is_some() {}
            std::future::pending().await
        };
        let new = tokio::select! {
            biased;
            new = new => new,
            never = writing => never,
        };
        writes.extend(new.into_iter().map(|copy| write(source, inbox, copy)));
    }
}

async fn write<S: Source>(source: &S, inbox: &Inbox<S::Receipt>, copy: Copy<S::Receipt>) {
    match &copy.kind {
        CopyKind::Retry { delay, headers } => {
            persist(inbox, "a retry", || source.retry(&copy.delivery, *delay, headers)).await;
        }
        CopyKind::Dead { reason, failures } => {
            persist(inbox, "a dead letter", || source.reject(&copy.delivery, reason, *failures))
                .await;
        }
        CopyKind::Suspect => {
            persist(inbox, "a redelivered message", || source.set_aside(&copy.delivery)).await;
            inbox.found_suspect();
        }
    }
    inbox.update(|ledger| ledger.copy_written(&copy));
}

/// Repeats `write` until it succeeds, with its last error in health meanwhile.
pub(super) async fn persist<R: Clone, F>(inbox: &Inbox<R>, what: &str, write: impl Fn() -> F)
where
    F: Future<Output = Result<()>>,
{
    let (mut failures, mut _shown) = (0_u32, None);
    while let Err(error) = catching(async { write().await }).await {
        inbox.ledger.lock().refusals += usize::from(failures == 0);
        failures = failures.saturating_add(1);
        _shown = Some(
            inbox.report(&format!("{what} could not be written, and will be tried again: {error}")),
        );
        tokio::time::sleep(Backoff::RECONNECT.delay(failures)).await;
    }
    if failures > 0 {
        inbox.ledger.lock().refusals -= 1;
    }
}
