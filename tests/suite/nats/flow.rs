//! How much is asked for at once, and when a retry is due.

use super::*;

/// It cuts off a client that has this much waiting for it.
async fn strict_server() -> Nats {
    Nats::with_config("max_pending: 24MB").await
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn large_messages_after_small_ones_do_not_overrun_the_connection() {
    let nats = strict_server().await;
    let plain = async_nats::connect(nats.url()).await.unwrap();
    let connect = async || Tuning::patient().nats().connect(nats.url()).await.unwrap();
    start(connect().await, &["jobs/wide"])
        .await
        .shutdown()
        .await;
    for n in 0..3000 {
        plain
            .publish("work", format!(r#"{{"n":{n}}}"#).into())
            .await
            .unwrap();
    }
    for n in 3000..3200 {
        let body = format!(r#"{{"n":{n},"padding":"{}"}}"#, "x".repeat(1_000_000));
        plain.request("work", body.into()).await.unwrap();
    }
    let logs = Logs::capture();
    let app = start(connect().await, &["jobs/wide"]).await;
    eventually("every message", async || {
        assert_eq!(logs.lines_with("disconnected"), [""; 0]);
        app.ctx().journal.succeeded().len() >= 3200
    })
    .await;
    wait_until_settled(&app).await;
    assert_eq!(
        sorted(app.ctx().journal.succeeded()),
        (0..3200).collect::<Vec<_>>()
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn listing_large_letters_after_small_ones_does_not_overrun_the_connection() {
    let nats = strict_server().await;
    let plain = async_nats::connect(nats.url()).await.unwrap();
    let app = start(
        JetStream::builder()
            .command_timeout(ms(20_000))
            .connect(nats.url())
            .await
            .unwrap(),
        &["jobs/billing"],
    )
    .await;
    for n in 0..300 {
        let body = vec![b'x'; if n < 169 { 1 } else { 1_000_000 }];
        plain
            .request(format!("_CLOVE.dead.{BILLING}"), body.into())
            .await
            .unwrap();
    }
    let logs = Logs::capture();
    assert_eq!(app.dead_letters().list().await.unwrap().len(), 300);
    assert_eq!(logs.lines_with("disconnected"), [""; 0]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_retry_is_not_early_after_the_servers_clock_steps_back() {
    // With the application's client, the timers run on the clock that this test moves.
    let (_nats, own) = server().await;
    let app = start(
        Tuning::patient().nats().connect_with(own).await.unwrap(),
        &["jobs/delayed"],
    )
    .await;
    let journal = &app.ctx().journal;
    publish(&app, "work", [Job::new(0).failing(1)]).await;
    journal.wait_for_success(0).await;
    // To this process, its own clock's step forward is the same thing.
    tokio::time::pause();
    tokio::time::advance(ms(10_000)).await;
    tokio::time::resume();
    publish(&app, "work", [Job::new(1).failing(1)]).await;
    let runs = journal.wait_for_runs(4).await;
    assert!(runs[3].at - runs[2].at >= ms(250));
}
