//! Checks on dead letters and counts.

use super::bench::{Bench, expect};
use super::replica::ATTEMPTS;
use crate::adapter::Subscription;
use crate::adapter::paging::{self, Action};
use crate::{DeadLetter, Result};

/// Applies `action` to the first letter, and returns all the letters.
async fn visit(
    bench: &Bench<'_, '_>,
    subscription: Subscription,
    action: Action,
) -> Result<Vec<DeadLetter>> {
    let mut letters = Vec::new();
    let take = |_: &Subscription, letter| {
        letters.push(letter);
        letters.len() == 1
    };
    paging::pass(bench.admin()?, &[subscription], action, u64::MAX, take).await?;
    Ok(letters)
}

pub(super) async fn wait_for_letters(
    bench: &Bench<'_, '_>,
    subscription: Subscription,
    count: usize,
) -> Result<Vec<DeadLetter>> {
    let list = || async {
        let letters = visit(bench, subscription, Action::Keep).await?;
        expect("the number of dead letters", letters.len(), count)?;
        Ok(letters)
    };
    bench.eventually(list).await
}

pub(super) async fn counts_tell_an_absent_subscription(bench: &Bench<'_, '_>) -> Result<()> {
    let admin = bench.admin()?;
    let subscription = bench.subscription("a", "one");
    expect(
        "`absent` at first",
        admin.counts(&subscription).await?.absent,
        true,
    )?;
    let neighbour = bench.listen(bench.subscription("a", "two")).await?;
    wait_for_letters(bench, subscription, 0).await?;
    expect(
        "`absent` after being looked at",
        admin.counts(&subscription).await?.absent,
        true,
    )?;
    let replica = bench.listen(subscription).await?;
    expect(
        "`absent` once subscribed",
        admin.counts(&subscription).await?.absent,
        false,
    )?;
    tokio::join!(replica.stop(), neighbour.stop());
    Ok(())
}

pub(super) async fn dead_letters_are_listed_redriven_and_purged(
    bench: &Bench<'_, '_>,
) -> Result<()> {
    let ours = bench.subscription("a", "one");
    let theirs = bench.subscription("a", "two");
    let failing = bench
        .consume(ours, None, |_| async { Err("on purpose".into()) })
        .await?;
    let other = bench
        .consume(theirs, None, |_| async { Err(crate::reject("theirs")) })
        .await?;
    let body: &[u8] = b"\xff\0not UTF-8";
    bench
        .publisher
        .publish_raw(bench.channel("a"), body)
        .key("key")
        .header("trace", "é")
        .await?;

    let letter = wait_for_letters(bench, ours, 1).await?.remove(0);
    let first = failing.seen()[0].message.clone();
    let reason = "Retries exhausted after 3 attempt(s): on purpose";
    expect(
        "the reason and the failures",
        (letter.reason.as_str(), letter.failures),
        (reason, ATTEMPTS),
    )?;
    expect(
        "the body and the channel",
        (&letter.body[..], letter.channel.as_str()),
        (body, bench.channel("a")),
    )?;
    expect(
        "the id and the key",
        (letter.message_id.as_deref(), letter.key.as_deref()),
        (first.id(), first.key()),
    )?;
    expect("the headers", &letter.headers, first.headers())?;

    visit(bench, ours, Action::Redrive).await?;
    let seen = failing.exactly(2 * ATTEMPTS as usize).await?;
    let again = &seen[ATTEMPTS as usize].message;
    expect(
        "the redriven attempt and body",
        (again.attempt(), &again.body()[..]),
        (1, body),
    )?;
    expect(
        "the redriven id and headers",
        (again.id(), again.headers()),
        (first.id(), first.headers()),
    )?;
    expect(
        "the redriven channel and time",
        (again.channel(), again.timestamp()),
        (first.channel(), first.timestamp()),
    )?;

    wait_for_letters(bench, ours, 1).await?;
    visit(bench, ours, Action::Purge).await?;
    wait_for_letters(bench, ours, 0).await?;
    wait_for_letters(bench, theirs, 1).await?;
    other.exactly(1).await.map(drop)
}
