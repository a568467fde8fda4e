//! The promises that every durable adapter keeps, on real brokers.

use clove_runtime::conformance::Suite;
use clove_runtime::{Bus, State};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};
use rustix::process::Signal;

on_every_broker! {
    it_passes_the_conformance_suite,
    a_killed_workers_messages_are_all_handled,
    a_message_that_kills_its_process_takes_no_neighbour,
    sigterm_finishes_what_runs_and_repeats_nothing,
    an_idle_shutdown_waits_for_no_read_or_timeout,
    a_broker_restart_loses_nothing,
    a_frozen_broker_shows_in_health_and_hangs_nothing,
    a_cut_link_resumes,
    a_black_holed_link_resumes,
    lost_replies_lose_nothing,
    a_delayed_retry_outlives_its_process,
    retries_are_never_early_and_a_burst_drains,
    steady_failures_hold_no_retry_back,
    one_ceiling_covers_new_and_retried_messages,
    a_stuck_replica_releases_what_it_has_not_started,
    a_lone_consumer_keeps_order_through_releases,
    an_abandoned_delivery_comes_back_with_no_attempt_spent,
    an_unreachable_broker_fails_the_boot_and_names_the_file,
    a_first_deploy_gets_what_was_published_before_it,
    a_subscription_that_does_not_exist_is_absent,
    a_short_soak,
    a_short_ordered_soak,
}

const WORKER: &str = env!("CARGO_BIN_EXE_worker");

async fn it_passes_the_conformance_suite(broker: Broker) {
    let proxy = Proxy::to(broker.port()).await;
    let url = broker.url_via(proxy.port);
    let tuning = Tuning {
        timeout_ms: 20_000,
        ..Tuning::default()
    };
    let cut_the_link = || async {
        proxy.set(Link::Cut);
        tokio::time::sleep(ms(200)).await;
        proxy.set(Link::Open);
    };
    let suite = Suite::new(|| tuning.connect(&url))
        .interrupt(cut_the_link)
        .patience(ms(60_000));
    let mut report = suite.run().await.unwrap();
    if !connect(&broker).await.capabilities().patterns {
        report
            .skipped
            .retain(|skipped| skipped.reason != "the bus has no patterns");
    }
    assert_eq!(report.skipped, []);
}

async fn a_killed_workers_messages_are_all_handled(broker: Broker) {
    let workers = Workers::new(WORKER, Tuning::default(), &["jobs/parallel"]);
    let (mut doomed, app) = (
        workers.start(&broker.url()).await,
        producer(connect(&broker).await, &["jobs/parallel"]).await,
    );
    doomed.freeze().await;
    publish(
        &app,
        "work",
        (0..300).map(|n| Job::new(n).sleeping(5).failing(u32::from(n % 10 == 0))),
    )
    .await;
    doomed.thaw();
    eventually("some progress", async || workers.succeeded().len() > 50).await;
    doomed.kill();

    let _heir = workers.start(&broker.url()).await;
    eventually("every job", async || {
        distinct(workers.succeeded()).len() == 300
    })
    .await;
    wait_until_settled(&app).await;
    assert_eq!(app.dead_letters().count().await.unwrap(), 0);
}

async fn a_message_that_kills_its_process_takes_no_neighbour(broker: Broker) {
    let app = producer(connect(&broker).await, &["jobs/parallel"]).await;
    for max_deliveries in [1, 2, 4] {
        let workers = Workers::new(
            WORKER,
            Tuning {
                max_deliveries,
                lease_ms: 1000,
                ..Tuning::default()
            },
            &["jobs/parallel"],
        );
        let mut worker = workers.start(&broker.url()).await;
        worker.signal(Signal::TERM);
        worker.wait().await;
        let job = |n| Job {
            kills_process: n == 20,
            ..Job::new(n).sleeping(if n == 20 { 5 } else { 15 })
        };
        publish(&app, "work", (0..40).map(job)).await;

        eventually("the neighbours and the dead letter", async || {
            if worker.exited().is_some() {
                worker.restart();
            }
            distinct(workers.succeeded()).len() == 39
                && app.dead_letters().count().await.unwrap() > 0
        })
        .await;
        wait_until_settled(&app).await;
        let [dead] = &app.dead_letters().list().await.unwrap()[..] else {
            panic!("a neighbour is dead too")
        };
        assert_eq!(
            (&dead.payload["n"], workers.starts_of(20)),
            (&20.into(), max_deliveries as usize)
        );
        assert_eq!(
            dead.reason,
            format!("Delivered {max_deliveries} times without an acknowledgement")
        );
        app.dead_letters().purge().await.unwrap();
    }
}

