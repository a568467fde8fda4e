//! Trimming, tidying and shutting down.

use clove_runtime::redis::RedisStreams;
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};

use super::{CHANNEL, DEAD, RETRY, start_on, streams};

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn max_len_waits_for_the_slowest_group_and_names_it() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    redis
        .call::<()>("XGROUP CREATE orders.created email $ MKSTREAM")
        .await;
    let billing = start_on(&redis, streams().max_len(100), &["jobs/billing"]).await;
    publish(
        &billing,
        CHANNEL,
        (0..1000).map(|n| Job::new(n).rejecting()),
    )
    .await;
    redis.wait_for_entries(DEAD, 1000).await;
    eventually("a warning", async || !logs.lines_with("max_len").is_empty()).await;
    assert_contains!(logs.lines_with("max_len")[0], "\"email\"");
    assert_eq!(redis.len(CHANNEL).await, 1000);

    let email = start_on(&redis, streams(), &["jobs/email"]).await;
    email.ctx().journal.wait_for_runs(1000).await;
    eventually("the trim", async || redis.len(CHANNEL).await <= 200).await;
    assert!(redis.len(CHANNEL).await >= 100 && redis.len(DEAD).await >= 1000);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn max_len_spares_a_pending_entry_and_trims_a_stream_without_groups() {
    let redis = Redis::start().await;
    redis
        .call::<()>("XGROUP CREATE pinned slow $ MKSTREAM")
        .await;
    let app = producer(
        streams().max_len(10).connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    publish(&app, "pinned", (0..500).map(Job::new)).await;
    redis
        .call::<()>("XREADGROUP GROUP slow someone STREAMS pinned >")
        .await;
    for channel in ["pinned", "unread"] {
        publish(&app, channel, (0..500).map(Job::new)).await;
    }
    eventually("the trim", async || redis.len("unread").await <= 110).await;
    assert_eq!(redis.len("pinned").await, 1000);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn max_len_spares_what_a_rewound_group_will_read_again() {
    let redis = Redis::start().await;
    let fill = "for n = 1, 1000 do redis.call('XADD', KEYS[1], n .. '-0', 'd', '{}') end";
    redis
        .send::<()>(redis::cmd("EVAL").arg(fill).arg(1).arg(CHANNEL))
        .await
        .unwrap();
    for command in [
        "XGROUP CREATE orders.created rewound 999-0",
        "XREADGROUP GROUP rewound departed STREAMS orders.created >",
        "XGROUP SETID orders.created rewound 300-0",
    ] {
        redis.call::<()>(command).await;
    }
    let app = producer(
        streams().max_len(10).connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    publish(&app, CHANNEL, [Job::new(1)]).await;
    eventually("the trim", async || redis.len(CHANNEL).await < 1000).await;
    let left = redis.len(CHANNEL).await;
    assert!(left > 700, "only {left} entries are left");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn old_names_and_acked_retries_are_removed_but_nothing_pending() {
    let redis = Redis::start().await;
    for command in [
        "XGROUP CREATE orders.created billing $ MKSTREAM",
        "XGROUP CREATECONSUMER orders.created billing idle",
        "XGROUP CREATE {orders.created}:billing:retry billing 0 MKSTREAM",
        "XADD {orders.created}:billing:retry 1-1 d {}",
        "XADD {orders.created}:billing:retry 1-2 d {\"n\":7}",
        "XREADGROUP GROUP billing departed STREAMS {orders.created}:billing:retry >",
        "XACK {orders.created}:billing:retry billing 1-1",
    ] {
        redis.call::<()>(command).await;
    }
    let app = start_on(&redis, streams().claim_idle(ms(500)), &["jobs/billing"]).await;
    publish(&app, CHANNEL, [Job::new(1).failing(2)]).await;
    app.ctx().journal.wait_for_success(7).await;
    let names = async |stream| {
        redis
            .call::<Vec<redis::Value>>(&format!("XINFO CONSUMERS {stream} billing"))
            .await
            .len()
    };
    eventually("the tidying", async || {
        names(CHANNEL).await <= 1 && names(RETRY).await <= 1 && redis.len(RETRY).await == 0
    })
    .await;
    app.shutdown().await;
    assert_eq!((names(CHANNEL).await, names(RETRY).await), (0, 0));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn neither_a_shutdown_nor_a_due_retry_waits_for_a_timer() {
    let (redis, never) = (Redis::start().await, ms(600_000));
    let builder = RedisStreams::builder()
        .block_timeout(never)
        .sweep_interval(never);
    let app = build(
        builder.connect(redis.url()).await.unwrap(),
        &["jobs/delayed"],
    )
    .drain_timeout(never)
    .start()
    .await
    .unwrap();
    publish(&app, "work", [Job::new(1).failing(2)]).await;
    app.ctx().journal.wait_for_success(1).await;
    tokio::time::timeout(ms(2000), app.shutdown())
        .await
        .unwrap();
    let connections = async || redis.call::<String>("CLIENT LIST").await.lines().count() == 1;
    eventually("every connection to close", connections).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_slow_consumer_holds_only_what_it_runs() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["jobs/email"]).await;
    publish(&app, CHANNEL, (0..100).map(|n| Job::new(n).sleeping(60))).await;
    app.ctx().journal.wait_for_runs(8).await;
    assert!(redis.pending(CHANNEL, "email").await.len() <= 2);
    let host_and_pid = format!("-{}", std::process::id());
    eventually("a default name", async || {
        redis
            .pending(CHANNEL, "email")
            .await
            .iter()
            .any(|it| it.0.contains(&host_and_pid))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn few_are_read_ahead_when_a_backlog_turns_from_small_messages_to_large() {
    let redis = Redis::start().await;
    redis
        .call::<()>("XGROUP CREATE work parallel 0 MKSTREAM")
        .await;
    let script = r#"for n = 1, 3000 do redis.call('XADD', KEYS[1], '*', 'd', '{"n":' .. n .. '}') end
        local large = '{"sleep_ms":600000,"padding":"' .. string.rep('x', 1048576) .. '"}'
        for _ = 1, 100 do redis.call('XADD', KEYS[1], '*', 'd', large) end"#;
    redis
        .send::<()>(redis::cmd("EVAL").arg(script).arg(1).arg("work"))
        .await
        .unwrap();

    let app = start_on(&redis, Tuning::patient().redis(), &["jobs/parallel"]).await;
    app.ctx().journal.wait_for_runs(3004).await;
    eventually("the small ones' acks", async || {
        let pending: Vec<(String, String, u64, u32)> =
            redis.call("XPENDING work parallel - + 1").await;
        let oldest: Vec<(String, Vec<String>)> = redis
            .call(&format!("XRANGE work {0} {0}", pending[0].0))
            .await;
        oldest[0].1[1].len() > 1000
    })
    .await;
    let read = redis.pending("work", "parallel").await.len();
    assert!(read <= 40, "{read} large messages were read");
}
