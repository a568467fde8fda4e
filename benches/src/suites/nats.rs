//! JetStream. Every contender uses the same file stream, with explicit acks.

use std::sync::Arc;

use async_nats::jetstream::{self, Context, consumer};
use clove_runtime::nats::JetStream;
use clove_test_support::Nats;
use futures_util::StreamExt;
use ruststream_nats::prelude::*;

use crate::peers;
use crate::table::Table;
use crate::work::{self, Order, clove, clove_publishes, from_tasks, rate};

const STREAM: &str = "CLOVE_orders";
const COUNT: u64 = 320_000;

#[subscriber(JetStreamSubject::new("orders", "CLOVE_orders").durable("peer"))]
async fn plain(order: &Order) -> HandlerOutcome {
    work::handle(order);
    HandlerOutcome::ack()
}

async fn bare_publishes(context: Context, count: u64) {
    let order = Order::typical();
    for _ in 0..count {
        context
            .publish("orders", order.json().into())
            .await
            .unwrap()
            .await
            .unwrap();
    }
}

/// Leaves a new stream, with no consumer.
async fn empty(url: &str) -> Context {
    let context = jetstream::new(async_nats::connect(url).await.unwrap());
    let _ = context.delete_stream(STREAM).await;
    let config = jetstream::stream::Config {
        name: STREAM.into(),
        subjects: vec!["orders".into()],
        ..Default::default()
    };
    context.create_stream(config).await.unwrap();
    context
}

async fn fill(url: &str) -> Context {
    let context = empty(url).await;
    from_tasks(500, COUNT, context.clone(), bare_publishes).await;
    work::expect(COUNT);
    context
}

async fn drained(context: &Context) {
    work::finished().await;
    let stream = context.get_stream(STREAM).await.unwrap();
    while stream
        .consumers()
        .next()
        .await
        .unwrap()
        .unwrap()
        .num_ack_pending
        > 0
    {}
}

/// Pulls of 1,024, and acks that wait for no answer.
async fn bare_drain(context: Context) {
    let config = consumer::pull::Config {
        durable_name: Some("bare".into()),
        max_ack_pending: -1,
        ..Default::default()
    };
    let consumer = context
        .create_consumer_on_stream(config, STREAM)
        .await
        .unwrap();
    let mut messages = consumer
        .stream()
        .max_messages_per_batch(1024)
        .messages()
        .await
        .unwrap()
        .take(COUNT as usize);
    while let Some(Ok(message)) = messages.next().await {
        work::handle(&serde_json::from_slice(&message.payload).unwrap());
        message.ack().await.unwrap();
    }
}

pub async fn nats() {
    let server = Nats::with_config("").await;
    let url = &server.url();
    let connect = async || {
        clove(
            JetStream::builder()
                .start_at_earliest(true)
                .connect(url)
                .await
                .unwrap(),
            "plain",
        )
        .await
    };
    Table::new("JetStream drain, k/s")
        .row("Clove, defaults", || async {
            let (context, app) = (fill(url).await, connect().await);
            app.start_consumers().await.unwrap();
            let figure = rate(COUNT, drained(&context)).await;
            app.shutdown().await;
            figure
        })
        .row("bare loop on async-nats, tuned", || async {
            let context = fill(url).await;
            tokio::spawn(bare_drain(context.clone()));
            rate(COUNT, drained(&context)).await
        })
        .row("RustStream, defaults", || async {
            let context = fill(url).await;
            let app = RustStream::new(peers::info())
                .with_broker(NatsBroker::new(url), |scope| drop(scope.include(plain)));
            let running = app.start().await.unwrap();
            let figure = rate(COUNT, drained(&context)).await;
            running.shutdown().await.unwrap();
            figure
        })
        .print()
        .await;

    Table::new("JetStream publish from 64 tasks, k/s")
        .row("Clove", || async {
            empty(url).await;
            from_tasks(64, COUNT, connect().await.ctx(), clove_publishes).await
        })
        .row("bare loop on async-nats", || async {
            from_tasks(64, COUNT, empty(url).await, bare_publishes).await
        })
        .row("RustStream, with acks", || async {
            empty(url).await;
            let broker = NatsBroker::new(url).bindable();
            let token = broker.bind(JetStreamPublish::default());
            let running = RustStream::new(peers::info())
                .with_broker(broker, |_| {})
                .start()
                .await
                .unwrap();
            let figure = from_tasks(
                64,
                COUNT,
                Arc::new(running.publisher(token).await.unwrap()),
                peers::ruststream_publishes,
            )
            .await;
            running.shutdown().await.unwrap();
            figure
        })
        .print()
        .await;

    empty(url).await;
    let backoff = async || {
        super::redis::clove_paced(JetStream::connect(url).await.unwrap(), "retrying").await[1] / 1e3
    };
    Table::new("A 250 ms backoff on JetStream, ms from publish to retry")
        .row("p99", backoff)
        .print()
        .await;
}
