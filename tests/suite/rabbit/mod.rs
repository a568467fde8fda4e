//! What is particular to RabbitMQ.

mod boot;
mod cluster;
mod connections;
mod dead_letters;
mod flow_control;
mod publishing;
mod releases;
mod retries;
mod wire;

use clove_runtime::amqp::RabbitMq;
use clove_runtime::{App, Bus, State};
use clove_tests::support::*;
use clove_tests::{Ctx, Job, assert_contains};
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};

async fn plain_client(rabbit: &Rabbit) -> Channel {
    let channel = Connection::connect(&rabbit.url(), ConnectionProperties::default())
        .await
        .unwrap()
        .create_channel()
        .await
        .unwrap();
    channel
        .confirm_select(ConfirmSelectOptions::default())
        .await
        .unwrap();
    channel
}

async fn send(
    channel: &Channel,
    exchange: &str,
    key: &str,
    body: &str,
    properties: BasicProperties,
) {
    let sent = channel.basic_publish(
        exchange.into(),
        key.into(),
        BasicPublishOptions::default(),
        body.as_bytes(),
        properties,
    );
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

async fn queue(channel: &Channel, name: &str) {
    let durable = QueueDeclareOptions {
        durable: true,
        ..Default::default()
    };
    channel
        .queue_declare(name.into(), durable, FieldTable::default())
        .await
        .unwrap();
}

async fn take(channel: &Channel, queue: &str) -> lapin::message::Delivery {
    let mut found = None;
    eventually("a message", async || {
        found = channel
            .basic_get(queue.into(), BasicGetOptions { no_ack: true })
            .await
            .unwrap();
        found.is_some()
    })
    .await;
    found.unwrap().delivery
}

/// With deadlines that a busy machine does not reach.
async fn patient(rabbit: &Rabbit) -> RabbitMq {
    Tuning::patient()
        .rabbit()
        .connect(rabbit.url())
        .await
        .unwrap()
}

async fn length(channel: &Channel, queue: &str) -> u32 {
    let passive = QueueDeclareOptions {
        passive: true,
        ..Default::default()
    };
    let found = channel
        .queue_declare(queue.into(), passive, FieldTable::default())
        .await;
    found.unwrap().message_count()
}

/// Replaces the one policy that a test has.
async fn set_policy(rabbit: &Rabbit, queues: &str, definition: &str) {
    rabbit
        .ctl(&[
            "set_policy",
            "test",
            queues,
            definition,
            "--apply-to",
            "queues",
        ])
        .await;
}

async fn wait_for_successes(app: &App<Ctx>, count: usize) -> Vec<u32> {
    let ctx = app.ctx();
    let what = format!("{count} successes");
    eventually(&what, async || ctx.journal.succeeded().len() >= count).await;
    ctx.journal.succeeded()
}