async fn sigterm_finishes_what_runs_and_repeats_nothing(broker: Broker) {
    // Nothing can come back by a lease running out.
    let workers = Workers::new(WORKER, Tuning::patient(), &["jobs/parallel"]);
    let (mut first, app) = (
        workers.start(&broker.url()).await,
        producer(connect(&broker).await, &["jobs/parallel"]).await,
    );
    first.freeze().await;
    publish(&app, "work", (0..600).map(|n| Job::new(n).sleeping(2))).await;
    first.thaw();
    eventually("some progress", async || workers.succeeded().len() > 100).await;
    first.signal(Signal::TERM);
    assert!(first.wait().await.success());

    let mut second = workers.start(&broker.url()).await;
    eventually("every job", async || workers.succeeded().len() >= 600).await;
    second.signal(Signal::INT);
    assert!(second.wait().await.success());
    assert_eq!(
        (sorted(workers.succeeded()), workers.events().count()),
        ((0..600).collect(), 1200)
    );
}

/// A busy machine makes some shutdowns slow. One that waits out a read or a timeout is slow every time.
async fn an_idle_shutdown_waits_for_no_read_or_timeout(broker: Broker) {
    eventually("a shutdown within 200 ms", async || {
        let bus = Tuning::patient().connect(&broker.url()).await.unwrap();
        let app = start(bus, &["jobs/parallel"]).await;
        publish(&app, "work", [Job::new(0)]).await;
        app.ctx().journal.wait_for_success(0).await;
        wait_until_settled(&app).await;
        // Time for the next read to reach the broker, and block there.
        tokio::time::sleep(ms(500)).await;
        let began = std::time::Instant::now();
        app.shutdown().await;
        began.elapsed() < ms(200)
    })
    .await;
}

async fn a_broker_restart_loses_nothing(mut broker: Broker) {
    let app = start(connect(&broker).await, &["jobs/parallel"]).await;
    let journal = &app.ctx().journal;
    journal.pause(true);
    publish(&app, "work", (0..50).map(|n| Job::new(n).failing(n % 2))).await;
    journal.wait_for_runs(4).await;
    let resume = async { journal.pause(false) };
    tokio::join!(broker.restart(), resume);

    eventually("a publish", async || {
        app.ctx()
            .bus
            .events
            .publish("work", &Job::new(50))
            .await
            .is_ok()
    })
    .await;
    eventually("every job", async || {
        distinct(journal.succeeded()).len() == 51
    })
    .await;
    wait_for_state(&app, State::Consuming).await;
    wait_until_settled(&app).await;
}

async fn a_frozen_broker_shows_in_health_and_hangs_nothing(mut broker: Broker) {
    let app = start(connect(&broker).await, &["jobs/parallel"]).await;
    let other = build(connect(&broker).await, &["jobs/email"])
        .drain_timeout(ms(500))
        .start()
        .await
        .unwrap();
    publish(&app, "work", [Job::new(0)]).await;
    app.ctx().journal.wait_for_success(0).await;

    broker.process().freeze().await;
    let error = app
        .ctx()
        .bus
        .events
        .publish("work", &Job::new(1))
        .await
        .unwrap_err();
    assert!(error.is_outcome_unknown(), "{error}");
    wait_for_state(&app, State::Reconnecting).await;
    other.shutdown().await;
    assert_eq!(other.health()[0].state, State::Stopped);

    broker.process().thaw();
    wait_for_state(&app, State::Consuming).await;
    eventually("a publish", async || {
        app.ctx()
            .bus
            .events
            .publish("work", &Job::new(2))
            .await
            .is_ok()
    })
    .await;
    app.ctx().journal.wait_for_success(2).await;
}

