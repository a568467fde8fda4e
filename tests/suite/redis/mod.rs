//! What is particular to Redis. Every test here starts its own servers.

mod deployments;
mod pubsub;
mod recovery;
mod upkeep;
mod wire;

use clove_runtime::App;
use clove_runtime::redis::RedisStreamsBuilder;
use clove_tests::Ctx;
use clove_tests::support::{Redis, Tuning, start};

const CHANNEL: &str = "orders.created";
const RETRY: &str = "{orders.created}:billing:retry";
const DEAD: &str = "clove.dead";

fn streams() -> RedisStreamsBuilder {
    Tuning::default().redis()
}

async fn start_on(redis: &Redis, builder: RedisStreamsBuilder, consumers: &[&str]) -> App<Ctx> {
    start(builder.connect(redis.url()).await.unwrap(), consumers).await
}
