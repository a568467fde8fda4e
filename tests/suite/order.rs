//! Messages with one key run one at a time and in order.

use clove_runtime::{MemoryBus, State};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};
use tokio::time::{Instant, sleep};

on_every_broker! {
    order_holds_through_retries_deploys_and_crashes,
    a_replica_that_is_cut_off_loses_its_turn,
    a_poison_message_keeps_its_place_and_then_its_key_goes_on,
    a_long_retry_holds_only_its_key_through_many_deploys,
}

const WORKER: &str = env!("CARGO_BIN_EXE_worker");
const KEYS: u32 = 20;

fn job(n: u32) -> Job {
    Job::new(n)
        .sleeping(u64::from(n % 7) * 3)
        .failing(u32::from(n.is_multiple_of(11)))
}

fn starts(workers: &Workers) -> Vec<u32> {
    workers
        .events()
        .filter(|event| !event.succeeded)
        .map(|event| event.n)
        .collect()
}

async fn order_holds_through_retries_deploys_and_crashes(broker: Broker) {
    let workers = Workers::new(WORKER, Tuning::default(), &["jobs/ordered"]);
    let app = producer(connect(&broker).await, &["jobs/ordered"]).await;
    let mut active = workers.start(&broker.url()).await;
    for round in 0..4 {
        publish_keyed(&app, "accounts", KEYS, [job(round * 300)]).await;
        eventually("its turn", async || workers.starts_of(round * 300) > 0).await;
        let standby = workers.start(&broker.url()).await;
        publish_keyed(
            &app,
            "accounts",
            KEYS,
            (round * 300 + 1..(round + 1) * 300).map(job),
        )
        .await;
        if round % 2 == 0 {
            active.terminate();
            assert!(active.wait().await.success());
        }
        // Dropping it kills it.
        active = standby;
    }
    eventually("every job", async || {
        distinct(workers.succeeded()).len() == 1200
    })
    .await;
    assert_in_order(KEYS, starts(&workers));
    assert_eq!(app.dead_letters().count().await.unwrap(), 0);
}

async fn a_replica_that_is_cut_off_loses_its_turn(broker: Broker) {
    let workers = Workers::new(WORKER, Tuning::default(), &["jobs/ordered"]);
    let app = producer(connect(&broker).await, &["jobs/ordered"]).await;
    let proxy = Proxy::to(broker.port()).await;
    let _first = workers.start(&broker.url_via(proxy.port)).await;
    publish_keyed(&app, "accounts", KEYS, [job(0)]).await;
    eventually("its turn", async || workers.starts_of(0) > 0).await;
    let _second = workers.start(&broker.url()).await;

    publish_keyed(
        &app,
        "accounts",
        KEYS,
        (1..400).map(|n| job(n).sleeping(100)),
    )
    .await;
    proxy.set(Link::BlackHole);
    eventually("every job", async || {
        distinct(workers.succeeded()).len() == 400
    })
    .await;
    proxy.set(Link::Open);
    publish_keyed(&app, "accounts", KEYS, (400..600).map(job)).await;
    eventually("the later jobs", async || {
        distinct(workers.succeeded()).len() == 600
    })
    .await;
    assert_in_order(KEYS, starts(&workers));
}

async fn a_poison_message_keeps_its_place_and_then_its_key_goes_on(broker: Broker) {
    let tuning = Tuning {
        max_deliveries: 5,
        ..Tuning::default()
    };
    let workers = Workers::new(WORKER, tuning, &["jobs/ordered"]);
    let app = producer(connect(&broker).await, &["jobs/ordered"]).await;
    let mut worker = workers.start(&broker.url()).await;
    let jobs = (0..100).map(|n| Job {
        kills_process: n == 30,
        ..Job::new(n).sleeping(5)
    });
    publish_keyed(&app, "accounts", KEYS, jobs).await;
    eventually("the others", async || {
        if worker.exited().is_some() {
            worker.restart();
        }
        distinct(workers.succeeded()).len() == 99
    })
    .await;

    let dead = wait_for_dead(&app, 1).await;
    assert_eq!((dead.len(), &dead[0].payload["n"]), (1, &30.into()));
    assert!(workers.starts_of(30) <= 5);
    assert_in_order(KEYS, starts(&workers));
}

