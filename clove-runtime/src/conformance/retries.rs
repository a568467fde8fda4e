//! Checks for adapters that retry.

use std::future::{Ready, ready};
use std::time::Duration;

use super::bench::{Bench, expect};
use super::replica::{ATTEMPTS, numbers};
use crate::{Message, Result};

fn always_fail(_: &Message) -> Ready<Result<()>> {
    ready(Err("on purpose".into()))
}

/// Message 0 fails on its first attempt.
fn fail_once(message: &Message) -> Ready<Result<()>> {
    if message.body() == "0" && message.attempt() == 1 {
        always_fail(message)
    } else {
        ready(Ok(()))
    }
}

pub(super) async fn a_retry_reaches_only_its_subscription(bench: &Bench<'_, '_>) -> Result<()> {
    let failing = bench
        .consume(bench.subscription("a", "one"), None, fail_once)
        .await?;
    let bystander = bench.listen(bench.subscription("a", "two")).await?;
    bench.publish("a", 0..1).await?;
    failing.exactly(2).await?;
    bystander.exactly(1).await.map(drop)
}

pub(super) async fn a_retry_carries_the_counter_and_the_message(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let replica = bench
        .consume(bench.subscription("a", "one"), None, always_fail)
        .await?;
    let body: &[u8] = b"\xff\0not UTF-8\r\n";
    bench
        .publisher
        .publish_raw(bench.channel("a"), body)
        .key("key")
        .header("trace", "é")
        .await?;

    let seen = replica.exactly(ATTEMPTS as usize).await?;
    expect(
        "the attempts",
        seen.iter().map(|seen| seen.message.attempt()).collect(),
        vec![1, 2, 3],
    )?;
    let first = &seen[0].message;
    for retry in seen.iter().map(|seen| &seen.message) {
        expect("the body", &retry.body()[..], body)?;
        expect("the channel", retry.channel(), bench.channel("a"))?;
        expect(
            "the headers",
            retry.headers().iter().collect(),
            vec![(&"trace".to_owned(), &"é".to_owned())],
        )?;
        expect(
            "the id and the key",
            (retry.id(), retry.key()),
            (first.id(), first.key()),
        )?;
        expect("the timestamp", retry.timestamp(), first.timestamp())?;
    }
    Ok(())
}

pub(super) async fn a_retry_keeps_its_concrete_channel(bench: &Bench<'_, '_>) -> Result<()> {
    let replica = bench
        .consume(bench.subscription("a.*", "one"), None, fail_once)
        .await?;
    bench.publish("a.x", 0..1).await?;
    expect(
        "the retry's channel",
        replica.exactly(2).await?[1].message.channel(),
        bench.channel("a.x"),
    )
}

pub(super) async fn a_delay_is_waited_out_and_holds_up_nothing(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    const DELAY: Duration = Duration::from_secs(2);
    let replica = bench
        .consume(bench.subscription("a", "one"), Some(DELAY), fail_once)
        .await?;
    bench.publish("a", 0..1).await?;
    replica.wait_for(1).await?;
    bench.publish("a", 1..2).await?;

    let seen = replica.exactly(3).await?;
    expect("the order", numbers(&seen), vec![0, 1, 0])?;
    let waited = seen[2].at - seen[0].at;
    expect(
        &format!("whether a wait of {waited:?} is at least {DELAY:?}"),
        waited >= DELAY,
        true,
    )
}
