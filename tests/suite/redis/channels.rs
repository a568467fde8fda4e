//! What a channel keeps, and where a new subscription starts in it.

use clove_tests::support::*;
use clove_tests::{Job, assert_contains};

use super::{CHANNEL, start_on, streams};

const MEBIBYTE: usize = 1 << 20;

/// Adds `count` jobs, each with `padding` bytes, faster than a publisher could.
async fn fill(redis: &Redis, stream: &str, count: usize, padding: usize) {
    let script = r#"local job = '{"padding":"' .. string.rep('x', ARGV[2]) .. '"}'
        for _ = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', 'd', job) end"#;
    let mut command = redis::cmd("EVAL");
    command
        .arg(script)
        .arg(1)
        .arg(stream)
        .arg(count)
        .arg(padding);
    redis.send::<()>(&command).await.unwrap();
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn what_is_published_first_waits_for_the_first_applications_subscriptions() {
    let redis = Redis::start().await;
    let publisher = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    for loss in ["PING", "DEL orders.created", "FLUSHALL"] {
        redis.call::<()>(loss).await;
        publish(&publisher, CHANNEL, (0..10).map(Job::new)).await;
        for consumer in ["jobs/billing", "jobs/email"] {
            let app = start_on(&redis, streams(), &[consumer]).await;
            app.ctx().journal.wait_for_success(9).await;
            wait_until_settled(&app).await;
            assert_eq!(
                app.ctx().journal.started(),
                Vec::from_iter(0..10),
                "{consumer}, {loss}"
            );
            app.shutdown().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_later_subscription_and_a_foreign_stream_start_at_new_messages() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    let publisher = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    publish(&publisher, CHANNEL, (0..7).map(Job::new)).await;
    redis
        .call::<()>("XGROUP CREATE orders.created earlier 0")
        .await;
    fill(&redis, "work", 4, 0).await;
    publish(&publisher, "work", [Job::new(0)]).await;

    let app = start_on(&redis, streams(), &["jobs/billing", "jobs/parallel"]).await;
    publish(&app, CHANNEL, [Job::new(100)]).await;
    publish(&app, "work", [Job::new(101)]).await;
    app.ctx().journal.wait_for_success(100).await;
    app.ctx().journal.wait_for_success(101).await;
    assert_eq!(sorted(app.ctx().journal.started()), [100, 101]);
    assert_contains!(logs.text(), "skips the 7 ", "skips the 5 ");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_channel_that_lost_every_subscription_replays_nothing_handled() {
    let redis = Redis::start().await;
    let first = start_on(&redis, streams(), &["jobs/billing"]).await;
    publish(&first, CHANNEL, [Job::new(1)]).await;
    first.ctx().journal.wait_for_success(1).await;
    wait_until_settled(&first).await;
    first.shutdown().await;
    for group in ["billing", "email"] {
        redis
            .call::<()>(&format!("XGROUP DESTROY orders.created {group}"))
            .await;
    }
    redis.add(CHANNEL, &["d", r#"{"n":2}"#]).await;

    let second = start_on(&redis, streams(), &["jobs/email"]).await;
    second.ctx().journal.wait_for_success(2).await;
    wait_until_settled(&second).await;
    assert_eq!(second.ctx().journal.started(), [2]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_stopped_subscription_misses_nothing_after_its_stream_is_deleted() {
    let redis = Redis::start().await;
    start_on(&redis, streams(), &["jobs/email"])
        .await
        .shutdown()
        .await;
    let billing = start_on(&redis, streams(), &["jobs/billing"]).await;
    redis.call::<()>("DEL orders.created").await;
    publish(&billing, CHANNEL, [Job::new(1)]).await;
    billing.ctx().journal.wait_for_success(1).await;

    let email = start_on(&redis, streams(), &["jobs/email"]).await;
    email.ctx().journal.wait_for_success(1).await;
    wait_until_settled(&email).await;
    assert_eq!(email.ctx().journal.started(), [1]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn only_what_clove_created_and_no_group_needs_is_trimmed_by_default() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    let app = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    fill(&redis, "foreign", 1, 0).await;
    let channels = ["foreign", "needed", "unread"];
    for channel in channels {
        publish(&app, channel, [Job::new(0)]).await;
    }
    redis.call::<()>("XGROUP CREATE needed slow 0").await;
    for channel in channels {
        fill(&redis, channel, 105_000, 0).await;
        publish(&app, channel, [Job::new(1)]).await;
    }
    eventually("the trim", async || redis.len("unread").await <= 100_100).await;
    eventually("a warning", async || {
        !logs.lines_with("\"slow\"").is_empty()
    })
    .await;
    assert!(redis.len("unread").await >= 100_000);
    assert_eq!(redis.len("needed").await, 105_002);
    assert_contains!(logs.text(), "\"unread\" has no subscription");

    redis.call::<()>("XGROUP SETID needed slow $").await;
    publish(&app, "needed", [Job::new(2)]).await;
    eventually("the trim", async || redis.len("needed").await <= 100_100).await;
    assert_eq!(redis.len("foreign").await, 105_003);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn fewer_large_messages_are_kept() {
    let redis = Redis::start().await;
    let app = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    publish(&app, CHANNEL, (0..300).map(Job::new)).await;
    fill(&redis, CHANNEL, 160, MEBIBYTE).await;
    publish(&app, CHANNEL, [Job::new(0)]).await;
    eventually("the trim", async || redis.len(CHANNEL).await <= 130).await;
    assert!(redis.len(CHANNEL).await >= 64);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn keep_all_trims_nothing() {
    let redis = Redis::start().await;
    let keeping = streams().keep_all().connect(redis.url()).await.unwrap();
    let keeping = producer(keeping, &["jobs/email"]).await;
    let trimming = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    for (app, channel) in [(&keeping, "kept"), (&trimming, "trimmed")] {
        publish(app, channel, [Job::new(0)]).await;
        fill(&redis, channel, 101_000, 0).await;
        publish(app, channel, [Job::new(1)]).await;
    }
    eventually("the trim", async || redis.len("trimmed").await <= 100_100).await;
    keeping.shutdown().await;
    assert_eq!(redis.len("kept").await, 101_002);
}
