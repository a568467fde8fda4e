//! Other sizes, other options, and ten times the work.

use clove_runtime::redis::{RedisPubSub, RedisStreams};
use clove_test_support::Redis;

use super::redis::{clove_drains, clove_paced, ruststream_drains, sea_streamer_drains};
use crate::peers::Setting;
use crate::table::Table;
use crate::work::{self, Order, clove, clove_publishes, from_tasks, rate};

pub async fn sizes() {
    let redis = &Redis::start().await;
    let url = &redis.url();
    let tiny = br#"{"total":12.345}"#.to_vec();
    for (size, count, body) in [
        ("16 B", 300_000, tiny),
        ("10 KB", 20_000, Order::with_lines(190).json()),
        ("1 MB", 200, Order::with_lines(19_200).json()),
    ] {
        let fields = &[b"d", &body[..]];
        Table::new(format!("Redis Streams drain of {size} payloads, k/s"))
            .row("Clove, defaults", || {
                clove_drains(redis, url, "plain", count, fields)
            })
            .row("sea-streamer, tuned", || {
                sea_streamer_drains(redis, url, count, &body)
            })
            .row("RustStream, tuned", || {
                ruststream_drains(redis, url, Setting::Tuned, count, &body)
            })
            .print()
            .await;
    }
}

pub async fn options() {
    let (redis, body) = (&Redis::start().await, &Order::typical().json()[..]);
    let (url, plain) = (&redis.url(), &[b"d", body]);
    let headers = br#"{"traceparent":"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01","tenant":"acme"}"#;
    let full = &[
        b"d",
        body,
        b"h",
        headers,
        b"k",
        b"customer-7",
        b"i",
        b"ord_01HZX3K9T7Q2M5",
    ];
    Table::new("Clove on Redis, k/s")
        .row("plain", || {
            clove_drains(redis, url, "plain", 200_000, plain)
        })
        .row("two headers, a key and an id", || {
            clove_drains(redis, url, "plain", 200_000, full)
        })
        .row("batches of 100", || {
            clove_drains(redis, url, "batched", 200_000, plain)
        })
        .row("validate", || {
            clove_drains(redis, url, "validated", 200_000, plain)
        })
        .row("10,000 dead letters", || {
            clove_drains(redis, url, "rejecting", 10_000, plain)
        })
        .row("100,000 dead letters", || {
            clove_drains(redis, url, "rejecting", 100_000, plain)
        })
        .row("10,000 retries, each 250 ms later", || {
            clove_drains(redis, url, "retrying", 10_000, plain)
        })
        .row("100,000 retries, each 250 ms later", || {
            clove_drains(redis, url, "retrying", 100_000, plain)
        })
        .row("redrive of 50,000 dead letters", || async {
            clove_drains(redis, url, "rejecting", 50_000, plain).await;
            let app = clove(RedisStreams::connect(url).await.unwrap(), "rejecting").await;
            rate(50_000, async {
                assert_eq!(app.dead_letters().redrive().await.unwrap(), 50_000)
            })
            .await
        })
        .row("Pub/Sub, publish from 64 tasks and consume", || async {
            let app = clove(RedisPubSub::connect(url).await.unwrap(), "plain").await;
            app.start_consumers().await.unwrap();
            work::expect(256_000);
            let publishing = from_tasks(64, 256_000, app.ctx(), clove_publishes);
            rate(256_000, async {
                tokio::join!(publishing, work::finished()).1
            })
            .await
        })
        .print()
        .await;
    Table::new("A 250 ms backoff on Redis Streams, ms from publish to retry")
        .row("p99", || async {
            redis.call::<()>("FLUSHALL").await;
            clove_paced(RedisStreams::connect(url).await.unwrap(), "retrying").await[1] / 1e3
        })
        .print()
        .await;
}

/// Through a relay that holds each direction for a millisecond.
pub async fn distant() {
    let (redis, body) = (&Redis::start().await, &Order::typical().json()[..]);
    let (url, fields) = (
        &format!(
            "redis://127.0.0.1:{}",
            clove_test_support::delaying_relay(redis.port)
        ),
        &[b"d", body],
    );
    Table::new("Redis Streams drain with 1 ms of delay each way, k/s")
        .row("Clove, defaults", || {
            clove_drains(redis, url, "plain", 200_000, fields)
        })
        .row("sea-streamer, tuned", || {
            sea_streamer_drains(redis, url, 200_000, body)
        })
        .row("RustStream, tuned", || {
            ruststream_drains(redis, url, Setting::Tuned, 20_000, body)
        })
        .print()
        .await;
}
