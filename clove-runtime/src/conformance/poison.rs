//! Checks on delivery counts and the quarantine. They set their own `max_deliveries`, so that they
//! need few crashes.

use std::future::{pending, ready};

use super::admin::wait_for_letters;
use super::bench::{Bench, expect};
use super::replica::{Subscribed, numbers, sorted};
use crate::{Message, Result};

async fn subscribe(bench: &Bench<'_, '_>, max_deliveries: u32) -> Result<Subscribed> {
    let mut subscribed = bench.subscribe(bench.subscription("a", "one")).await?;
    subscribed.source.terms.max_deliveries = Some(max_deliveries);
    Ok(subscribed)
}

/// Crashes as soon as a handler starts, and returns that handler's message.
async fn crash(subscribed: Subscribed) -> Result<Message> {
    let replica = subscribed.start(None, |_| pending());
    replica.wait_for(1).await?;
    Ok(replica.seen().remove(0).message)
}

pub(super) async fn a_crash_counts_as_a_delivery(bench: &Bench<'_, '_>) -> Result<()> {
    let first = subscribe(bench, 10).await?;
    bench.publish("a", 0..1).await?;
    expect(
        "the first delivery's count",
        crash(first).await?.deliveries(),
        1,
    )?;
    let seen = subscribe(bench, 10)
        .await?
        .start(None, |_| ready(Ok(())))
        .exactly(1)
        .await?;
    expect("the count after a crash", seen[0].message.deliveries(), 2)
}

pub(super) async fn the_quarantine_keeps_messages_whole(bench: &Bench<'_, '_>) -> Result<()> {
    // With one delivery allowed, every message goes through the quarantine.
    let replica = subscribe(bench, 1).await?.start(None, |_| ready(Ok(())));
    let body: &[u8] = b"\xff\0not UTF-8";
    let publish = bench.publisher.publish_raw(bench.channel("a"), body);
    publish.id("id").key("key").header("trace", "é").await?;
    replica.wait_for(1).await?;
    bench.publish("a", 0..5).await?;

    let seen = replica.exactly(6).await?;
    let first = &seen[0].message;
    expect("the body", &first.body()[..], body)?;
    expect("the channel", first.channel(), bench.channel("a"))?;
    expect(
        "the headers",
        first.headers(),
        &[("trace".to_owned(), "é".to_owned())].into(),
    )?;
    if bench.suite.carries_metadata {
        expect(
            "the id and the key",
            (first.id(), first.key()),
            (Some("id"), Some("key")),
        )?;
    }
    if bench.is_fifo() {
        expect("the order", numbers(&seen), (0..5).collect())?;
    }
    expect("what was handled", sorted(&[seen]), (0..5).collect())
}

pub(super) async fn a_poison_message_is_dead_lettered(bench: &Bench<'_, '_>) -> Result<()> {
    let first = subscribe(bench, 2).await?;
    bench.publish("a", 0..1).await?;
    crash(first).await?;
    let quarantined = crash(subscribe(bench, 2).await?).await?;
    expect("the count in the quarantine", quarantined.deliveries(), 2)?;

    let last = subscribe(bench, 2).await?.start(None, |_| ready(Ok(())));
    let letter = wait_for_letters(bench, bench.subscription("a", "one"), 1)
        .await?
        .remove(0);
    expect(
        "the reason",
        letter.reason.as_str(),
        "Delivered 2 times without an acknowledgement",
    )?;
    expect("the body", &letter.body[..], b"0")?;
    last.exactly(0).await.map(drop)
}
