//! The check for adapters that can show their dead letters.

use tokio::time::{Instant, sleep};

use super::probe::{ATTEMPTS, Bench, expect};
use crate::adapter::Subscription;
use crate::adapter::paging::{self, Action};
use crate::{DeadLetter, Result};

/// Gives the first letter its fate, and returns all that it was shown. `None` if the bus keeps none.
async fn visit(
    bench: &Bench<'_>,
    subscription: Subscription,
    fate: Action,
) -> Result<Option<Vec<DeadLetter>>> {
    let Some(admin) = &bench.publisher.bus().features.admin else { return Ok(None) };
    let mut letters = Vec::new();
    let take = |_: &Subscription, letter| {
        letters.push(letter);
        letters.len() == 1
    };
    paging::pass(&**admin, &[subscription], fate, u64::MAX, take).await?;
    Ok(Some(letters))
}

async fn wait_for(
    bench: &Bench<'_>,
    subscription: Subscription,
    count: usize,
) -> Result<Vec<DeadLetter>> {
    let deadline = Instant::now() + bench.patience;
    loop {
        let letters = visit(bench, subscription, Action::Keep).await?.unwrap_or_default();
        if letters.len() == count || Instant::now() > deadline {
            return expect("the number of dead letters", letters.len(), count).map(|()| letters);
        }
        sleep(std::time::Duration::from_millis(50)).await;
    }
}

pub(super) async fn dead_letters_are_listed_redriven_and_purged(bench: &Bench<'_>) -> Result<()> {
    let (ours, theirs) = (bench.subscription("a", "one"), bench.subscription("a", "two"));
    let failing = bench.consume(ours, None, |_| async { Err("on purpose".into()) }).await?;
    let other = bench.consume(theirs, None, |_| async { Err(crate::reject("theirs")) }).await?;
    if visit(bench, ours, Action::Keep).await?.is_none() {
        return Ok(());
    }
    let body: &[u8] = b"\xff\0not UTF-8";
    bench.publisher.publish_raw(bench.channel("a"), body).key("key").header("trace", "é").await?;

    let letter = wait_for(bench, ours, 1).await?.remove(0);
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
    expect("the redriven attempt and body", (again.attempt(), &again.body()[..]), (1, body))?;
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

    wait_for(bench, ours, 1).await?;
    visit(bench, ours, Action::Purge).await?;
    wait_for(bench, ours, 0).await?;
    wait_for(bench, theirs, 1).await?;
    other.exactly(1).await.map(drop)
}
