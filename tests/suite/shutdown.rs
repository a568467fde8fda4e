//! The drain.

use clove_runtime::MemoryBus;
use clove_tests::support::{Logs, build, ms, publish, start};
use clove_tests::{Job, assert_contains};
use tokio::time::Instant;

#[tokio::test(start_paused = true)]
async fn an_idle_shutdown_does_not_wait() {
    let (app, began) = (start(MemoryBus::new(), &[]).await, Instant::now());
    app.shutdown().await;
    assert_eq!(began.elapsed(), ms(0));
    assert_contains!(app.start_consumers().await.unwrap_err(), "has shut down");
}

#[tokio::test(start_paused = true)]
async fn it_finishes_queues_retries_and_what_they_publish() {
    let app = start(MemoryBus::new(), &["jobs/delayed", "jobs/tree"]).await;
    publish(
        &app,
        "work",
        (10..20).map(|n| Job::new(n).sleeping(100).failing(1)),
    )
    .await;
    publish(&app, "tree", [Job::new(3)]).await;
    app.shutdown().await;
    assert_eq!(app.ctx().journal.succeeded().len(), 10 + 15);
}

#[tokio::test(start_paused = true)]
async fn at_the_timeout_it_abandons_and_reports_the_rest() {
    let logs = Logs::capture();
    let app = build(MemoryBus::new(), &["jobs/email"])
        .drain_timeout(ms(2500))
        .start()
        .await
        .unwrap();
    publish(
        &app,
        "orders.created",
        (1..=10).map(|n| Job::new(n).sleeping(1000)),
    )
    .await;
    let began = Instant::now();
    app.shutdown().await;

    assert_eq!(
        (began.elapsed(), app.ctx().journal.succeeded()),
        (ms(2500), vec![1, 2])
    );
    assert_contains!(logs.lines_with("abandoned")[0], "jobs/email", "id=\"3\"");
    assert_contains!(logs.text(), "7 message(s) not handled");
    assert!(app.dead("events").unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_default_timeout_is_thirty_seconds() {
    let (app, began) = (
        start(MemoryBus::new(), &["jobs/email"]).await,
        Instant::now(),
    );
    publish(&app, "orders.created", [Job::new(1).sleeping(60_000)]).await;
    app.shutdown().await;
    assert_eq!(began.elapsed(), ms(30_000));
}

#[tokio::test(start_paused = true)]
async fn a_retry_due_after_the_timeout_is_reported_and_not_waited_for() {
    let (logs, app, began) = (
        Logs::capture(),
        start(MemoryBus::new(), &["jobs/patient"]).await,
        Instant::now(),
    );
    publish(&app, "work", [Job::new(1).failing(1)]).await;
    app.shutdown().await;
    assert!(began.elapsed() < ms(200));
    assert_contains!(logs.text(), "1 message(s) not handled");
}
