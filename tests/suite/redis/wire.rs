//! The stored format, which CloveJS shares and which later releases must read.

use std::time::{Duration, SystemTime};

use clove_runtime::Retries;
use clove_runtime::redis::RedisStreams;
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};
use serde_json::json;

use super::{CHANNEL, DEAD, RETRY, start_on, streams};

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_publish_is_one_entry() {
    let redis = Redis::start().await;
    let app = producer(
        streams()
            .prefix("shop:")
            .connect(redis.url())
            .await
            .unwrap(),
        &["jobs/email"],
    )
    .await;
    let events = &app.ctx().bus.events;
    events
        .publish(CHANNEL, &json!({"name": "Zoë 🎉"}))
        .await
        .unwrap();
    events
        .publish(CHANNEL, &1)
        .key("k7")
        .id("m1")
        .header("trace", "abc")
        .header("città", "Київ")
        .await
        .unwrap();
    events.publish(CHANNEL, &()).key("").id("").await.unwrap();

    let stored: Vec<_> = redis
        .entries("shop:orders.created")
        .await
        .iter()
        .map(|entry| entry.fields.join("|"))
        .collect();
    assert_eq!(
        stored,
        [
            r#"d|{"name":"Zoë 🎉"}"#,
            r#"d|1|h|{"trace":"abc","città":"Київ"}|k|k7|i|m1"#,
            "d|null|k||i|"
        ]
    );
    let mut keys: Vec<String> = redis.call("KEYS *").await;
    keys.sort();
    assert_eq!(keys, ["shop:orders.created", "{shop:orders.created}:clove"]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_delayed_retry_is_a_member_scored_by_the_servers_clock() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["jobs/patient"]).await;
    let id = redis
        .add(
            "work",
            &["d", r#"{"fails":1}"#, "h", r#"{"trace":"abc"}"#, "i", "m1"],
        )
        .await;
    app.ctx().journal.wait_for_runs(1).await;
    redis.wait_until_acked("work", "patient").await;

    let (member, due): (String, u64) = redis
        .call("ZRANGE {work}:patient:delayed 0 -1 WITHSCORES")
        .await;
    let headers = r#"{"trace":"abc","x-clove-attempt":"2"}"#;
    let expected = [
        "d",
        r#"{"fails":1}"#,
        "h",
        headers,
        "i",
        "m1",
        "s",
        &id,
        "clove-origin",
        &id,
    ];
    assert_eq!(
        serde_json::from_str::<Vec<String>>(&member).unwrap(),
        expected
    );
    let wait = due - id.split('-').next().unwrap().parse::<u64>().unwrap();
    assert!((1_800_000..3_700_000).contains(&wait), "{wait}");
    assert_eq!(app.status().await.unwrap()[0].counts.delayed, Some(1));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn dead_letters_end_with_the_verdict() {
    let redis = Redis::start().await;
    let _app = start_on(&redis, streams().prefix("shop:"), &["jobs/billing"]).await;
    let first = redis
        .add(
            "shop:orders.created",
            &["d", r#"{"rejects":true}"#, "k", "k7"],
        )
        .await;
    let second = redis
        .add("shop:orders.created", &["d", r#"{"fails":9}"#, "i", "m1"])
        .await;

    let dead = redis.wait_for_entries("shop:clove.dead", 2).await;
    let verdict = "channel|orders.created|subscription|billing";
    let rejected = format!(
        r#"d|{{"rejects":true}}|k|k7|clove-origin|{first}|reason|unknown tenant|failures|0|{verdict}"#
    );
    let exhausted = format!(
        r#"d|{{"fails":9}}|i|m1|h|{{"x-clove-attempt":"3"}}|s|{}|clove-origin|{second}|reason|{}|failures|3|{verdict}"#,
        dead[1].get("s"),
        "Retries exhausted after 3 attempt(s): boom"
    );
    assert_eq!(
        [dead[0].fields.join("|"), dead[1].fields.join("|")],
        [rejected, exhausted]
    );
    assert_eq!(
        (
            redis.len("{shop:orders.created}:billing:retry").await,
            redis.len("shop:orders.created").await
        ),
        (0, 2)
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn what_clovejs_stored_is_read() {
    let redis = Redis::start().await;
    let member = r#"["d","{\"n\":1}","h","{\"trace\":\"abc\",\"x-clove-attempt\":\"2\"}","k","k7","i","m1","s","1798790473172-0"]"#;
    redis
        .send::<()>(
            redis::cmd("ZADD")
                .arg("{orders.created}:billing:delayed")
                .arg(1)
                .arg(member),
        )
        .await
        .unwrap();
    let verdict = [
        "reason",
        "boom",
        "failures",
        "3",
        "channel",
        CHANNEL,
        "subscription",
        "billing",
    ];
    redis
        .add(
            DEAD,
            (
                &[
                    "d",
                    r#"{"n":2}"#,
                    "h",
                    r#"{"x-clove-attempt":"3"}"#,
                    "s",
                    "5-0",
                ],
                &verdict,
            ),
        )
        .await;

    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    let message = app.ctx().journal.wait_for_runs(1).await.remove(0).message;
    assert_eq!(
        (
            message.id(),
            message.key(),
            message.attempt(),
            message.headers().len()
        ),
        (Some("m1"), Some("k7"), 2, 1)
    );
    assert_eq!(
        message.timestamp(),
        Some(SystemTime::UNIX_EPOCH + Duration::from_millis(1_798_790_473_172))
    );

    assert_eq!(app.dead_letters().redrive().await.unwrap(), 1);
    let run = app.ctx().journal.wait_for_runs(2).await.remove(1);
    assert_eq!(
        (run.n, run.message.attempt(), run.message.id()),
        (2, 1, Some("5-0"))
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn every_byte_survives_delays_and_dead_lettering() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["payloads/raw"]).await;
    let body: Vec<u8> = (0..=255).collect();
    let id = redis
        .add("raw", ("d", &body, "extra", &body, "h", &body))
        .await;

    let dead = wait_for_dead(&app, 1).await.remove(0);
    assert_eq!(
        (&dead.body[..], dead.message_id),
        (&body[..], Some(id.clone()))
    );
    assert!(
        app.ctx()
            .journal
            .runs()
            .iter()
            .all(|run| *run.message.body() == body && run.message.id() == Some(&id))
    );
    let stored: Vec<(String, Vec<Vec<u8>>)> = redis.call("XRANGE clove.dead - +").await;
    assert_eq!(
        stored[0].1.iter().filter(|value| **value == body).count(),
        3
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn foreign_entries_are_handled_or_dead_lettered_with_the_cause() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    let many: Vec<_> = (0..10_000).map(|n| (n, n)).collect();
    redis.add(CHANNEL, &["payload", "{}", "kind", "x"]).await;
    redis.add(CHANNEL, &["d", "{not json"]).await;
    redis.add(CHANNEL, ("d", vec![b' '; 9_000_000])).await;
    redis.add(CHANNEL, ("d", r#"{"fails":9}"#, &many)).await;
    redis
        .add(
            CHANNEL,
            ("h", b"\xff\xfe", "d", "\u{feff}{\"n\":1}", "s", "mine"),
        )
        .await;
    redis
        .add(
            CHANNEL,
            &[
                "d",
                r#"{"n":2}"#,
                "h",
                r#"{"x-clove-attempt":"-4","tries":3}"#,
            ],
        )
        .await;

    let mut reasons: Vec<_> = wait_for_dead(&app, 4)
        .await
        .into_iter()
        .map(|letter| letter.reason)
        .collect();
    reasons.sort();
    assert_contains!(
        reasons[0],
        "Payload failed to decode: ",
        r#"["payload", "kind"]"#,
        "body_field"
    );
    assert_contains!(reasons[1], "not valid JSON");
    assert_contains!(reasons[2], "too large");
    assert_contains!(reasons[3], "Retries exhausted");
    app.ctx().journal.wait_for_success(2).await;
    assert_eq!(app.ctx().journal.succeeded(), [1, 2]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn options_change_the_body_field_the_start_and_the_dead_letters() {
    let redis = Redis::start().await;
    redis
        .add(CHANNEL, &["payload", r#"{"n":1,"rejects":true}"#])
        .await;
    let early = || streams().body_field("payload").start_at_earliest(true);
    let app = start_on(
        &redis,
        early().dead_letter("graveyard").consumer("me"),
        &["jobs/billing"],
    )
    .await;
    assert_eq!(
        redis.wait_for_entries("graveyard", 1).await[0].get("reason"),
        "unknown tenant"
    );
    publish(&app, CHANNEL, [Job::new(2)]).await;
    app.ctx().journal.wait_for_success(2).await;
    app.shutdown().await;

    let app = start_on(&redis, early().no_dead_letter(), &["jobs/billing"]).await;
    publish(&app, CHANNEL, [Job::new(3).rejecting()]).await;
    app.ctx().journal.wait_for_runs(1).await;
    redis.wait_until_acked(CHANNEL, "billing").await;
    assert_eq!(
        (
            app.ctx().journal.started(),
            redis.len(DEAD).await,
            redis.len(RETRY).await
        ),
        (vec![3], 0, 0)
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn what_it_cannot_do_fails_the_boot() {
    let redis = Redis::start().await;
    let bus = RedisStreams::builder()
        .retries(Retries::Immediate)
        .connect(redis.url())
        .await
        .unwrap();
    let error = build(bus, &["jobs/delayed", "jobs/star"])
        .start()
        .await
        .unwrap_err();
    assert_contains!(error, "asks for a backoff", "has no patterns");

    redis.call::<()>("SET orders.created text").await;
    let error = build(
        RedisStreams::connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .start()
    .await
    .unwrap_err();
    assert_contains!(
        error,
        "WRONGTYPE",
        "src/consumers/jobs.rs",
        "src/bus/events.rs"
    );
    crate::cli::check_finds(&redis.url(), "jobs/email", "WRONGTYPE");
    crate::cli::check_passes(&redis.url(), "jobs/parallel");
    assert_contains!(
        streams()
            .block_timeout(ms(0))
            .connect(redis.url())
            .await
            .unwrap_err(),
        "`block_timeout`"
    );
    assert_contains!(
        streams()
            .body_field("h")
            .connect(redis.url())
            .await
            .unwrap_err(),
        "`body_field`"
    );
}
