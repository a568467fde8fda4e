//! What is stored for order, pauses and delays, and what other programs can do to it.

use std::time::Duration;

use clove_runtime::State;
use clove_tests::Job;
use clove_tests::support::*;

use super::{CHANNEL, DEAD, start_on, streams};

const ORDERED: &[&str] = &["jobs/ordered"];
const LOCK: &str = "{accounts}:ordered:lock";

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_replica_that_has_lost_the_lock_unawares_takes_no_entry() {
    let redis = Redis::start().await;
    let app = start_on(&redis, Tuning::patient().redis(), ORDERED).await;
    publish(&app, "accounts", [Job::new(0)]).await;
    app.ctx().journal.wait_for_success(0).await;
    redis.wait_until_acked("accounts", "ordered").await;

    redis.call::<()>(&format!("DEL {LOCK}")).await;
    redis
        .call::<()>(&format!("ZADD {LOCK} inf abc:1:other"))
        .await;
    publish(&app, "accounts", [Job::new(1)]).await;
    wait_for_state(&app, State::Standby).await;
    assert_eq!(app.ctx().journal.started(), [0]);
    assert_eq!(redis.pending("accounts", "ordered").await, []);

    redis
        .call::<()>(&format!("ZADD {LOCK} 0 abc:1:other"))
        .await;
    app.ctx().journal.wait_for_success(1).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn all_that_the_last_holder_left_comes_first_though_its_leases_last() {
    let redis = Redis::start().await;
    redis
        .call::<()>("XGROUP CREATE accounts ordered 0 MKSTREAM")
        .await;
    let fill =
        r#"for n = 0, 2599 do redis.call('XADD', KEYS[1], '*', 'd', '{"n":' .. n .. '}') end"#;
    redis
        .send::<()>(redis::cmd("EVAL").arg(fill).arg(1).arg("accounts"))
        .await
        .unwrap();
    redis
        .call::<()>("XREADGROUP GROUP ordered departed COUNT 2500 STREAMS accounts >")
        .await;
    redis
        .call::<()>(&format!("ZADD {LOCK} 1 abc:1:departed"))
        .await;

    let app = start_on(&redis, Tuning::patient().redis(), ORDERED).await;
    app.ctx().journal.wait_for_runs(2600).await;
    assert_eq!(app.ctx().journal.started(), Vec::from_iter(0..2600));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_turn_waits_for_a_replica_that_is_not_ordered() {
    let redis = Redis::start().await;
    redis
        .call::<()>("XGROUP CREATE accounts ordered 0 MKSTREAM")
        .await;
    redis.add("accounts", &["d", r#"{"n":0}"#]).await;
    redis.add("accounts", &["d", r#"{"n":1}"#]).await;
    let began = tokio::time::Instant::now();
    redis
        .call::<()>("XREADGROUP GROUP ordered unordered COUNT 1 STREAMS accounts >")
        .await;

    let app = start_on(&redis, streams().claim_idle(ms(1500)), ORDERED).await;
    let runs = app.ctx().journal.wait_for_runs(2).await;
    assert_eq!(app.ctx().journal.started(), [0, 1]);
    assert!(runs[0].at - began >= ms(1490));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn order_a_pause_and_a_delay_need_no_more_permissions_and_work_on_a_cluster() {
    let docs = include_str!("../../../docs/redis.md");
    let user = docs
        .lines()
        .find(|line| line.starts_with("user shop "))
        .unwrap();
    let redis = Redis::with_config(&format!("cluster-enabled yes\n{user}")).await;
    redis.own_every_slot().await;
    let url = redis.url().replace("://", "://shop:secret@");
    let app = start(
        streams().prefix("shop:").connect(url).await.unwrap(),
        ORDERED,
    )
    .await;
    app.pause("jobs/ordered").await.unwrap();
    wait_for_state(&app, State::Paused).await;
    app.ctx()
        .bus
        .events
        .publish("accounts", &Job::new(1))
        .delay(ms(300))
        .await
        .unwrap();
    app.resume("jobs/ordered").await.unwrap();
    app.ctx().journal.wait_for_success(1).await;
    eventually("a clean report", async || app.health()[0].detail.is_none()).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn an_ordered_backlog_drains_on_a_full_server() {
    let redis = Redis::start().await;
    let first = start_on(&redis, streams(), ORDERED).await;
    first.shutdown().await;
    redis.add("accounts", &["d", r#"{"n":1}"#]).await;
    redis.call::<()>("CONFIG SET maxmemory 1").await;
    let second = start_on(&redis, streams(), ORDERED).await;
    second.ctx().journal.wait_for_success(1).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_delay_counts_from_the_entrys_own_time() {
    let redis = Redis::start().await;
    redis
        .call::<()>("XGROUP CREATE orders.created billing 0 MKSTREAM")
        .await;
    let app = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    let hour = Duration::from_secs(3600);
    app.ctx()
        .bus
        .events
        .publish(CHANNEL, &Job::new(1))
        .delay(hour)
        .await
        .unwrap();
    let entry = redis.entries(CHANNEL).await.remove(0);
    assert_eq!(entry.get("clove-delay"), "3600000");

    let _consumer = start_on(&redis, streams(), &["jobs/billing"]).await;
    redis.wait_until_acked(CHANNEL, "billing").await;
    let delayed = async || {
        let command = "ZRANGE {orders.created}:billing:delayed 0 0 WITHSCORES";
        redis.call::<Vec<(String, u64)>>(command).await.pop()
    };
    eventually("the move", async || delayed().await.is_some()).await;
    let added: u64 = entry.id.split('-').next().unwrap().parse().unwrap();
    assert_eq!(delayed().await.unwrap().1, added + 1 + 3_600_000);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn garbage_and_copies_have_no_delay() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    for delay in [
        "soon",
        "-1",
        "1e9",
        "99999999999999",
        "99999999999999999999999",
    ] {
        redis.add(CHANNEL, &["d", "{}", "clove-delay", delay]).await;
    }
    redis
        .add(
            CHANNEL,
            &["d", "{}", "clove-delay", "3600000", "clove-origin", "1-1"],
        )
        .await;
    redis
        .add(super::RETRY, &["d", "{}", "clove-delay", "3600000"])
        .await;
    app.ctx().journal.wait_for_runs(7).await;
    assert_eq!(redis.len(DEAD).await, 0);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn applications_that_share_a_bus_are_separate_consumers() {
    let redis = Redis::start().await;
    let bus = streams().consumer("me").connect(redis.url()).await.unwrap();
    let apps = [
        start(bus.clone(), &["jobs/email"]).await,
        start(bus, &["jobs/email"]).await,
    ];
    publish(
        &apps[0],
        CHANNEL,
        (0..2).map(|n| Job::new(n).sleeping(600_000)),
    )
    .await;
    eventually("both jobs", async || {
        redis.pending(CHANNEL, "email").await.len() == 2
    })
    .await;
    let mut pending = redis.pending(CHANNEL, "email").await;
    pending.sort();
    assert_eq!(pending, [("me".to_owned(), 1), ("me-2".to_owned(), 1)]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_lock_that_is_lost_during_the_quarantine_ends_the_turn() {
    let redis = Redis::start().await;
    let app = start_on(&redis, Tuning::patient().redis(), ORDERED).await;
    app.ctx().journal.pause(true);
    redis
        .add("{accounts}:ordered:quarantine", &["d", "{}"])
        .await;
    app.ctx().journal.wait_for_runs(1).await;

    redis
        .call::<()>(&format!("ZADD {LOCK} inf abc:1:other"))
        .await;
    redis
        .call::<()>(&format!("ZREMRANGEBYRANK {LOCK} 0 0"))
        .await;
    app.ctx().journal.pause(false);
    wait_for_state(&app, State::Standby).await;
}
