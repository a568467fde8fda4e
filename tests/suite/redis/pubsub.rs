//! The fire-and-forget bus.

use clove_runtime::conformance::Suite;
use clove_runtime::redis::RedisPubSub;
use clove_runtime::{Bus, State};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};
use futures_util::StreamExt;

use super::CHANNEL;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn it_passes_the_conformance_suite_with_and_without_an_envelope() {
    let redis = Redis::start().await;
    for envelope in [false, true] {
        let connect = || {
            RedisPubSub::builder()
                .envelope(envelope)
                .connect(redis.url())
        };
        Suite::new(connect)
            .without_id_and_key()
            .run()
            .await
            .unwrap();
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_message_is_the_bare_payload_or_an_envelope() {
    let redis = Redis::start().await;
    let mut listener = redis::Client::open(redis.url())
        .unwrap()
        .get_async_pubsub()
        .await
        .unwrap();
    listener.subscribe("shop:a").await.unwrap();
    let connect = async |envelope| {
        let bus = RedisPubSub::builder()
            .prefix("shop:")
            .envelope(envelope)
            .connect(redis.url())
            .await
            .unwrap();
        producer(bus, &["jobs/email"])
            .await
            .ctx()
            .bus
            .events
            .clone()
    };
    let (bare, wrapped) = (connect(false).await, connect(true).await);
    assert_contains!(
        bare.publish("a", &0).header("t", "x").await.unwrap_err(),
        "envelope(true)"
    );
    bare.publish("a", &[1]).key("k").id("i").await.unwrap();
    wrapped.publish("a", &[2]).await.unwrap();
    wrapped
        .publish("a", &[3])
        .key("k")
        .id("i")
        .header("trace", "abc")
        .await
        .unwrap();

    let sent: Vec<String> = listener
        .on_message()
        .take(3)
        .map(|message| message.get_payload().unwrap())
        .collect()
        .await;
    assert_eq!(
        sent,
        ["[1]", r#"{"d":[2]}"#, r#"{"d":[3],"h":{"trace":"abc"}}"#]
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn retries_and_topic_patterns_fail_the_boot() {
    let redis = Redis::start().await;
    let bus = RedisPubSub::connect(redis.url()).await.unwrap();
    let error = build(bus, &["jobs/hash", "jobs/billing", "jobs/exact"])
        .start()
        .await
        .unwrap_err();
    assert_contains!(
        error,
        "2 problems",
        "subscription \"hash\"",
        "pattern(\"orders.*\")",
        "never redelivers"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn patterns_are_globs_and_the_prefix_is_not() {
    let redis = Redis::start().await;
    let app = start(
        RedisPubSub::builder()
            .prefix("[ab]:")
            .connect(redis.url())
            .await
            .unwrap(),
        &["jobs/star"],
    )
    .await;
    redis.call::<()>("PUBLISH a:orders.x {}").await;
    redis.call::<()>("PUBLISH [ab]:orders.x.y {}").await;
    assert_eq!(
        app.ctx().journal.wait_for_runs(1).await[0]
            .message
            .channel(),
        "orders.x.y"
    );
    app.dispatch("orders.x.y", &Job::new(1)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_harness_matches_globs_as_redis_does() {
    let (redis, mut rng) = (Redis::start().await, fastrand::Rng::with_seed(16));
    let (bus, mut connection) = (
        RedisPubSub::connect(redis.url()).await.unwrap(),
        redis.connection().await.unwrap(),
    );
    let mut text = |alphabet: &[u8], most| -> String {
        (0..rng.usize(1..most))
            .map(|_| char::from(*rng.choice(alphabet).unwrap()))
            .collect()
    };
    let channels: std::collections::BTreeSet<_> = (0..200).map(|_| text(b"abc-^]\\", 4)).collect();
    redis
        .send::<()>(
            redis::cmd("MSET").arg(channels.iter().map(|name| (name, 1)).collect::<Vec<_>>()),
        )
        .await
        .unwrap();
    for _ in 0..2000 {
        let pattern = text(b"abc**?[[]]^-\\", 7);
        let expected: std::collections::BTreeSet<String> = redis::cmd("KEYS")
            .arg(&pattern)
            .query_async(&mut connection)
            .await
            .unwrap();
        assert!(
            channels
                .iter()
                .filter(|channel| bus.matches(&pattern, channel))
                .eq(&expected),
            "{pattern}"
        );
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_slow_handler_drops_what_does_not_fit_and_says_so() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    let app = start(
        RedisPubSub::builder()
            .capacity(10)
            .connect(redis.url())
            .await
            .unwrap(),
        &["jobs/email"],
    )
    .await;
    app.ctx().journal.pause(true);
    publish(&app, CHANNEL, [Job::new(0)]).await;
    app.ctx().journal.wait_for_runs(1).await;
    publish(&app, CHANNEL, (1..100).map(Job::new)).await;
    wait_for_detail(&app, "89 in all").await;
    app.ctx().journal.pause(false);
    app.shutdown().await;
    assert_eq!(app.ctx().journal.succeeded(), (0..=10).collect::<Vec<_>>());
    assert_contains!(logs.text(), "dropped 89");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn it_subscribes_again_after_a_lost_connection() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let bus = RedisPubSub::builder()
        .command_timeout(ms(1000))
        .connect(format!("redis://127.0.0.1:{}", proxy.port))
        .await;
    let app = start(bus.unwrap(), &["jobs/email"]).await;
    for (n, fault) in [(1, Link::Cut), (2, Link::BlackHole)] {
        proxy.set(fault);
        wait_for_state(&app, State::Reconnecting).await;
        proxy.set(Link::Open);
        wait_for_state(&app, State::Consuming).await;
        eventually("a publish", async || {
            app.ctx()
                .bus
                .events
                .publish(CHANNEL, &Job::new(n))
                .await
                .is_ok()
        })
        .await;
        app.ctx().journal.wait_for_success(n).await;
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_shutdown_ends_while_messages_keep_coming() {
    let redis = Redis::start().await;
    let bus = RedisPubSub::connect(redis.url()).await.unwrap();
    let app = build(bus, &["jobs/email"])
        .drain_timeout(ms(600_000))
        .start()
        .await
        .unwrap();
    let publishing = async {
        // Faster than they are handled, so the queue is never empty.
        loop {
            redis
                .call::<()>(r#"PUBLISH orders.created {"sleep_ms":50}"#)
                .await;
            tokio::time::sleep(ms(10)).await;
        }
    };
    let stopping = async {
        app.ctx().journal.wait_for_runs(3).await;
        tokio::time::timeout(ms(30_000), app.shutdown())
            .await
            .unwrap();
    };
    tokio::select! {
        () = publishing => {}
        () = stopping => {}
    }
}
