//! Redis refuses a write, loses data, or holds something unexpected.

use clove_runtime::State;
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};

use super::{CHANNEL, DEAD, start_on, streams};

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_refused_copy_stays_pending_and_holds_up_nothing() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    let app = start_on(&redis, streams().claim_idle(ms(300)), &["jobs/delayed"]).await;
    redis
        .call::<()>("MSET clove.dead text {work}:delayed:delayed text")
        .await;
    publish(
        &app,
        "work",
        [
            Job::new(1).rejecting(),
            Job::new(2).failing(1),
            Job::new(3).sleeping(1000),
        ],
    )
    .await;
    wait_for_detail(&app, "a dead letter could not be written").await;
    wait_for_detail(&app, "a retry could not be written").await;
    app.ctx().journal.wait_for_success(3).await;
    eventually("only the ack", async || {
        redis.pending("work", "delayed").await.len() == 2
    })
    .await;
    assert_contains!(logs.text(), "WRONGTYPE");

    redis
        .call::<()>("DEL clove.dead {work}:delayed:delayed")
        .await;
    app.ctx().journal.wait_for_success(2).await;
    wait_until_settled(&app).await;
    assert_eq!(
        (app.ctx().journal.started(), redis.len(DEAD).await),
        (vec![1, 2, 3, 2], 1)
    );
    eventually("a clean report", async || app.health()[0].detail.is_none()).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_full_server_loses_nothing() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    app.ctx().journal.pause(true);
    publish(&app, CHANNEL, [Job::new(1).failing(1)]).await;
    redis.call::<()>("CONFIG SET maxmemory 1").await;
    app.ctx().journal.pause(false);
    wait_for_detail(&app, "OOM").await;
    let error = app
        .ctx()
        .bus
        .events
        .publish(CHANNEL, &Job::new(2))
        .await
        .unwrap_err();
    assert!(
        !error.is_outcome_unknown() && error.to_string().contains("OOM"),
        "{error}"
    );

    redis.call::<()>("CONFIG SET maxmemory 0").await;
    app.ctx().journal.wait_for_success(1).await;
    assert_eq!(app.ctx().journal.started(), [1, 1]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_refused_ack_is_repeated_without_the_handler() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    redis.call::<()>("ACL SETUSER default -xack").await;
    publish(&app, CHANNEL, (0..5).map(Job::new)).await;
    wait_for_detail(&app, "an ack could not be written").await;
    redis.call::<()>("ACL SETUSER default +xack").await;
    wait_until_settled(&app).await;
    assert_eq!(app.ctx().journal.started(), [0, 1, 2, 3, 4]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_copy_whose_reply_is_lost_is_written_once() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let bus = streams()
        .claim_idle(ms(600_000))
        .connect(format!("redis://127.0.0.1:{}", proxy.port))
        .await
        .unwrap();
    let app = start(bus, &["jobs/parallel"]).await;
    let journal = &app.ctx().journal;
    publish(&app, "work", [Job::new(0).rejecting()]).await;
    redis.wait_for_entries(DEAD, 1).await;
    journal.pause(true);
    publish(
        &app,
        "work",
        [Job::new(1).rejecting(), Job::new(2).failing(1)],
    )
    .await;
    journal.wait_for_runs(3).await;

    proxy.set(Link::NoReplies);
    journal.pause(false);
    // The read that takes this one is lost too, and its lease outlasts the test.
    redis.add("work", &["d", r#"{"n":3}"#]).await;
    wait_for_detail(&app, "could not be written").await;
    proxy.set(Link::Open);
    wait_until_settled(&app).await;
    app.drain().await;
    assert_eq!(
        (sorted(journal.started()), redis.len(DEAD).await),
        (vec![0, 1, 2, 2, 3], 2)
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_lost_group_is_made_again_skipping_nothing() {
    let mut redis = Redis::start().await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    let losses = [
        "XGROUP DESTROY orders.created billing",
        "DEL orders.created",
        "DEL {orders.created}:billing:retry",
        "FLUSHALL",
        "restart",
    ];
    for (round, loss) in (0..).zip(losses) {
        publish(&app, CHANNEL, (0..50).map(|n| Job::new(round * 100 + n))).await;
        app.ctx().journal.wait_for_success(round * 100 + 49).await;
        wait_until_settled(&app).await;
        match loss {
            "restart" => redis.restart().await,
            command => redis.call(command).await,
        }
        redis
            .add(
                CHANNEL,
                ("d", format!(r#"{{"n":{},"fails":1}}"#, round * 100 + 50)),
            )
            .await;
        app.ctx().journal.wait_for_success(round * 100 + 50).await;
    }
    let replayed = app.ctx().journal.succeeded().len() - 5 * 51;
    assert!(replayed < 20, "{replayed} were replayed");
    wait_for_state(&app, State::Consuming).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_publisher_does_not_notice_a_restart_between_publishes() {
    let mut redis = Redis::start().await;
    let app = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    publish(&app, CHANNEL, [Job::new(1)]).await;
    redis.restart().await;
    publish(&app, CHANNEL, [Job::new(2)]).await;
    redis.process.kill();
    eventually("a certain failure", async || {
        !app.ctx()
            .bus
            .events
            .publish(CHANNEL, &3)
            .await
            .unwrap_err()
            .is_outcome_unknown()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn garbage_among_the_delayed_is_dead_lettered_and_stops_nothing() {
    let redis = Redis::start().await;
    let huge = serde_json::to_string(&vec!["x"; 9000]).unwrap();
    for member in [
        "not json",
        "[]",
        r#"["odd"]"#,
        r#"["d",7]"#,
        r#"{"d":"1"}"#,
        &huge,
        r#"["d","{\"n\":1}"]"#,
    ] {
        redis
            .send::<()>(
                redis::cmd("ZADD")
                    .arg("{orders.created}:billing:delayed")
                    .arg("-inf")
                    .arg(member),
            )
            .await
            .unwrap();
    }
    redis
        .call::<()>("ZADD {orders.created}:billing:delayed inf never")
        .await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    app.ctx().journal.wait_for_success(1).await;
    let dead = redis.wait_for_entries(DEAD, 6).await;
    assert!(
        dead.iter()
            .any(|entry| entry.get("unreadable-delayed-member") == "not json")
    );
    assert_eq!(app.health()[0].detail, None);
    assert_eq!(app.status().await.unwrap()[0].counts.dead, Some(6));
    assert_eq!(app.dead_letters().redrive().await.unwrap(), 6);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_dead_workers_entries_come_back_together_and_deleted_ones_are_counted() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    redis
        .call::<()>("XGROUP CREATE orders.created billing 0 MKSTREAM")
        .await;
    let mut ids = Vec::new();
    for n in 0..300 {
        ids.push(redis.add(CHANNEL, ("d", format!(r#"{{"n":{n}}}"#))).await);
    }
    redis
        .call::<()>("XREADGROUP GROUP billing departed STREAMS orders.created >")
        .await;
    redis
        .call::<()>(&format!("XDEL orders.created {}", ids[0]))
        .await;

    // One sweep must be enough.
    let app = start_on(
        &redis,
        streams().claim_idle(ms(500)).sweep_interval(ms(600_000)),
        &["jobs/billing"],
    )
    .await;
    app.ctx().journal.wait_for_success(299).await;
    redis.wait_until_acked(CHANNEL, "billing").await;
    assert_eq!(app.ctx().journal.started(), (1..300).collect::<Vec<_>>());
    assert_contains!(logs.text(), "1 pending entries were deleted");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_message_deleted_while_it_runs_still_gets_its_retry() {
    let redis = Redis::start().await;
    let app = start_on(&redis, streams().claim_idle(ms(150)), &["jobs/billing"]).await;
    let id = redis
        .add(CHANNEL, &["d", r#"{"n":1,"fails":1,"sleep_ms":500}"#])
        .await;
    app.ctx().journal.wait_for_runs(1).await;
    redis.call::<()>(&format!("XDEL orders.created {id}")).await;
    app.ctx().journal.wait_for_success(1).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn renewal_raises_no_count_and_takes_back_no_lost_lease() {
    let redis = Redis::start().await;
    let app = start_on(
        &redis,
        streams().claim_idle(ms(300)).consumer("me"),
        &["jobs/billing"],
    )
    .await;
    app.ctx().journal.pause(true);
    let id = redis.add(CHANNEL, &["d", r#"{"rejects":true}"#]).await;
    wait_for_detail(&app, "has been running").await;
    assert_eq!(
        redis.pending(CHANNEL, "billing").await,
        [("me".to_owned(), 1)]
    );

    let steal = format!("XCLAIM orders.created billing thief 0 {id} JUSTID");
    redis.call::<()>(&steal).await;
    tokio::time::sleep(ms(250)).await;
    assert_eq!(redis.pending(CHANNEL, "billing").await[0].0, "thief");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_failure_just_after_its_group_or_its_retry_entry_was_lost_is_not_lost() {
    let redis = Redis::start().await;
    let app = start_on(
        &redis,
        streams().sweep_interval(ms(1000)),
        &["jobs/billing"],
    )
    .await;
    let journal = &app.ctx().journal;
    journal.pause(true);
    publish(&app, CHANNEL, [Job::new(1).failing(1)]).await;
    journal.wait_for_runs(1).await;
    redis
        .call::<()>("XGROUP DESTROY orders.created billing")
        .await;
    journal.pause(false);
    journal.wait_for_success(1).await;

    publish(&app, CHANNEL, [Job::new(2).failing(2).sleeping(1500)]).await;
    eventually("the retry", async || {
        journal
            .runs()
            .iter()
            .any(|run| run.n == 2 && run.message.attempt() == 2)
    })
    .await;
    redis.call::<()>("DEL {orders.created}:billing:retry").await;
    journal.wait_for_success(2).await;
}
