//! Checks for every adapter.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::bench::{Bench, expect};
use super::replica::{numbers, sorted};
use crate::adapter::Subscription;
use crate::{Headers, Result, reject};

pub(super) async fn messages_arrive_whole(bench: &Bench<'_, '_>) -> Result<()> {
    let replica = bench.listen(bench.subscription("a", "one")).await?;
    let body = format!("\"{}\"", "é🎉".repeat(20_000));
    bench
        .publisher
        .publish_raw(bench.channel("a"), body.clone())
        .id("id é")
        .key("key é")
        .await?;
    replica.wait_for(1).await?;
    bench.publish("b", 0..1).await?;
    bench.publish("a", 0..20).await?;

    let seen = replica.exactly(21).await?;
    let first = &seen[0].message;
    expect("whether the body is unchanged", *first.body() == body, true)?;
    expect("the channel", first.channel(), bench.channel("a"))?;
    expect(
        "the subscription and the attempt",
        (first.subscription(), first.attempt()),
        ("one", 1),
    )?;
    if bench.suite.carries_metadata {
        expect(
            "the id and the key",
            (first.id(), first.key()),
            (Some("id é"), Some("key é")),
        )?;
    }
    expect("what arrived", sorted(&[seen]), (0..20).collect())
}

pub(super) async fn messages_arrive_in_order(bench: &Bench<'_, '_>) -> Result<()> {
    let replica = bench.listen(bench.subscription("a", "one")).await?;
    bench.publish("a", 0..200).await?;
    expect(
        "the order",
        numbers(&replica.exactly(200).await?),
        (0..200).collect(),
    )
}

pub(super) async fn headers_arrive_or_are_refused(bench: &Bench<'_, '_>) -> Result<()> {
    let replica = bench.listen(bench.subscription("a", "one")).await?;
    let headers = [
        ("Trace-Id", "a \"b\": é"),
        ("empty", ""),
        ("città x", " two\r\nlines "),
    ];
    let message = bench.publisher.publish_raw(bench.channel("a"), "1");
    match headers
        .iter()
        .fold(message, |message, (name, value)| {
            message.header(*name, *value)
        })
        .await
    {
        Err(refusal) if refusal.is_invalid() => replica.exactly(0).await.map(drop),
        published => {
            published?;
            let wanted: Headers = headers
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .into();
            expect(
                "the headers",
                replica.exactly(1).await?[0].message.headers(),
                &wanted,
            )
        }
    }
}

pub(super) async fn every_subscription_gets_every_message(bench: &Bench<'_, '_>) -> Result<()> {
    let one = bench.listen(bench.subscription("a", "one")).await?;
    let two = bench.listen(bench.subscription("a", "two")).await?;
    let same_name = bench.listen(bench.subscription("b", "one")).await?;
    bench.publish("a", 0..20).await?;
    bench.publish("b", 20..21).await?;
    tokio::try_join!(one.exactly(20), two.exactly(20), same_name.exactly(1)).map(drop)
}

pub(super) async fn a_later_subscription_starts_at_new_messages(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let first = bench.listen(bench.subscription("a", "first")).await?;
    bench.publish("a", 0..3).await?;
    first.wait_for(3).await?;
    let replica = bench.listen(bench.subscription("a", "one")).await?;
    bench.publish("a", 3..4).await?;
    expect("what arrived", numbers(&replica.exactly(1).await?), vec![3])
}

pub(super) async fn max_in_flight_is_reached_and_kept(bench: &Bench<'_, '_>) -> Result<()> {
    let gate = Arc::new(Semaphore::new(0));
    let waiting = Arc::clone(&gate);
    let subscription = Subscription {
        max_in_flight: 4,
        ..bench.subscription("a", "one")
    };
    let handle = move |_: &_| {
        let gate = Arc::clone(&waiting);
        async move { Ok(gate.acquire().await.map(drop)?) }
    };
    let replica = bench.consume(subscription, None, handle).await?;
    bench.publish("a", 0..12).await?;
    replica.wait_for(4).await?;
    sleep(Duration::from_millis(200)).await;
    expect("the number of handlers running", replica.seen().len(), 4)?;
    gate.add_permits(12);
    replica.exactly(12).await.map(drop)
}

pub(super) async fn a_rejected_message_is_gone(bench: &Bench<'_, '_>) -> Result<()> {
    let subscription = bench.subscription("a", "one");
    let replica = bench
        .consume(subscription, None, |_| async { Err(reject("no")) })
        .await?;
    bench.publish("a", 0..3).await?;
    replica.exactly(3).await?;
    bench.listen(subscription).await?.exactly(0).await.map(drop)
}

pub(super) async fn patterns_report_the_concrete_channel(bench: &Bench<'_, '_>) -> Result<()> {
    let replica = bench.listen(bench.subscription("a.*", "one")).await?;
    for channel in ["a.x", "b.x", "a.y"] {
        bench.publish(channel, 0..1).await?;
    }
    let seen = replica.exactly(2).await?;
    let mut channels: Vec<_> = seen.iter().map(|seen| seen.message.channel()).collect();
    channels.sort_unstable();
    expect(
        "the channels",
        channels,
        vec![bench.channel("a.x"), bench.channel("a.y")],
    )
}
