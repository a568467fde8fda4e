//! An operator pauses a consumer, on every replica.

use clove_runtime::{MemoryBus, State};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};
use tokio::time::sleep;

on_every_broker! {
    a_pause_reaches_every_replica_and_outlives_them,
}

async fn a_pause_reaches_every_replica_and_outlives_them(broker: Broker) {
    let command = async |name: &str| {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_worker"));
        command
            .args([name, "jobs/delayed"])
            .env("CLOVE_TEST_BUS", broker.url());
        let output = command.output().await.unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    };
    let first = start(connect(&broker).await, &["jobs/delayed"]).await;
    publish(
        &first,
        "work",
        [Job {
            retry_after: Some(6),
            ..Job::new(0).failing(1)
        }],
    )
    .await;
    first.ctx().journal.wait_for_runs(1).await;
    command("pause").await;
    wait_for_state(&first, State::Paused).await;
    assert!(first.is_ready());
    publish(&first, "work", (1..10).map(Job::new)).await;

    let second = start(connect(&broker).await, &["jobs/delayed"]).await;
    wait_for_state(&second, State::Paused).await;
    eventually(
        "the retry to come due, and to wait with the rest",
        async || {
            let counts = second.status().await.unwrap()[0].counts;
            // Redis 6.2 cannot count a backlog, and RabbitMQ cannot count what is delayed.
            // JetStream counts as pending what was on its way at the pause, and was released.
            let waiting = counts
                .backlog
                .map(|backlog| backlog + counts.pending.unwrap_or(0));
            waiting.map_or(counts.delayed == Some(0), |waiting| waiting == 10)
        },
    )
    .await;
    first.shutdown().await;
    assert_eq!(
        (
            first.ctx().journal.started(),
            second.ctx().journal.started()
        ),
        (vec![0], vec![])
    );

    command("resume").await;
    second.ctx().journal.wait_for_runs(10).await;
    wait_for_state(&second, State::Consuming).await;
    assert_eq!(
        sorted(second.ctx().journal.started()),
        Vec::from_iter(0..10)
    );
}

#[tokio::test(start_paused = true)]
async fn what_runs_finishes_and_the_rest_waits_in_order() {
    let bus = MemoryBus::new();
    let operator = producer(bus.clone(), &["jobs"]).await;
    let app = start(bus, &["jobs/email"]).await;
    let journal = &app.ctx().journal;
    publish(
        &app,
        "orders.created",
        (0..200).map(|n| Job::new(n).sleeping(u64::from(n == 100))),
    )
    .await;
    while journal.runs().len() <= 100 {
        tokio::task::yield_now().await;
    }
    operator.pause("jobs").await.unwrap();
    sleep(ms(3_600_000)).await;
    app.drain().await;
    assert_eq!(
        (journal.succeeded().len(), app.health()[0].state),
        (101, State::Paused)
    );
    assert_eq!(app.status().await.unwrap()[0].counts.backlog, Some(99));

    app.resume("jobs/email").await.unwrap();
    app.drain().await;
    assert_eq!(journal.succeeded(), Vec::from_iter(0..200));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_does_not_wait_for_a_paused_backlog() {
    let logs = Logs::capture();
    let app = start(MemoryBus::new(), &["jobs/email"]).await;
    app.pause("jobs/email").await.unwrap();
    publish(&app, "orders.created", [Job::new(1)]).await;
    tokio::time::timeout(ms(200), app.shutdown()).await.unwrap();
    assert_contains!(logs.text(), "1 message(s) not handled");
}

#[tokio::test]
async fn a_wrong_name_or_bus_is_an_error() {
    let app = start(MemoryBus::new().without_pause(), &["jobs/email"]).await;
    assert_contains!(
        app.pause("emial").await.unwrap_err(),
        "choose from: jobs/email"
    );
    let error = app.pause("jobs/email").await.unwrap_err();
    assert_contains!(
        error,
        "cannot be paused",
        "src/consumers/jobs.rs",
        "src/bus/events.rs"
    );
}