async fn a_long_retry_holds_only_its_key_through_many_deploys(broker: Broker) {
    let tuning = Tuning {
        max_deliveries: 3,
        ..Tuning::patient()
    };
    let connect = async || tuning.connect(&broker.url()).await.unwrap();
    let mut app = start(connect().await, &["jobs/ordered"]).await;
    let stuck = Job {
        defer_ms: Some(3_600_000),
        ..Job::new(0)
    };
    publish_keyed(&app, "accounts", 2, [stuck]).await;
    publish_keyed(&app, "accounts", 2, (1..200).map(|n| Job::new(2 * n))).await;
    for deploy in 0..6 {
        publish_keyed(&app, "accounts", 2, [Job::new(2 * deploy + 1)]).await;
        let journal = app.ctx().journal.clone();
        eventually("the other key", async || !journal.succeeded().is_empty()).await;
        let next = start(connect().await, &["jobs/ordered"]).await;
        app.shutdown().await;
        assert_eq!(journal.succeeded(), [2 * deploy + 1]);
        assert_eq!(
            journal.started().contains(&0),
            deploy == 0,
            "its wait goes on"
        );
        app = next;
    }
    assert_eq!(app.dead_letters().count().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn keys_run_side_by_side_and_each_in_order() {
    let app = start(MemoryBus::new(), &["jobs/ordered"]).await;
    publish_keyed(
        &app,
        "accounts",
        KEYS,
        (0..2000).map(|n| job(n).sleeping(10)),
    )
    .await;
    app.drain().await;
    let journal = &app.ctx().journal;
    assert_in_order(KEYS, journal.started());
    assert_eq!(
        (journal.succeeded().len(), journal.most_running()),
        (2000, KEYS as usize)
    );
}

#[tokio::test(start_paused = true)]
async fn messages_with_no_key_share_one() {
    let app = start(MemoryBus::new(), &["jobs/ordered"]).await;
    publish(&app, "accounts", (0..100).map(job)).await;
    app.drain().await;
    assert_eq!(app.ctx().journal.succeeded(), Vec::from_iter(0..100));
}

#[tokio::test(start_paused = true)]
async fn a_wait_holds_back_only_its_key_and_a_dead_letter_frees_it() {
    let app = start(MemoryBus::new(), &["jobs/ordered"]).await;
    let began = Instant::now();
    let first = Job {
        defer_ms: Some(60_000),
        ..Job::new(0).failing(u32::MAX)
    };
    publish_keyed(
        &app,
        "accounts",
        2,
        [first].into_iter().chain((1..5000).map(Job::new)),
    )
    .await;
    sleep(ms(1000)).await;
    assert_eq!(
        app.ctx().journal.succeeded(),
        Vec::from_iter((1..5000).step_by(2))
    );

    app.drain().await;
    assert!(began.elapsed() >= ms(60_000) && app.ctx().journal.succeeded().len() == 4999);
    assert_eq!(app.dead("events").unwrap()[0].failures, 3);
    assert_in_order(2, app.ctx().journal.started());
}

#[tokio::test(start_paused = true)]
async fn what_is_held_back_is_bounded() {
    let app = start(MemoryBus::new(), &["jobs/ordered"]).await;
    let first = Job {
        defer_ms: Some(60_000),
        ..Job::new(0)
    };
    publish(
        &app,
        "accounts",
        [first].into_iter().chain((1..12_000).map(Job::new)),
    )
    .await;
    sleep(ms(1000)).await;
    let backlog = app.status().await.unwrap()[0].counts.backlog.unwrap();
    assert!((1900..=2000).contains(&backlog), "{backlog}");
    assert_contains!(
        app.health()[0].detail.clone().unwrap(),
        "held back behind their keys"
    );
}

#[tokio::test(start_paused = true)]
async fn a_standby_replica_takes_over_at_a_clean_stop() {
    let bus = MemoryBus::new();
    let first = build(bus.clone(), &["jobs/ordered"])
        .drain_timeout(ms(500))
        .start()
        .await
        .unwrap();
    wait_for_state(&first, State::Consuming).await;
    let second = start(bus, &["jobs/ordered"]).await;
    let waiting = Job {
        retry_after: Some(60),
        ..Job::new(0).failing(1)
    };
    publish_keyed(
        &first,
        "accounts",
        2,
        [waiting].into_iter().chain((1..10).map(Job::new)),
    )
    .await;
    sleep(ms(100)).await;
    assert!(second.health()[0].state == State::Standby && second.is_ready());

    tokio::time::timeout(ms(200), first.shutdown())
        .await
        .unwrap();
    publish_keyed(&second, "accounts", 2, [Job::new(11)]).await;
    sleep(ms(1000)).await;
    assert_eq!(second.ctx().journal.succeeded(), [11]);
    second.drain().await;
    assert_eq!(second.ctx().journal.succeeded(), [11, 0, 2, 4, 6, 8]);
    assert_eq!(second.ctx().journal.runs()[1].message.attempt(), 2);
}

#[tokio::test]
async fn a_bus_that_cannot_keep_order_fails_the_boot() {
    let error = build(MemoryBus::new().without_ordering(), &["jobs/ordered"])
        .start()
        .await;
    assert_contains!(
        error.unwrap_err(),
        "`ordered`",
        "src/consumers/jobs.rs",
        "src/bus/events.rs"
    );
}

#[tokio::test(start_paused = true)]
async fn a_head_that_always_fails_ends_at_its_deadline_under_an_open_breaker() {
    let app = start(MemoryBus::new(), &["jobs/ledger"]).await;
    publish(&app, "ledger", [Job::new(0).failing(u32::MAX), Job::new(1)]).await;
    app.drain().await;
    assert_eq!(
        (
            app.dead("events").unwrap().len(),
            app.ctx().journal.succeeded()
        ),
        (1, vec![1])
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_filling_does_not_start_after_a_pause() {
    let app = start(MemoryBus::new(), &["batches/keyed"]).await;
    publish_keyed(&app, "keyed", 3, (0..3).map(Job::new)).await;
    sleep(ms(100)).await;
    app.pause("batches").await.unwrap();
    sleep(ms(5000)).await;
    assert!(app.ctx().journal.started().is_empty());
    app.resume("batches").await.unwrap();
    app.drain().await;
    assert_eq!(app.ctx().journal.succeeded(), [0, 1, 2]);
}
