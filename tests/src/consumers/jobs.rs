//! Consumers that differ only in their options. A test picks some with `only`.

use clove_runtime::prelude::*;

use crate::{Ctx, Job};

macro_rules! consumers {
    ($($name:ident($($options:tt)*);)*) => {$(
        #[consumer(bus = "events", $($options)*)]
        async fn $name(job: Job, ctx: &Ctx, message: &Message) -> Result<()> {
            ctx.journal.run(job, message).await
        }
    )*};
}

consumers! {
    billing(channel = "orders.created", subscription = "billing", retry(attempts = 3));
    email(channel = "orders.created", subscription = "email");
    parallel(channel = "work", subscription = "parallel", max_in_flight = 4, retry(attempts = 3, backoff(base = "20ms")));
    wide(channel = "work", subscription = "wide", max_in_flight = 64, retry(attempts = 3));
    soak_narrow(channel = "soak", subscription = "narrow", max_in_flight = 4, retry(attempts = 3, backoff(base = "20ms")));
    soak_wide(channel = "soak", subscription = "wide", max_in_flight = 64, retry(attempts = 3));
    delayed(channel = "work", subscription = "delayed", retry(attempts = 4, backoff(base = "250ms", max = "600ms", jitter = false)));
    patient(channel = "work", subscription = "patient", retry(attempts = 2, backoff(base = "1h", max = "1h")));
    limited(channel = "work", subscription = "limited", timeout = "5s", retry(attempts = 2));
    persistent(channel = "late", subscription = "persistent", retry(within = "1h"));
    guarded(channel = "calls", subscription = "guarded", retry(attempts = 5, backoff(base = "250ms")), breaker);
    brisk(channel = "brisk", subscription = "brisk", max_in_flight = 4, retry(attempts = 5), breaker(max = "1s"));
    paced(channel = "paced", subscription = "paced", max_in_flight = 8, retry(attempts = 2), rate = "20/s");
    each(channel = "each", subscription = "each", max_in_flight = 8, rate(per_replica = "2000/s"));
    hourly(channel = "hourly", subscription = "hourly", timeout = "1s", rate = "2/h");
    ordered(channel = "accounts", subscription = "ordered", max_in_flight = 64, ordered, retry(attempts = 3, backoff(base = "20ms")));
    ledger(channel = "ledger", subscription = "ledger", max_in_flight = 4, ordered, breaker(max = "1s"), retry(within = "1h"));
    hash(channel = pattern("orders.#"), subscription = "hash");
    star(channel = pattern("orders.*"), subscription = "star");
    tail(channel = pattern("orders.>"), subscription = "tail");
    spaced(channel = literal("two words.*"), subscription = "spaced");
    exact(channel = literal("user.#1"), subscription = "exact");
    braces_a(channel = "{t}.a", subscription = "braces", retry(attempts = 2, backoff(base = "20ms")));
    braces_b(channel = "a}b", subscription = "braces", retry(attempts = 2, backoff(base = "20ms")));
}

/// Publishes the job again to its own channel, twice, until `n` is zero.
#[consumer(bus = "events", channel = "tree", subscription = "tree")]
async fn tree(job: Job, ctx: &Ctx, message: &Message) -> Result<()> {
    for _ in 0..if job.n > 0 { 2 } else { 0 } {
        ctx.bus.events.publish("tree", &Job::new(job.n - 1)).await?;
    }
    ctx.journal.run(job, message).await
}
