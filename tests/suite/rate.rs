//! A limit on how often handlers start.

use clove_runtime::{Bus, MemoryBus, State};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};
use tokio::time::{Instant, sleep};

on_every_broker! {
    it_holds_over_replicas_and_retries,
}

async fn check_over_replicas(buses: [impl Bus; 2]) {
    let [one, two] = buses;
    let replicas = [
        start(one, &["jobs/paced"]).await,
        start(two, &["jobs/paced"]).await,
    ];
    publish(
        &replicas[0],
        "paced",
        (0..30).map(|n| Job::new(n).failing(n % 3 / 2)),
    )
    .await;
    let runs = || Vec::from_iter(replicas.iter().flat_map(|app| app.ctx().journal.runs()));
    eventually("every attempt", async || runs().len() == 40).await;

    let mut starts: Vec<_> = runs().iter().map(|run| run.at).collect();
    starts.sort();
    assert!(
        starts[39] - starts[0] >= ms(38 * 50),
        "{:?}",
        starts[39] - starts[0]
    );
    let states = replicas.each_ref().map(|app| app.health()[0].state);
    assert!(
        states.contains(&State::Consuming) && states.contains(&State::Standby),
        "{states:?}"
    );
}

async fn it_holds_over_replicas_and_retries(broker: Broker) {
    let connect = async || Tuning::patient().connect(&broker.url()).await.unwrap();
    check_over_replicas([connect().await, connect().await]).await;
}

#[tokio::test(start_paused = true)]
async fn it_holds_in_memory() {
    let bus = MemoryBus::new();
    check_over_replicas([bus.clone(), bus]).await;
}

#[tokio::test(start_paused = true)]
async fn each_replica_can_have_its_own_and_saves_none_up() {
    let bus = MemoryBus::new();
    let replicas = [
        start(bus.clone(), &["jobs/each"]).await,
        start(bus, &["jobs/each"]).await,
    ];
    sleep(ms(60_000)).await;
    publish(&replicas[0], "each", (0..6000).map(Job::new)).await;
    sleep(ms(1000)).await;
    for app in replicas {
        let count = app.ctx().journal.runs().len();
        assert!((1980..=2020).contains(&count), "{count}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_permit_comes_before_the_fetch_and_the_timeout() {
    let app = start(MemoryBus::new(), &["jobs/hourly"]).await;
    let began = Instant::now();
    publish(&app, "hourly", (0..3).map(Job::new)).await;
    sleep(ms(60_000)).await;
    assert_eq!(app.status().await.unwrap()[0].counts.backlog, Some(2));
    app.drain().await;
    let minutes = app
        .ctx()
        .journal
        .runs()
        .into_iter()
        .map(|run| (run.at - began).as_secs() / 60);
    assert_eq!(Vec::from_iter(minutes), [0, 30, 60]);
    assert_eq!(app.ctx().journal.succeeded(), [0, 1, 2]);
}

#[tokio::test]
async fn a_bus_without_standby_takes_only_a_rate_for_each_replica() {
    let bus = MemoryBus::new().without_standby();
    let error = build(bus, &["jobs/paced", "jobs/each"])
        .start()
        .await
        .unwrap_err();
    assert_eq!(error.problems().len(), 1);
    assert_contains!(
        error,
        "per_replica",
        "src/consumers/jobs.rs",
        "src/bus/events.rs"
    );
}
