//! What is particular to JetStream.

mod basics;
mod bodies;
mod cluster;
mod deployments;
mod flow;
mod settings;
mod streams;

use async_nats::Client;
use clove_runtime::adapter::Subscription;
use clove_runtime::nats::JetStream;
use clove_runtime::{BrokerError, BrokerErrorKind, Bus, State, Tls};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};
use serde_json::{Value, json};

use crate::cli::{check_finds, check_passes};

const BILLING: &str = "billing_orders_created_160cb2a0bc7304a9";

async fn api(client: &Client, operation: &str, body: Value) -> Value {
    let body = if body.is_null() {
        String::new()
    } else {
        body.to_string()
    };
    let reply: Value = serde_json::from_slice(
        &client
            .request(format!("$JS.API.{operation}"), body.into())
            .await
            .unwrap()
            .payload,
    )
    .unwrap();
    assert_eq!(reply["error"], Value::Null);
    reply
}

async fn server() -> (Nats, Client) {
    let nats = Nats::with_config("").await;
    let client = async_nats::connect(nats.url()).await.unwrap();
    (nats, client)
}

async fn bus(nats: &Nats) -> JetStream {
    JetStream::connect(nats.url()).await.unwrap()
}

async fn stream_info(client: &Client, stream: &str) -> Value {
    api(client, &format!("STREAM.INFO.{stream}"), Value::Null).await
}

async fn create_stream(client: &Client, name: &str, mut config: Value) {
    config["name"] = name.into();
    api(client, &format!("STREAM.CREATE.{name}"), config).await;
}

async fn update_stream(client: &Client, name: &str, changes: Value) {
    let config = changed(stream_info(client, name).await["config"].take(), changes);
    api(client, &format!("STREAM.UPDATE.{name}"), config).await;
}

/// A consumer like one that Clove makes, but for these changes.
async fn create_consumer(client: &Client, stream: &str, name: &str, filter: &str, changes: Value) {
    let config = json!({
        "durable_name": name, "filter_subject": filter, "ack_policy": "explicit", "max_ack_pending": -1,
    });
    let request = json!({"stream_name": stream, "config": changed(config, changes)});
    api(
        client,
        &format!("CONSUMER.DURABLE.CREATE.{stream}.{name}"),
        request,
    )
    .await;
}

fn changed(mut config: Value, changes: Value) -> Value {
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    config
}

fn pattern(channel: &'static str, name: &'static str) -> Subscription {
    let mut subscription = Subscription::new(channel, name);
    subscription.pattern = true;
    subscription
}

async fn boot_error(bus: JetStream, consumer: &str) -> String {
    build(bus, &[consumer])
        .start()
        .await
        .expect_err("the boot should fail")
        .to_string()
}
