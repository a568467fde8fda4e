//! What order by key costs, with handlers that await 1 ms, 64 at a time.

use clove_runtime::amqp::RabbitMq;
use clove_runtime::nats::JetStream;
use clove_runtime::redis::RedisStreams;
use clove_runtime::{BoxBus, Bus, MemoryBus};
use clove_test_support::{Broker, Kind};
use futures_util::StreamExt;

use crate::table::Table;
use crate::work::{self, Order, clove, rate};

const COUNT: u64 = 60_000;
const KEYS: u64 = 1000;

/// The consumer is paused while its backlog is published, and timed from its first message.
async fn drains(bus: BoxBus, consumer: &str) -> f64 {
    let name = format!("keyed/{consumer}");
    let app = clove(bus, &name).await;
    app.pause(&name).await.unwrap();
    app.start_consumers().await.unwrap();
    let ctx = app.ctx();
    let order = Order::typical();
    let publish = async |n: u64| {
        ctx.bus
            .events
            .publish(consumer, &order)
            .key((n % KEYS).to_string())
            .await
            .unwrap();
    };
    futures_util::stream::iter(0..COUNT)
        .for_each_concurrent(256, publish)
        .await;

    work::expect(1);
    app.resume(&name).await.unwrap();
    work::finished().await;
    let left = work::expect_more(COUNT - 1);
    let figure = rate(left, work::finished()).await;
    app.shutdown().await;
    figure
}

pub async fn order() {
    for kind in [
        None,
        Some(Kind::Redis),
        Some(Kind::Rabbit),
        Some(Kind::Nats),
    ] {
        let url = &async { Some(Broker::start(kind?).await) }
            .await
            .map(|it| (it.url(), it));
        let connect = async || match (kind, url) {
            (Some(Kind::Redis), Some((url, _))) => {
                RedisStreams::connect(url).await.unwrap().boxed()
            }
            (Some(Kind::Rabbit), Some((url, _))) => RabbitMq::connect(url).await.unwrap().boxed(),
            (Some(Kind::Nats), Some((url, _))) => JetStream::connect(url).await.unwrap().boxed(),
            _ => MemoryBus::new().boxed(),
        };
        let bus = kind.map_or("Memory".to_owned(), |kind| format!("{kind:?}"));
        Table::new(format!(
            "{bus}: {KEYS} keys, 1 ms handlers, 64 at a time, k/s"
        ))
        .row("Clove, ordered", || async {
            drains(connect().await, "ordered").await
        })
        .row("Clove, unordered", || async {
            drains(connect().await, "unordered").await
        })
        .print()
        .await;
    }
}
