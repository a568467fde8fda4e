//! Waiting for later: delayed publishes, `defer`, and retries up to a deadline.

use std::time::{Duration, SystemTime};

use clove_runtime::MemoryBus;
use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};
use tokio::time::{Instant, sleep};

on_every_broker! {
    a_delayed_publish_is_never_early_and_waits_behind_no_other,
    a_delayed_publish_outlives_every_process,
    a_deferred_message_spends_no_attempt,
}

const HOUR: Duration = Duration::from_secs(3600);
const YEAR: Duration = HOUR.saturating_mul(365 * 24);

async fn a_delayed_publish_is_never_early_and_waits_behind_no_other(broker: Broker) {
    let logs = Logs::capture();
    let app = start(connect(&broker).await, &["jobs/email", "jobs/billing"]).await;
    let events = &app.ctx().bus.events;
    let delays = [YEAR, ms(1500), ms(300), ms(1)];
    let began = Instant::now();
    for (n, delay) in (0..).zip(delays) {
        let job = Job::new(n);
        let publish = events
            .publish("orders.created", &job)
            .id(n.to_string())
            .key("k");
        publish.header("tenant", "acme").delay(delay).await.unwrap();
    }

    for run in app.ctx().journal.wait_for_runs(6).await {
        let message = &run.message;
        assert!(
            run.at - began >= delays[run.n as usize],
            "job {} was early",
            run.n
        );
        assert_eq!(
            (message.attempt(), message.id()),
            (1, Some(&*run.n.to_string()))
        );
        assert_eq!(
            (message.key(), message.channel()),
            (Some("k"), "orders.created")
        );
        assert_eq!(Vec::from_iter(message.headers().keys()), ["tenant"]);
    }
    assert_eq!(sorted(app.ctx().journal.started()), [1, 1, 2, 2, 3, 3]);
    assert!(!logs.text().contains("failed"), "{}", logs.text());
}

async fn a_delayed_publish_outlives_every_process(broker: Broker) {
    let workers = Workers::new(
        env!("CARGO_BIN_EXE_worker"),
        Tuning::default(),
        &["jobs/email"],
    );
    let app = producer(connect(&broker).await, &["jobs/email"]).await;
    let events = &app.ctx().bus.events;
    let mut worker = workers.start(&broker.url()).await;
    let due = SystemTime::now() + ms(4000);
    events
        .publish("orders.created", &Job::new(1))
        .at(due)
        .await
        .unwrap();
    publish(&app, "orders.created", [Job::new(0)]).await;
    eventually("the job behind it", async || workers.starts_of(0) > 0).await;
    worker.kill();
    events
        .publish("orders.created", &Job::new(2))
        .at(due)
        .await
        .unwrap();
    app.shutdown().await;

    worker.restart();
    eventually("both", async || distinct(workers.succeeded()) == [0, 1, 2]).await;
    let due = due
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap()
        .as_millis() as u64;
    assert!(
        workers
            .events()
            .all(|event| event.n == 0 || event.unix_ms >= due)
    );
}

async fn a_deferred_message_spends_no_attempt(broker: Broker) {
    let app = start(connect(&broker).await, &["jobs/email"]).await;
    publish(
        &app,
        "orders.created",
        [Job {
            defer_ms: Some(300),
            ..Job::new(1)
        }],
    )
    .await;
    let runs = app.ctx().journal.wait_for_runs(2).await;
    assert!(runs[1].message.attempt() == 1 && runs[1].at - runs[0].at >= ms(300));
}

#[tokio::test(start_paused = true)]
async fn delays_run_on_a_paused_clock_and_log_nothing() {
    let logs = Logs::capture();
    let app = start(MemoryBus::new(), &["jobs/email"]).await;
    let events = &app.ctx().bus.events;
    let began = Instant::now();
    events
        .publish("orders.created", &Job::new(1))
        .delay(YEAR)
        .await
        .unwrap();
    let deferring = Job {
        defer_ms: Some(3_600_000),
        ..Job::new(2)
    };
    events
        .publish("orders.created", &deferring)
        .delay(HOUR)
        .await
        .unwrap();
    events
        .publish("orders.created", &Job::new(3))
        .at(SystemTime::UNIX_EPOCH)
        .await
        .unwrap();
    app.drain().await;

    let runs = app
        .ctx()
        .journal
        .runs()
        .into_iter()
        .map(|run| (run.n, run.at - began));
    assert_eq!(
        Vec::from_iter(runs),
        [(3, ms(0)), (2, HOUR), (2, 2 * HOUR), (1, YEAR)]
    );
    assert_eq!(app.ctx().journal.succeeded(), [3, 2, 1]);
    assert!(logs.lines_with("WARN").is_empty(), "{}", logs.text());
}

#[tokio::test]
async fn a_delay_that_cannot_be_kept_is_refused() {
    for (bus, delay, reason) in [
        (MemoryBus::new(), 2 * YEAR, "limit of a year"),
        (
            MemoryBus::new().without_delays(),
            HOUR,
            "the bus `events` cannot delay",
        ),
    ] {
        let app = start(bus, &["jobs/email"]).await;
        let error = app
            .ctx()
            .bus
            .events
            .publish("a", &1)
            .delay(delay)
            .await
            .unwrap_err();
        assert!(error.is_invalid());
        assert_contains!(error, reason);
    }
}

#[tokio::test(start_paused = true)]
async fn retries_end_at_their_deadline_and_a_redrive_starts_afresh() {
    let logs = Logs::capture();
    let app = start(MemoryBus::new(), &["jobs/persistent", "jobs/delayed"]).await;
    assert_contains!(
        logs.text(),
        "retries=\"for 1h\"",
        "4 attempts over at most 1s 350ms"
    );
    publish(&app, "late", [Job::new(1).failing(u32::MAX)]).await;
    for _ in 0..2 {
        let began = Instant::now();
        app.drain().await;
        assert!(
            began.elapsed().abs_diff(HOUR) < ms(60_000),
            "{:?}",
            began.elapsed()
        );
        let dead = app.dead("events").unwrap();
        assert!((20..40).contains(&dead[0].failures), "{dead:?}");
        sleep(HOUR).await;
        app.dead_letters().redrive().await.unwrap();
    }
}
