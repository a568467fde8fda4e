//! RabbitMQ. Every contender uses the same quorum queue, with persistent messages and confirms.

use std::sync::Arc;

use clove_runtime::amqp::RabbitMq;
use clove_test_support::Rabbit;
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use ruststream_lapin::prelude::*;

use crate::peers;
use crate::table::Table;
use crate::work::{self, Order, clove, clove_publishes, from_tasks, rate};

const QUEUE: &str = "clove:plain:orders";
const COUNT: u64 = 192_000;

#[subscriber(RabbitQueue::new("clove:plain:orders"))]
async fn plain(order: &Order) -> HandlerOutcome {
    work::handle(order);
    HandlerOutcome::ack()
}

async fn channel(url: &str) -> Channel {
    let channel = Connection::connect(url, ConnectionProperties::default())
        .await
        .unwrap()
        .create_channel()
        .await
        .unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    channel
}

async fn bare_publishes(channel: Channel, count: u64) {
    let order = Order::typical();
    for _ in 0..count {
        let (body, persistent) = (
            order.json(),
            BasicProperties::default().with_delivery_mode(2),
        );
        let sent = channel
            .basic_publish(
                "clove".into(),
                "orders".into(),
                Default::default(),
                &body,
                persistent,
            )
            .await;
        assert!(sent.unwrap().await.unwrap().is_ack());
    }
}

async fn empty(url: &str) -> Channel {
    let channel = channel(url).await;
    channel
        .queue_purge(QUEUE.into(), Default::default())
        .await
        .unwrap();
    channel
}

async fn fill(url: &str) {
    let channel = empty(url).await;
    from_tasks(500, COUNT, channel.clone(), bare_publishes).await;
    let passive = QueueDeclareOptions {
        passive: true,
        ..Default::default()
    };
    assert_eq!(
        u64::from(
            channel
                .queue_declare(QUEUE.into(), passive, Default::default())
                .await
                .unwrap()
                .message_count()
        ),
        COUNT
    );
    work::expect(COUNT);
}

/// A prefetch of 1,024, and one ack for all that have come.
async fn bare_drain(channel: Channel) {
    channel.basic_qos(1024, Default::default()).await.unwrap();
    let consumer = channel
        .basic_consume(
            QUEUE.into(),
            "".into(),
            Default::default(),
            Default::default(),
        )
        .await
        .unwrap();
    let mut batches = consumer.ready_chunks(256);
    while let Some(batch) = batches.next().await {
        let Some(Ok(last)) = batch.last() else { return };
        batch
            .iter()
            .flatten()
            .for_each(|sent| work::handle(&serde_json::from_slice(&sent.data).unwrap()));
        let _ = channel
            .basic_ack(last.delivery_tag, BasicAckOptions { multiple: true })
            .await;
    }
}

pub async fn rabbit() {
    let server = Rabbit::with_config("").await;
    let url = &server.url();
    let connect = async |consumer| clove(RabbitMq::connect(url).await.unwrap(), consumer).await;
    let declaring = connect("plain").await;
    declaring.start_consumers().await.unwrap();
    declaring.shutdown().await;

    Table::new("RabbitMQ drain, k/s")
        .row("Clove, defaults", || async {
            fill(url).await;
            let app = connect("plain").await;
            app.start_consumers().await.unwrap();
            let figure = rate(COUNT, work::finished()).await;
            app.shutdown().await;
            figure
        })
        .row("bare loop on lapin, tuned", || async {
            fill(url).await;
            let channel = channel(url).await;
            tokio::spawn(bare_drain(channel.clone()));
            let figure = rate(COUNT, work::finished()).await;
            tokio::time::sleep(clove_test_support::ms(500)).await;
            channel.close(200, "".into()).await.unwrap();
            figure
        })
        .row("RustStream, defaults", || async {
            fill(url).await;
            let app = RustStream::new(peers::info())
                .with_broker(LapinBroker::new(url), |scope| drop(scope.include(plain)));
            let running = app.start().await.unwrap();
            let figure = rate(COUNT, work::finished()).await;
            tokio::time::sleep(clove_test_support::ms(500)).await;
            running.shutdown().await.unwrap();
            figure
        })
        .print()
        .await;

    Table::new("RabbitMQ publish from 64 tasks, k/s")
        .row("Clove", || async {
            empty(url).await;
            from_tasks(64, COUNT, connect("plain").await.ctx(), clove_publishes).await
        })
        .row("bare loop on lapin", || async {
            from_tasks(64, COUNT, empty(url).await, bare_publishes).await
        })
        .row("RustStream, with confirms", || async {
            empty(url).await;
            let broker = LapinBroker::new(url).bindable();
            let token = broker.bind(
                Publish::default()
                    .exchange("clove")
                    .persistent(true)
                    .confirms(),
            );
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
        super::redis::clove_paced(RabbitMq::connect(url).await.unwrap(), "retrying").await[1] / 1e3
    };
    Table::new("A 250 ms backoff on RabbitMQ, ms from publish to retry")
        .row("p99", backoff)
        .print()
        .await;
}
