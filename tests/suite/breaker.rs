//! A consumer rides out an outage of what its handler depends on.

use clove_runtime::{Capabilities, MemoryBus, Retries, State};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};
use tokio::time::{Instant, sleep};

on_every_broker! {
    an_outage_makes_no_dead_letter,
    an_ordered_consumer_keeps_order_through_an_outage,
}

#[tokio::test(start_paused = true)]
async fn two_minutes_cost_few_calls_and_no_dead_letter() {
    let bus = MemoryBus::new();
    let replicas = [
        start(bus.clone(), &["jobs/guarded"]).await,
        start(bus, &["jobs/guarded"]).await,
    ];
    let journals = replicas.each_ref().map(|app| app.ctx().journal.clone());
    journals.iter().for_each(|journal| journal.set_down(true));
    for n in 0..120 {
        publish(&replicas[0], "calls", [Job::new(n)]).await;
        sleep(ms(1000)).await;
    }

    for (app, journal) in replicas.iter().zip(&journals) {
        let health = app.health().remove(0);
        assert!(health.state == State::Paused && app.is_ready());
        assert_contains!(
            health.detail.unwrap(),
            "breaker is open: the database is down"
        );
        assert!(journal.runs().len() < 25, "{} calls", journal.runs().len());
        journal.set_down(false);
    }
    let counts = replicas[0].status().await.unwrap()[0].counts;
    assert!(
        counts.backlog >= Some(118),
        "the backlog stays in the broker: {counts:?}"
    );
    sleep(ms(30_000)).await;
    let succeeded = journals.iter().flat_map(|journal| journal.succeeded());
    assert_eq!(sorted(succeeded.collect()), Vec::from_iter(0..120));
    assert!(replicas[0].dead("events").unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_lone_message_outlasts_the_outage_too() {
    let app = start(MemoryBus::new(), &["jobs/guarded"]).await;
    app.ctx().journal.set_down(true);
    publish(&app, "calls", [Job::new(1)]).await;
    sleep(ms(120_000)).await;
    app.ctx().journal.set_down(false);
    app.drain().await;
    assert_eq!(app.ctx().journal.succeeded(), [1]);
}

#[tokio::test(start_paused = true)]
async fn rejects_and_undecodable_messages_do_not_open_it() {
    let app = start(MemoryBus::new(), &["jobs/guarded"]).await;
    let began = Instant::now();
    for n in 0..10 {
        publish(&app, "calls", [Job::new(n).rejecting()]).await;
        app.ctx()
            .bus
            .events
            .publish_raw("calls", "{")
            .await
            .unwrap();
    }
    app.drain().await;
    assert_eq!(
        (app.dead("events").unwrap().len(), began.elapsed()),
        (20, ms(0))
    );
}

#[tokio::test(start_paused = true)]
async fn a_few_bad_messages_cannot_hold_it_open() {
    let app = start(MemoryBus::new(), &["jobs/brisk"]).await;
    publish(&app, "brisk", (0..5).map(|n| Job::new(n).failing(u32::MAX))).await;
    wait_for_state(&app, State::Paused).await;
    sleep(ms(60_000)).await;
    assert!(
        app.dead("events").unwrap().is_empty(),
        "probes spend no attempt"
    );

    publish(&app, "brisk", [Job::new(100)]).await;
    sleep(ms(1300)).await;
    assert_eq!(app.ctx().journal.succeeded(), [100]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_was_already_running_spends_no_attempt() {
    let app = start(MemoryBus::new(), &["jobs/brisk"]).await;
    let journal = &app.ctx().journal;
    publish(&app, "brisk", [Job::new(0).sleeping(100).failing(1)]).await;
    publish(&app, "brisk", (1..=5).map(|n| Job::new(n).failing(1))).await;
    app.drain().await;
    let attempts = journal.runs().into_iter().filter(|run| run.n == 0);
    assert_eq!(
        Vec::from_iter(attempts.map(|run| run.message.attempt()))[..2],
        [1, 1]
    );
    assert_eq!(sorted(journal.succeeded()), Vec::from_iter(0..=5));
}

#[tokio::test(start_paused = true)]
async fn it_works_with_ordered_batches() {
    let app = start(MemoryBus::new(), &["batches/keyed"]).await;
    let journal = &app.ctx().journal;
    journal.set_down(true);
    publish_keyed(&app, "keyed", 30, (0..90).map(Job::new)).await;
    sleep(ms(120_000)).await;
    assert!(journal.batches.lock().unwrap().len() < 25);
    journal.set_down(false);
    app.drain().await;
    assert_eq!(sorted(journal.succeeded()), Vec::from_iter(0..90));
    assert_in_order(30, journal.started());
}

#[tokio::test]
async fn a_bus_that_never_redelivers_fails_the_boot() {
    let capabilities = Capabilities {
        retries: Retries::None,
        patterns: false,
    };
    let bus = MemoryBus::new().with_capabilities(capabilities);
    let error = build(bus, &["jobs/guarded"]).start().await.unwrap_err();
    assert_contains!(
        error,
        "has a breaker",
        "src/consumers/jobs.rs",
        "src/bus/events.rs"
    );
}

async fn ride_out_an_outage(broker: &Broker, consumer: &str, channel: &str) -> Vec<u32> {
    let app = start(
        Tuning::patient().connect(&broker.url()).await.unwrap(),
        &[consumer],
    )
    .await;
    let journal = &app.ctx().journal;
    journal.set_down(true);
    publish_keyed(&app, channel, 10, (0..120).map(Job::new)).await;
    wait_for_state(&app, State::Paused).await;
    let calls = journal.runs().len();
    let opened = Instant::now();
    journal.wait_for_runs(calls + 8).await;
    assert!(
        opened.elapsed() > ms(1500),
        "up to four were running, and the rest were probes"
    );

    journal.set_down(false);
    eventually("every job", async || journal.succeeded().len() >= 120).await;
    wait_until_settled(&app).await;
    assert_eq!(sorted(journal.succeeded()), Vec::from_iter(0..120));
    assert_eq!(app.dead_letters().count().await.unwrap(), 0);
    journal.started()
}

async fn an_outage_makes_no_dead_letter(broker: Broker) {
    ride_out_an_outage(&broker, "jobs/brisk", "brisk").await;
}

async fn an_ordered_consumer_keeps_order_through_an_outage(broker: Broker) {
    assert_in_order(
        10,
        ride_out_an_outage(&broker, "jobs/ledger", "ledger").await,
    );
}
