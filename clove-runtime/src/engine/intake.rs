//! Keeps a source reading. It pauses the source to hand messages back, to run a suspect alone, and for
//! good at a shutdown.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Inbox, settle};
use crate::State;
use crate::adapter::{Backoff, Source};
use crate::error::catching;

/// How long a message may wait for a handler here before another replica gets the chance.
const PATIENCE: Duration = Duration::from_secs(1);
/// A read that lasted this long had a working connection, so the backoff starts again.
const STABLE_READ: Duration = Duration::from_secs(5);
/// The longest that a handler which hangs can keep a suspect waiting, or the subscription to itself.
const ISOLATION_LIMIT: Duration = Duration::from_secs(30);

/// Returns once `stop` is cancelled and everything unstarted is back with the broker.
pub(super) async fn run<S: Source>(
    source: &S,
    inbox: &Inbox<S::Receipt>,
    stop: &CancellationToken,
) {
    while !stop.is_cancelled() {
        inbox.update(|ledger| (ledger.handing_back, ledger.isolating) = (false, false));
        let has_suspect = tokio::select! {
            biased;
            () = stop.cancelled() => false,
            () = inbox.has_suspect.notified() => true,
            () = waited_too_long(inbox), if source.lease().is_some() => false,
            () = read_for_ever(source, inbox) => false,
        };
        pause(source, inbox).await;
        if has_suspect && stop.run_until_cancelled(isolate(source, inbox)).await.is_none() {
            pause(source, inbox).await;
        }
    }
}

async fn read_for_ever<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    let mut failures = 0_u32;
    loop {
        let began = Instant::now();
        let cause = match catching(source.read(inbox)).await {
            Ok(()) => "the broker ended the subscription".to_owned(),
            Err(error) => error.to_string(),
        };
        failures = if began.elapsed() > STABLE_READ { 1 } else { failures.saturating_add(1) };
        if inbox.consumer.status.set(State::Reconnecting, Some(&cause)) != State::Reconnecting {
            inbox.consumer.meters.reconnecting();
        }
        inbox.consumer.status.warn(&format!("reconnecting: {cause}"));
        // The read may have been too large to arrive in time.
        inbox.ledger.lock().pace.reset();
        sleep(Backoff::RECONNECT.delay(failures)).await;
    }
}

async fn waited_too_long<R: Clone>(inbox: &Inbox<R>) {
    while inbox.ledger.lock().waiting.front().is_none_or(|oldest| oldest.since.elapsed() < PATIENCE)
    {
        inbox.busy().await;
        sleep(PATIENCE / 4).await;
    }
}

/// The flow stops before anything goes back, or the broker would send it straight here again.
async fn pause<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    if source.lease().is_some() {
        inbox.update(|ledger| ledger.hand_back_waiting());
    }
    if let Err(error) = catching(source.pause(inbox)).await {
        inbox.consumer.status.warn(&format!("reading did not stop cleanly: {error}"));
    }
    let receipts = inbox.ledger.lock().releases.clone();
    if !receipts.is_empty() {
        settle::persist(inbox, "a hand-back", || source.release(&receipts)).await;
        inbox.update(|ledger| ledger.releases.clear());
    }
}

/// A crash counts against every message that a process holds. So suspects run one at a time, with
/// nothing beside them, and only the guilty reach the cap.
async fn isolate<S: Source>(source: &S, inbox: &Inbox<S::Receipt>) {
    inbox.update(|ledger| (ledger.handing_back, ledger.isolating) = (false, true));
    inbox.has_work.notify_waiters();
    let _shown = inbox.consumer.status.show("running redelivered messages one at a time");
    // A handler that outlasts the limit is waited for once, and not again for each suspect.
    let mut since = None;
    loop {
        if !wait_until_done(inbox, since).await {
            since = Some(Instant::now());
        }
        if inbox.ledger.lock().room(0) == 0 {
            return;
        }
        let _turn = timeout(ISOLATION_LIMIT, inbox.consumer.isolation.lock()).await;
        match catching(source.read_suspect(inbox)).await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => {
                inbox
                    .consumer
                    .status
                    .warn(&format!("a redelivered message could not be read: {error}"));
                return sleep(PATIENCE).await;
            }
        }
        if !wait_until_done(inbox, since).await {
            since = Some(Instant::now());
        }
    }
}

/// Returns `false` if it reaches the limit first.
async fn wait_until_done<R: Clone>(inbox: &Inbox<R>, since: Option<Instant>) -> bool {
    let waiting = async {
        while !inbox.ledger.lock().is_done_since(since) {
            let _ = timeout(Duration::from_millis(5), inbox.idle()).await;
        }
    };
    timeout(ISOLATION_LIMIT, waiting).await.is_ok()
}
