//! What is particular to Redis. Every test here starts its own servers.

mod channels;
mod deployments;
mod flow;
mod limits;
mod pubsub;
mod quarantine;
mod recovery;
mod sentinel;
mod status;
mod tls;
mod upkeep;
mod wire;

use clove_runtime::redis::RedisStreamsBuilder;
use clove_runtime::{App, Bus};
use clove_tests::support::{Process, Redis, Tuning, publish, start};
use clove_tests::{Ctx, Job};

const CHANNEL: &str = "orders.created";
const RETRY: &str = "{orders.created}:billing:retry";
const DEAD: &str = "clove.dead";

fn streams() -> RedisStreamsBuilder {
    Tuning::default().redis()
}

async fn start_on(redis: &Redis, builder: RedisStreamsBuilder, consumers: &[&str]) -> App<Ctx> {
    start(builder.connect(redis.url()).await.unwrap(), consumers).await
}

async fn pubsub_works(bus: impl Bus) {
    let app = start(bus, &["jobs/email"]).await;
    publish(&app, CHANNEL, [Job::new(1)]).await;
    app.ctx().journal.wait_for_success(1).await;
}

/// Runs the calling test again in a process of its own, with `variable` set. Returns that process's id.
async fn run_this_test_alone(variable: &str, value: &str) -> u32 {
    let test = std::thread::current().name().unwrap().to_owned();
    assert!(
        test.starts_with("redis::"),
        "the thread {test:?} is not named after its test"
    );
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command
        .args([&test, "--exact", "--include-ignored", "--quiet"])
        .env(variable, value);
    let mut process = Process::spawn(command);
    let id = process.id();
    assert!(process.wait().await.success());
    id
}