/// Breaks the link while handlers run, so that acks, retries and dead letters all meet the fault.
async fn survive(broker: Broker, fault: Link) {
    let (proxy, outside) = (
        Proxy::to(broker.port()).await,
        producer(connect(&broker).await, &["jobs/parallel"]).await,
    );
    let app = start(
        Tuning::default()
            .connect(&broker.url_via(proxy.port))
            .await
            .unwrap(),
        &["jobs/parallel"],
    )
    .await;
    let journal = &app.ctx().journal;
    journal.pause(true);
    publish(
        &app,
        "work",
        [
            Job::new(0),
            Job::new(1).failing(1),
            Job::new(99).rejecting(),
        ],
    )
    .await;
    journal.wait_for_runs(3).await;

    proxy.set(fault);
    journal.pause(false);
    publish(&outside, "work", (2..10).map(Job::new)).await;
    wait_for_state(&app, State::Reconnecting).await;
    app.ctx()
        .bus
        .events
        .publish("elsewhere", &0)
        .await
        .unwrap_err();
    proxy.set(Link::Open);

    wait_for_state(&app, State::Consuming).await;
    eventually("a publish", async || {
        app.ctx()
            .bus
            .events
            .publish("work", &Job::new(10))
            .await
            .is_ok()
    })
    .await;
    eventually("every job", async || {
        distinct(journal.succeeded()) == (0..=10).collect::<Vec<_>>()
    })
    .await;
    wait_until_settled(&outside).await;
    let dead = wait_for_dead(&outside, 1).await;
    assert!(
        dead.iter().all(|letter| letter.reason == "unknown tenant"),
        "{dead:?}"
    );
    eventually("a clean report", async || app.health()[0].detail.is_none()).await;
}

async fn a_cut_link_resumes(broker: Broker) {
    survive(broker, Link::Cut).await;
}

async fn a_black_holed_link_resumes(broker: Broker) {
    survive(broker, Link::BlackHole).await;
}

async fn lost_replies_lose_nothing(broker: Broker) {
    survive(broker, Link::NoReplies).await;
}

async fn a_delayed_retry_outlives_its_process(broker: Broker) {
    let first = start(connect(&broker).await, &["jobs/delayed"]).await;
    publish(&first, "work", [Job::new(1).failing(3)]).await;
    let failed_at = first.ctx().journal.wait_for_runs(3).await[2].at;
    first.shutdown().await;

    let second = start(connect(&broker).await, &["jobs/delayed"]).await;
    let run = second.ctx().journal.wait_for_runs(1).await.remove(0);
    assert!(run.message.attempt() == 4 && run.at - failed_at >= ms(600));
}

async fn retries_are_never_early_and_a_burst_drains(broker: Broker) {
    let app = start(
        Tuning::patient().connect(&broker.url()).await.unwrap(),
        &["jobs/delayed"],
    )
    .await;
    let ctx = app.ctx();
    futures_util::future::try_join_all((0..500).map(|n| {
        ctx.bus
            .events
            .publish("work", &Job::new(n).failing(1))
            .into_future()
    }))
    .await
    .unwrap();
    let mut runs = ctx.journal.wait_for_runs(1000).await;
    runs.sort_by_key(|run| (run.n, run.at));
    assert!(
        runs.chunks(2)
            .all(|pair| pair[0].n == pair[1].n && pair[1].at - pair[0].at >= ms(250))
    );
}

async fn steady_failures_hold_no_retry_back(broker: Broker) {
    let app = start(
        Tuning::patient().connect(&broker.url()).await.unwrap(),
        &["jobs/delayed"],
    )
    .await;
    for n in 0..10_000 {
        publish(&app, "work", [Job::new(n).failing(1)]).await;
        if !app.ctx().journal.succeeded().is_empty() {
            return;
        }
        tokio::time::sleep(ms(1)).await;
    }
    panic!("no retry came back while messages kept failing");
}

async fn one_ceiling_covers_new_and_retried_messages(broker: Broker) {
    let app = start(connect(&broker).await, &["jobs/parallel"]).await;
    let journal = &app.ctx().journal;
    journal.pause(true);
    publish(
        &app,
        "work",
        (0..300).map(|n| Job::new(n).sleeping(20).failing(u32::from(n < 20))),
    )
    .await;
    journal.pause(false);
    eventually("every job", async || {
        distinct(journal.succeeded()).len() == 300
    })
    .await;
    assert_eq!(journal.most_running(), 4);
    assert!(
        journal.succeeded().last() >= Some(&20),
        "the retries waited for the backlog"
    );
}

