//! The stream for possible poison messages.

use clove_tests::support::*;

use super::{CHANNEL, DEAD, start_on, streams};

const QUARANTINE: &str = "{orders.created}:billing:quarantine";

/// Leaves an entry pending, as a replica of any version does that has died on it twice.
async fn add_suspect(redis: &Redis, fields: &[&str]) -> String {
    redis
        .call::<()>("XGROUP CREATE orders.created billing 0 MKSTREAM")
        .await;
    let id = redis.add(CHANNEL, fields).await;
    redis
        .call::<()>("XREADGROUP GROUP billing departed STREAMS orders.created >")
        .await;
    let twice = format!("XCLAIM orders.created billing departed 0 {id} TIME 1 RETRYCOUNT 2");
    redis.call::<()>(&twice).await;
    id
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_suspect_is_moved_whole_with_its_count_and_deleted_when_acked() {
    let redis = Redis::start().await;
    let fields = [
        "d",
        r#"{"n":1,"sleep_ms":2000}"#,
        "k",
        "key",
        "foreign",
        "kept",
    ];
    let id = add_suspect(&redis, &fields).await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    app.ctx().journal.pause(true);

    let run = app.ctx().journal.wait_for_runs(1).await.remove(0);
    assert_eq!(
        (run.message.id(), run.message.key()),
        (Some(&*id), Some("key"))
    );
    assert!(run.message.headers().is_empty() && run.message.attempt() == 1);
    let copy = redis.entries(QUARANTINE).await.remove(0);
    assert_eq!(
        (copy.get("h"), copy.get("foreign")),
        (r#"{"x-clove-deliveries":"2"}"#, "kept")
    );
    assert_eq!(redis.pending(CHANNEL, "billing").await, []);
    assert_eq!(app.status().await.unwrap()[0].counts.pending, Some(1));

    app.ctx().journal.pause(false);
    wait_until_settled(&app).await;
    assert_eq!(redis.len(QUARANTINE).await, 0);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_redriven_suspect_starts_its_count_again() {
    let redis = Redis::start().await;
    add_suspect(
        &redis,
        &["d", r#"{"rejects":true}"#, "h", r#"{"tenant":"acme"}"#],
    )
    .await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    redis.wait_for_entries(DEAD, 1).await;
    app.shutdown().await;

    let operator = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    assert_eq!(operator.dead_letters().redrive().await.unwrap(), 1);
    assert_eq!(
        redis.entries(super::RETRY).await[0].get("h"),
        r#"{"tenant":"acme"}"#
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_message_released_from_the_quarantine_goes_back_there_uncounted() {
    let redis = Redis::start().await;
    let key = "{work}:wide:quarantine";
    // Job 1 is on its last delivery, so it cannot run with job 0.
    for (n, deliveries) in [(0, 2), (1, 9)] {
        let body = format!(r#"{{"n":{n},"sleep_ms":600000}}"#);
        let headers = format!(r#"{{"x-clove-deliveries":"{deliveries}"}}"#);
        redis.add(key, &["d", &body, "h", &headers]).await;
    }
    let app = start_on(&redis, Tuning::patient().redis(), &["jobs/wide"]).await;
    app.ctx().journal.wait_for_runs(1).await;

    let counts: Vec<_> = redis
        .pending(key, "wide")
        .await
        .iter()
        .map(|it| it.1)
        .collect();
    assert_eq!((app.ctx().journal.started(), counts), (vec![0], vec![1, 0]));
    assert_eq!(redis.len(key).await, 2);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_failed_read_of_the_quarantine_spends_no_delivery() {
    let logs = Logs::capture();
    let redis = Redis::start().await;
    let builder = Tuning::patient().redis().consumer("me").max_deliveries(1);
    let app = start_on(&redis, builder, &["jobs/billing"]).await;
    redis.call::<()>("ACL SETUSER default -xreadgroup").await;
    redis
        .add(
            QUARANTINE,
            &["d", r#"{"n":1}"#, "h", r#"{"x-clove-deliveries":"0"}"#],
        )
        .await;
    eventually("a failed read", async || {
        logs.text().contains("quarantine could not be read")
    })
    .await;

    // What that read would have left behind if its reply had been lost.
    redis
        .call::<()>("ACL SETUSER test on >secret ~* +@all")
        .await;
    let mut commands = redis::pipe();
    commands.cmd("AUTH").arg("test").arg("secret");
    commands
        .cmd("XREADGROUP")
        .arg(&["GROUP", "billing", "me", "STREAMS", QUARANTINE, ">"]);
    commands
        .exec_async(&mut redis.connection().await.unwrap())
        .await
        .unwrap();

    app.ctx().journal.wait_for_success(1).await;
    assert_eq!(redis.len(DEAD).await, 0);
}
