//! A message that kills its process is found quickly, and nothing else is taken for one.

use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};

on_every_broker! {
    releases_between_replicas_make_no_suspect,
    clean_restarts_make_no_suspect,
    a_poison_message_in_a_large_batch_is_found_by_halving,
    handlers_that_block_every_thread_run_once,
}

const WORKER: &str = env!("CARGO_BIN_EXE_worker");

/// With this limit, a single release that counted would make a message run alone.
fn strict() -> Tuning {
    Tuning {
        max_deliveries: 2,
        ..Tuning::patient()
    }
}

/// Quick jobs teach a replica to read far ahead, and then slow ones make it release what it has.
fn quick_then_slow(n: u32) -> Job {
    Job::new(n).sleeping(if n % 800 < 600 { 0 } else { 2000 })
}

async fn releases_between_replicas_make_no_suspect(broker: Broker) {
    let workers = Workers::new(WORKER, strict(), &["jobs/wide"]);
    let app = producer(
        strict().connect(&broker.url()).await.unwrap(),
        &["jobs/wide"],
    )
    .await;
    let mut replicas = Vec::new();
    for _ in 0..3 {
        replicas.push(workers.start(&broker.url()).await);
    }
    publish_all(&app, "work", (0..2400).map(quick_then_slow)).await;

    // One at a time, the slow ones would take twenty minutes.
    eventually("every job", async || workers.succeeded().len() >= 2400).await;
    wait_until_settled(&app).await;
    assert_eq!(sorted(workers.succeeded()), Vec::from_iter(0..2400));
    assert!(!workers.log().contains("poison"), "{}", workers.log());
}

async fn clean_restarts_make_no_suspect(broker: Broker) {
    let workers = Workers::new(WORKER, strict(), &["jobs/wide"]);
    let app = producer(
        strict().connect(&broker.url()).await.unwrap(),
        &["jobs/wide"],
    )
    .await;
    let mut worker = workers.start(&broker.url()).await;
    worker.freeze().await;
    publish_all(&app, "work", (0..1600).map(quick_then_slow)).await;
    worker.thaw();
    for slow_run in [600..800, 1400..1600] {
        eventually("a slow job", async || {
            workers.events().any(|it| slow_run.contains(&it.n))
        })
        .await;
        worker.terminate();
        assert!(worker.wait().await.success());
        worker = workers.start(&broker.url()).await;
    }

    eventually("every job", async || workers.succeeded().len() >= 1600).await;
    assert_eq!(sorted(workers.succeeded()), Vec::from_iter(0..1600));
    assert!(!workers.log().contains("poison"), "{}", workers.log());
}

async fn a_poison_message_in_a_large_batch_is_found_by_halving(broker: Broker) {
    let tuning = Tuning {
        timeout_ms: 20_000,
        max_deliveries: 7,
        ..Tuning::default()
    };
    let workers = Workers::new(WORKER, tuning, &["batches/large"]);
    let app = producer(
        tuning.connect(&broker.url()).await.unwrap(),
        &["batches/large"],
    )
    .await;
    let mut worker = workers.start(&broker.url()).await;
    worker.terminate();
    worker.wait().await;
    let job = |n| Job {
        kills_process: n == 500,
        ..Job::new(n)
    };
    publish_all(&app, "large", (0..2000).map(job)).await;

    // One at a time, the neighbours would take over six minutes.
    eventually("the neighbours", async || {
        if worker.exited().is_some() {
            worker.restart();
        }
        distinct(workers.succeeded()).len() == 1999 && app.dead_letters().count().await.unwrap() > 0
    })
    .await;
    let dead = app.dead_letters().list().await.unwrap();
    assert_eq!((dead.len(), &dead[0].payload["n"]), (1, &500.into()));
    assert_eq!(workers.starts_of(500), 7);
    assert_contains!(workers.log(), "looking for a poison message");
}

async fn handlers_that_block_every_thread_run_once(broker: Broker) {
    let workers = Workers::new(WORKER, Tuning::default(), &["jobs/parallel"]);
    let app = producer(connect(&broker).await, &["jobs/parallel"]).await;
    let _blocked = workers.start(&broker.url()).await;
    // Longer than the lease, and than two of RabbitMQ's heartbeats.
    publish(
        &app,
        "work",
        (0..2).map(|n| Job {
            block_ms: 13_000,
            ..Job::new(n)
        }),
    )
    .await;
    eventually("both jobs to start", async || workers.events().count() >= 2).await;
    let _idle = workers.start(&broker.url()).await;

    eventually("both jobs", async || workers.succeeded().len() >= 2).await;
    wait_until_settled(&app).await;
    assert_eq!((workers.starts_of(0), workers.starts_of(1)), (1, 1));
}