/// Quick jobs teach the consumer to read ahead. Then one takes seconds, and what waits behind it
/// is released after the first of them.
async fn stall_with_messages_read_ahead(
    broker: &Broker,
    stall_ms: u64,
) -> clove_runtime::App<clove_tests::Ctx> {
    let tuning = Tuning::patient();
    let app = start(
        tuning.connect(&broker.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    app.ctx().journal.pause(true);
    publish(
        &app,
        "orders.created",
        (0..400).map(|n| Job::new(n).sleeping(if n == 300 { stall_ms } else { 0 })),
    )
    .await;
    app.ctx().journal.pause(false);
    app.ctx().journal.wait_for_runs(301).await;
    eventually("some of the other 99 to leave the backlog", async || {
        app.status().await.unwrap()[0].counts.backlog.unwrap() < 99
    })
    .await;
    app
}

async fn a_stuck_replica_releases_what_it_has_not_started(broker: Broker) {
    let stuck = stall_with_messages_read_ahead(&broker, 600_000).await;
    let tuning = Tuning::patient();
    let idle = start(
        tuning.connect(&broker.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    let count = async || {
        stuck.ctx().journal.succeeded().len() + idle.ctx().journal.succeeded().len() == 399
    };
    eventually("the other replica to take over", count).await;
    assert!(!idle.ctx().journal.started().contains(&300));
}

async fn a_lone_consumer_keeps_order_through_releases(broker: Broker) {
    let app = stall_with_messages_read_ahead(&broker, 2500).await;
    publish(&app, "orders.created", (400..420).map(Job::new)).await;
    app.ctx().journal.wait_for_runs(420).await;
    assert_eq!(app.ctx().journal.started(), (0..420).collect::<Vec<_>>());
}

async fn an_abandoned_delivery_comes_back_with_no_attempt_spent(broker: Broker) {
    let logs = Logs::capture();
    let first = build(connect(&broker).await, &["jobs/email"])
        .drain_timeout(ms(100))
        .start()
        .await
        .unwrap();
    first.ctx().journal.pause(true);
    publish(&first, "orders.created", [Job::new(1)]).await;
    first.ctx().journal.wait_for_runs(1).await;
    first.shutdown().await;
    assert_contains!(logs.text(), "abandoned a delivery");

    let second = start(connect(&broker).await, &["jobs/email"]).await;
    assert_eq!(
        second.ctx().journal.wait_for_runs(1).await[0]
            .message
            .attempt(),
        1
    );
}

async fn an_unreachable_broker_fails_the_boot_and_names_the_file(broker: Broker) {
    let proxy = Proxy::to(broker.port()).await;
    for fault in [Link::Cut, Link::BlackHole] {
        proxy.set(fault);
        let workers = Workers::new(WORKER, Tuning::default(), &["jobs/email"]);
        let url = broker
            .url_via(proxy.port)
            .replace("://", "://user:hunter2@");
        assert!(!workers.spawn(&url).wait().await.success());
        assert_contains!(
            workers.log(),
            "The bus `events` could not connect",
            "src/bus/events.rs:5"
        );
        assert!(!workers.log().contains("hunter2"));
    }
}

async fn a_first_deploy_gets_what_was_published_before_it(broker: Broker) {
    let service = producer(connect(&broker).await, &["jobs/tree"]).await;
    publish(&service, "orders.created", (0..10).map(Job::new)).await;

    // `only` splits the application's subscriptions over two processes, which start apart.
    let billing = start(connect(&broker).await, &["jobs/billing"]).await;
    billing.ctx().journal.wait_for_runs(10).await;
    publish(&service, "orders.created", [Job::new(10)]).await;
    let email = start(connect(&broker).await, &["jobs/email"]).await;
    for app in [billing, email] {
        app.ctx().journal.wait_for_runs(11).await;
        assert_eq!(app.ctx().journal.started(), Vec::from_iter(0..11));
    }
}

async fn a_subscription_that_does_not_exist_is_absent(broker: Broker) {
    let app = producer(connect(&broker).await, &["jobs/email"]).await;
    let counts = app.status().await.unwrap()[0].counts;
    assert_eq!((counts.absent, counts.backlog), (true, None));
    app.start_consumers().await.unwrap();
    let counts = app.status().await.unwrap()[0].counts;
    assert_eq!((counts.absent, counts.backlog), (false, Some(0)));
}

async fn a_short_soak(broker: Broker) {
    soak(broker, &[]).await;
}

async fn a_short_ordered_soak(broker: Broker) {
    soak(broker, &["--ordered"]).await;
}

async fn soak(broker: Broker, options: &[&str]) {
    let kind = match broker {
        Broker::Redis(_) => "redis",
        Broker::Rabbit(_) => "rabbit",
        Broker::Nats(_) => "nats",
    };
    drop(broker);
    let mut soak = tokio::process::Command::new(env!("CARGO_BIN_EXE_soak"));
    let output = soak
        .args([
            "--broker",
            kind,
            "--messages",
            "6000",
            "--faults",
            "6",
            "--spacing",
            "2",
        ])
        .args(options)
        .output()
        .await
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && report.contains("6000 confirmed"),
        "{report}"
    );
}
