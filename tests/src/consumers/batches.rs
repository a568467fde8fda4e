use clove_runtime::BatchError;
use clove_runtime::prelude::*;

use crate::{Ctx, Job};

/// Each job succeeds or fails by itself.
#[consumer(
    bus = "events",
    channel = "bulk",
    subscription = "singly",
    max_in_flight = 2,
    retry(attempts = 3),
    batch(size = 10, wait = "50ms")
)]
async fn singly(jobs: Vec<Job>, ctx: &Ctx, messages: &[Message]) -> Result<()> {
    ctx.journal
        .batches
        .lock()
        .unwrap()
        .push(jobs.iter().map(|job| job.n).collect());
    let mut failed = BatchError::default();
    for (index, (job, message)) in jobs.into_iter().zip(messages).enumerate() {
        let index = if job.padding == "wrong index" {
            99
        } else {
            index
        };
        ctx.journal
            .run(job, message)
            .await
            .unwrap_or_else(|error| failed.add(index, error));
    }
    failed.into_result()
}

/// The first failure fails them all.
#[consumer(
    bus = "events",
    channel = "bulk",
    subscription = "together",
    retry(attempts = 2),
    batch(size = 10, wait = "1h")
)]
async fn together(jobs: Vec<Job>, ctx: &Ctx, messages: &[Message]) -> Result<()> {
    for (job, message) in jobs.into_iter().zip(messages) {
        ctx.journal.run(job, message).await?;
    }
    Ok(())
}

/// Each call takes a while, whatever its size. A job that kills the process runs first.
#[consumer(
    bus = "events",
    channel = "large",
    subscription = "large",
    batch(size = 2000, wait = "300ms")
)]
async fn large(jobs: Vec<Job>, ctx: &Ctx, messages: &[Message]) -> Result<()> {
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    let mut jobs: Vec<_> = jobs.into_iter().zip(messages).collect();
    jobs.sort_by_key(|(job, _)| !job.kills_process);
    for (job, message) in jobs {
        ctx.journal.run(job, message).await?;
    }
    Ok(())
}

#[consumer(
    bus = "events",
    channel = "keyed",
    subscription = "keyed",
    ordered,
    breaker,
    retry(attempts = 5),
    batch(size = 10, wait = "1s")
)]
async fn keyed(jobs: Vec<Job>, ctx: &Ctx, messages: &[Message]) -> Result<()> {
    singly(jobs, ctx, messages).await
}
