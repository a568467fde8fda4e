//! The counts that `status` shows.

use clove_runtime::App;
use clove_tests::support::*;
use clove_tests::{Ctx, Job};

use super::{CHANNEL, DEAD, start_on, streams};

async fn dead_counts(app: &App<Ctx>) -> Vec<u64> {
    app.status()
        .await
        .unwrap()
        .iter()
        .map(|row| row.counts.dead.unwrap())
        .collect()
}

/// As an earlier version or another application would.
async fn add_letters(redis: &Redis, subscription: &str, count: usize) {
    let script = "for _ = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', 'd', '{}', 'reason', 'no', \
                  'failures', 1, 'channel', ARGV[2], 'subscription', ARGV[3]) end";
    let mut command = redis::cmd("EVAL");
    command
        .arg(script)
        .arg(1)
        .arg(DEAD)
        .arg(count)
        .arg(CHANNEL)
        .arg(subscription);
    redis.send::<()>(&command).await.unwrap();
}

/// How many commands Redis runs for one `status`, those inside scripts included, and the bytes it sends.
async fn cost_of_status(redis: &Redis, app: &App<Ctx>) -> [u64; 2] {
    redis.call::<()>("CONFIG RESETSTAT").await;
    app.status().await.unwrap();
    let stats: redis::InfoDict = redis.call("INFO stats").await;
    ["total_commands_processed", "total_net_output_bytes"].map(|name| stats.get(name).unwrap())
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_subscription_that_does_not_exist_is_absent() {
    let redis = Redis::start().await;
    let app = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    let counts = async || app.status().await.unwrap()[0].counts;
    assert!(counts().await.absent);
    publish(&app, CHANNEL, [Job::new(1)]).await;
    assert!(counts().await.absent && counts().await.backlog.is_none());
    let _consumer = start_on(&redis, streams(), &["jobs/email"]).await;
    assert!(!counts().await.absent);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_cost_of_status_does_not_grow_with_the_dead_letters() {
    let redis = Redis::start().await;
    let app = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    add_letters(&redis, "billing", 3).await;
    add_letters(&redis, "someone else", 10_000).await;
    assert_eq!(dead_counts(&app).await, [3]);
    let [commands, bytes] = cost_of_status(&redis, &app).await;
    assert!(
        commands < 50 && bytes < 2000,
        "{commands} commands, {bytes} bytes"
    );

    app.dead_letters().limit(1).purge().await.unwrap();
    app.dead_letters().limit(1).redrive().await.unwrap();
    let [commands, _] = cost_of_status(&redis, &app).await;
    assert!(commands < 50, "{commands} commands");
    assert_eq!(dead_counts(&app).await, [1]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn dead_letters_are_counted_exactly_whoever_adds_or_removes_them() {
    let redis = Redis::start().await;
    let bus = streams().connect(redis.url()).await.unwrap();
    let app = producer(bus, &["jobs/billing", "jobs/email"]).await;
    let mut rng = fastrand::Rng::with_seed(21);
    for _ in 0..150 {
        let name = rng.choice(["billing", "email", "other"]).unwrap();
        match rng.u8(..12) {
            0 => redis.call("DEL clove.dead").await,
            1 => redis.call("XTRIM clove.dead MAXLEN 9").await,
            2 => drop(redis.add(DEAD, &["subscription", "billing"]).await),
            3 | 4 => drop(app.dead_letters().limit(2).purge().await.unwrap()),
            5 | 6 => drop(app.dead_letters().limit(2).redrive().await.unwrap()),
            _ => add_letters(&redis, name, rng.usize(1..12)).await,
        }
        if rng.bool() {
            let entries = redis.entries(DEAD).await;
            let letters = entries.iter().filter(|entry| entry.fields.len() > 2);
            let count = |name| {
                letters
                    .clone()
                    .filter(|it| it.get("subscription") == name)
                    .count()
            };
            assert_eq!(
                dead_counts(&app).await,
                [count("billing") as u64, count("email") as u64]
            );
        }
    }
}
