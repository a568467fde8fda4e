//! Checks on delayed publishes.

use std::time::Duration;

use tokio::time::Instant;

use super::bench::{Bench, expect};
use super::replica::{Seen, sorted};
use crate::Result;

const DELAY: Duration = Duration::from_secs(2);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) async fn a_delayed_publish_is_never_early(bench: &Bench<'_, '_>) -> Result<()> {
    let one = bench.listen(bench.subscription("a", "one")).await?;
    let two = bench.listen(bench.subscription("a", "two")).await?;
    let began = Instant::now();
    let publish = bench.publisher.publish_raw(bench.channel("a"), "0");
    publish.header("trace", "é").delay(DELAY).await?;

    let (one, two) = tokio::try_join!(one.exactly(1), two.exactly(1))?;
    for Seen { message, at } in one.into_iter().chain(two) {
        let waited = at - began;
        let what = format!("whether a wait of {waited:?} is at least {DELAY:?}");
        expect(&what, waited >= DELAY, true)?;
        expect("the attempt", message.attempt(), 1)?;
        expect(
            "the headers",
            message.headers(),
            &[("trace".to_owned(), "é".to_owned())].into(),
        )?;
    }
    Ok(())
}

pub(super) async fn a_long_delay_holds_up_no_shorter_one(bench: &Bench<'_, '_>) -> Result<()> {
    let replica = bench.listen(bench.subscription("a", "one")).await?;
    for (body, delay) in [("0", YEAR), ("1", DELAY), ("2", Duration::ZERO)] {
        bench
            .publisher
            .publish_raw(bench.channel("a"), body)
            .delay(delay)
            .await?;
    }
    expect(
        "what was handled",
        sorted(&[replica.exactly(2).await?]),
        vec![1, 2],
    )
}
