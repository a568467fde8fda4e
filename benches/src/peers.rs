//! RustStream and sea-streamer, at the settings named in each function.

use std::sync::Arc;

use ruststream::runtime::RunningApp;
use ruststream_fred::stream::prelude::*;
use sea_streamer::redis::{AutoCommit, AutoStreamReset, RedisConsumerOptions, RedisStreamer};
use sea_streamer::{
    Buffer, Consumer, ConsumerGroup, ConsumerMode, ConsumerOptions, Message, StreamKey, Streamer,
};

use crate::work::{self, Order};

pub const RUSTSTREAM_FIELD: &str = "_payload";
pub const SEA_STREAMER_FIELD: &str = "msg";

#[subscriber(RedisStream::new("orders").group("plain"))]
async fn plain(order: &Order) -> HandlerOutcome {
    work::handle(order);
    HandlerOutcome::ack()
}

#[subscriber(RedisStream::new("orders").group("plain"), workers(64))]
async fn tuned(order: &Order) -> HandlerOutcome {
    work::handle(order);
    HandlerOutcome::ack()
}

#[subscriber(RedisStream::new("orders").group("timed"))]
async fn timed(order: &Order) -> HandlerOutcome {
    work::handle_timed(order);
    HandlerOutcome::ack()
}

#[subscriber("orders")]
async fn in_memory(order: &Order) -> HandlerOutcome {
    work::handle(order);
    HandlerOutcome::ack()
}

pub fn info() -> AppInfo {
    AppInfo::new("bench", "0.0.0")
}

#[derive(Clone, Copy)]
pub enum Setting {
    NoConsumer,
    Default,
    /// `workers(64)` and `.pipeline()`.
    Tuned,
    Timed,
}

pub async fn ruststream(url: &str, setting: Setting) -> (RunningApp, Arc<impl Publisher + use<>>) {
    let broker = RedisBroker::standalone(url).bindable();
    let token = broker.bind(Publish);
    let app = RustStream::new(info()).with_broker(broker, |scope| match setting {
        Setting::NoConsumer => {}
        Setting::Default => drop(scope.include(plain)),
        Setting::Tuned => drop(scope.include(tuned.pipeline())),
        Setting::Timed => drop(scope.include(timed)),
    });
    let running = app.start().await.unwrap();
    let publisher = running.publisher(token).await.unwrap();
    (running, Arc::new(publisher))
}

pub async fn ruststream_in_memory() -> (RunningApp, Arc<impl Publisher>) {
    let broker = ruststream::memory::MemoryBroker::new().bindable();
    let token = broker.bind(ruststream::memory::prelude::Publish);
    let running = RustStream::new(info())
        .with_broker(broker, |scope| drop(scope.include(in_memory)))
        .start()
        .await
        .unwrap();
    let publisher = running.publisher(token).await.unwrap();
    (running, Arc::new(publisher))
}

pub async fn ruststream_publish(publisher: &impl Publisher, order: &Order) {
    assert!(publisher.message(order).publish().await.is_ok());
}

pub async fn ruststream_publishes(publisher: Arc<impl Publisher>, count: u64) {
    let order = Order::typical();
    for _ in 0..count {
        ruststream_publish(&*publisher, &order).await;
    }
}

/// `AutoCommit::Disabled`, batches of 2,048, and a commit for each batch.
pub async fn sea_streamer_drain(url: &str, count: u64) {
    const BATCH: u64 = 2048;
    let streamer = RedisStreamer::connect(url.parse().unwrap(), Default::default())
        .await
        .unwrap();
    let mut options = RedisConsumerOptions::new(ConsumerMode::LoadBalanced);
    options
        .set_consumer_group(ConsumerGroup::new("plain"))
        .unwrap();
    options
        .set_auto_commit(AutoCommit::Disabled)
        .set_auto_stream_reset(AutoStreamReset::Earliest)
        .set_batch_size(BATCH as usize);
    let mut consumer = streamer
        .create_consumer(&[StreamKey::new("orders").unwrap()], options)
        .await
        .unwrap();
    for handled in 1..=count {
        let message = consumer.next().await.unwrap();
        work::handle(&serde_json::from_slice(message.message().as_bytes()).unwrap());
        consumer.ack(&message).unwrap();
        if handled % BATCH == 0 {
            consumer.commit_asap().unwrap();
        }
    }
    tokio::spawn(consumer.end());
}
