//! Checks on order by key.

use std::future::{pending, ready};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

use super::bench::{Bench, expect};
use super::replica::{QUIET, Replica, Seen, numbers, sorted};
use crate::adapter::Subscription;
use crate::{Message, Result};

/// A number's key is what is left when it is divided by this.
const KEYS: u32 = 3;
const SHORT_BACKOFF: Duration = Duration::from_millis(100);
/// Long enough to last through a handover.
const LONG_BACKOFF: Duration = Duration::from_secs(4);

fn subscription(bench: &Bench<'_, '_>, ordered: bool) -> Subscription {
    let plain = bench.subscription("a", "one");
    Subscription {
        max_in_flight: 4,
        exclusive: ordered,
        ordered,
        ..plain
    }
}

async fn publish(bench: &Bench<'_, '_>, numbers: Range<u32>) -> Result<()> {
    let channel = bench.channel("a");
    for number in numbers {
        let publish = bench.publisher.publish_raw(channel, number.to_string());
        publish.key((number % KEYS).to_string()).await?;
    }
    Ok(())
}

/// Takes a moment, and fails the first attempt at each number that ends in 0.
fn fail_some(message: &Message) -> impl Future<Output = Result<()>> + use<> {
    let fails = message.body().ends_with(b"0") && message.attempt() == 1;
    async move {
        sleep(Duration::from_millis(10)).await;
        if fails {
            Err("on purpose".into())
        } else {
            Ok(())
        }
    }
}

/// Waits until `0..count` have started on `running`, or are among `before`. Then shuts down, and fails
/// unless each key's numbers started in order. A key's latest may start again.
async fn expect_order(
    bench: &Bench<'_, '_>,
    before: Vec<Seen>,
    running: Vec<Replica>,
    count: u32,
) -> Result<()> {
    let all_have_started = || async {
        let mut started = sorted(&Vec::from_iter(running.iter().map(Replica::seen)));
        started.extend(numbers(&before));
        let missing = (0..count).filter(|number| !started.contains(number));
        expect("what never started", missing.collect(), vec![])
    };
    bench.eventually(all_have_started).await?;
    sleep(QUIET).await;
    let mut seen = before;
    for replica in running {
        seen.extend(replica.stop().await);
    }
    seen.sort_by_key(|seen| seen.at);
    for key in 0..KEYS {
        let mut started = numbers(&seen);
        started.retain(|number| number % KEYS == key);
        started.dedup();
        let wanted = (key..count).step_by(KEYS as usize).collect();
        expect(&format!("the order of key {key}"), started, wanted)?;
    }
    Ok(())
}

pub(super) async fn order_holds_over_replicas_and_retries(bench: &Bench<'_, '_>) -> Result<()> {
    let one = bench
        .consume(subscription(bench, true), Some(SHORT_BACKOFF), fail_some)
        .await?;
    publish(bench, 0..30).await?;
    one.wait_for(1).await?;
    let two = bench
        .consume(subscription(bench, true), Some(SHORT_BACKOFF), fail_some)
        .await?;
    publish(bench, 30..60).await?;
    expect_order(bench, Vec::new(), vec![one, two], 60).await
}

/// The first replica stops while message 0 waits for a retry, with the rest of its key behind it and
/// newer messages on the broker.
pub(super) async fn order_holds_through_a_clean_handover(bench: &Bench<'_, '_>) -> Result<()> {
    let (finish, may_finish) = watch::channel(false);
    let handle = move |message: &Message| {
        let body = message.body().clone();
        let mut may_finish = may_finish.clone();
        async move {
            if body == "29" {
                may_finish.wait_for(|may| *may).await?;
            }
            if body == "0" {
                Err("on purpose".into())
            } else {
                Ok(())
            }
        }
    };
    let first = bench
        .consume(subscription(bench, true), Some(LONG_BACKOFF), handle)
        .await?;
    publish(bench, 0..30).await?;
    first.wait_for(1).await?;
    let second = bench.listen(subscription(bench, true)).await?;
    sleep(QUIET).await;

    first.stop_intake();
    publish(bench, 30..60).await?;
    finish.send_replace(true);
    let before = first.stop().await;
    expect_order(bench, before, vec![second], 60).await
}

/// The first replica dies while it runs each key's first message, and holds others behind them.
pub(super) async fn order_holds_through_a_crash(bench: &Bench<'_, '_>) -> Result<()> {
    let doomed = bench
        .consume(subscription(bench, true), None, |_| pending())
        .await?;
    publish(bench, 0..30).await?;
    doomed.wait_for(1).await?;
    let successor = bench
        .consume(subscription(bench, true), None, |_| ready(Ok(())))
        .await?;
    sleep(QUIET).await;
    drop(doomed);
    publish(bench, 30..60).await?;
    expect_order(bench, Vec::new(), vec![successor], 60).await
}

/// As in a rolling deploy, each replica starts before the last one stops.
pub(super) async fn turning_order_on_and_off_loses_nothing(bench: &Bench<'_, '_>) -> Result<()> {
    const EACH: u32 = 30;
    let succeeded = Arc::new(Mutex::new(Vec::new()));
    let start = |ordered| {
        let succeeded = Arc::clone(&succeeded);
        let handle = move |message: &Message| {
            let succeeded = Arc::clone(&succeeded);
            let body = message.body().clone();
            let handling = fail_some(message);
            async move {
                handling.await?;
                succeeded.lock().push(body);
                Ok(())
            }
        };
        bench.consume(subscription(bench, ordered), Some(QUIET), handle)
    };

    let mut replica = start(false).await?;
    for (round, ordered) in (0..).zip([true, false]) {
        let started = replica.seen().len();
        publish(bench, round * EACH..(round + 1) * EACH).await?;
        replica.wait_for(started + 1).await?;
        let next = start(ordered).await?;
        std::mem::replace(&mut replica, next).stop().await;
    }
    publish(bench, 2 * EACH..3 * EACH).await?;
    let all_have_succeeded = || async {
        let is_lost = |number: &u32| !succeeded.lock().contains(&number.to_string().into());
        expect(
            "what was lost",
            (0..3 * EACH).filter(is_lost).collect(),
            vec![],
        )
    };
    bench.eventually(all_have_succeeded).await?;
    replica.stop().await;
    Ok(())
}
