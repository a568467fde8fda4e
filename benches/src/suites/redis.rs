//! Redis Streams beside the peers: draining, publishing, latency, and handlers that wait.

use std::time::Duration;

use clove_runtime::redis::RedisStreams;
use clove_test_support::Redis;
use futures_util::StreamExt;
use redis::aio::MultiplexedConnection;
use redis::{Value, cmd};

use crate::peers::{self, Setting};
use crate::table::Table;
use crate::work::{self, Order, clove, clove_publishes, from_tasks, rate};

/// Empties the server, and leaves `count` entries for `group`.
pub(super) async fn fill(redis: &Redis, group: &str, count: u64, fields: &[&[u8]]) {
    redis.call::<()>("FLUSHALL").await;
    redis
        .call::<()>(&format!("XGROUP CREATE orders {group} 0 MKSTREAM"))
        .await;
    let script = "for _ = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', unpack(ARGV, 2)) end";
    redis
        .send::<()>(
            cmd("EVAL")
                .arg(script)
                .arg(1)
                .arg("orders")
                .arg(count)
                .arg(fields),
        )
        .await
        .unwrap();
    work::expect(count);
}

/// A drain ends when all is handled and nothing is pending.
async fn drained(redis: &Redis, group: &str) {
    let mut connection = redis.connection().await.unwrap();
    work::finished().await;
    let pending = cmd("XPENDING").arg("orders").arg(group).clone();
    while pending
        .query_async::<Vec<Value>>(&mut connection)
        .await
        .unwrap()[0]
        != Value::Int(0)
    {}
}

pub(super) async fn clove_drains(
    redis: &Redis,
    url: &str,
    consumer: &str,
    count: u64,
    fields: &[&[u8]],
) -> f64 {
    fill(redis, consumer, count, fields).await;
    let app = clove(RedisStreams::connect(url).await.unwrap(), consumer).await;
    let draining = async {
        app.start_consumers().await.unwrap();
        drained(redis, consumer).await;
    };
    let figure = rate(count, draining).await;
    app.shutdown().await;
    figure
}

pub(super) async fn ruststream_drains(
    redis: &Redis,
    url: &str,
    setting: Setting,
    count: u64,
    body: &[u8],
) -> f64 {
    fill(
        redis,
        "plain",
        count,
        &[peers::RUSTSTREAM_FIELD.as_bytes(), body],
    )
    .await;
    let mut running = None;
    let draining = async {
        running = Some(peers::ruststream(url, setting).await.0);
        drained(redis, "plain").await;
    };
    let figure = rate(count, draining).await;
    running.unwrap().shutdown().await.unwrap();
    figure
}

pub(super) async fn sea_streamer_drains(redis: &Redis, url: &str, count: u64, body: &[u8]) -> f64 {
    fill(
        redis,
        "plain",
        count,
        &[peers::SEA_STREAMER_FIELD.as_bytes(), body],
    )
    .await;
    let url = url.to_owned();
    rate(count, async {
        tokio::spawn(async move { peers::sea_streamer_drain(&url, count).await });
        drained(redis, "plain").await;
    })
    .await
}

/// The `redis` crate: `COUNT 256`, three reads in flight, one `XACK` for each.
async fn bare_drain(reader: MultiplexedConnection, acker: MultiplexedConnection) {
    let read = |()| {
        let (mut reader, mut command) = (reader.clone(), cmd("XREADGROUP"));
        command.arg(&[
            "GROUP", "plain", "bare", "COUNT", "256", "STREAMS", "orders", ">",
        ]);
        async move { reader.send_packed_command(&command).await.unwrap() }
    };
    let mut replies = futures_util::stream::repeat(()).map(read).buffered(3);
    while let Some(Value::Array(streams)) = replies.next().await {
        let mut ack = cmd("XACK").arg("orders").arg("plain").clone();
        for entry in streams[0].as_sequence().unwrap()[1].as_sequence().unwrap() {
            let [Value::BulkString(id), Value::Array(fields)] = entry.as_sequence().unwrap() else {
                panic!()
            };
            let Value::BulkString(body) = &fields[1] else {
                panic!()
            };
            work::handle(&serde_json::from_slice(body).unwrap());
            ack.arg(&id[..]);
        }
        let mut acker = acker.clone();
        tokio::spawn(async move { acker.send_packed_command(&ack).await });
    }
}

pub async fn drain() {
    const COUNT: u64 = 300_000;
    let (redis, body) = (&Redis::start().await, &Order::typical().json()[..]);
    let (url, fields) = (&redis.url(), &[b"d", body]);
    Table::new("Redis Streams drain, k/s")
        .row("Clove, defaults", || {
            clove_drains(redis, url, "plain", COUNT, fields)
        })
        .row("sea-streamer, tuned", || {
            sea_streamer_drains(redis, url, COUNT, body)
        })
        .row("RustStream, tuned", || {
            ruststream_drains(redis, url, Setting::Tuned, COUNT, body)
        })
        .row("RustStream, defaults", || {
            ruststream_drains(redis, url, Setting::Default, COUNT / 10, body)
        })
        .row("bare loop on the redis crate", || async {
            fill(redis, "plain", COUNT, fields).await;
            let (reader, acker) = (
                redis.connection().await.unwrap(),
                redis.connection().await.unwrap(),
            );
            tokio::spawn(bare_drain(reader, acker));
            rate(COUNT, drained(redis, "plain")).await
        })
        .print()
        .await;
}

pub async fn publish() {
    let redis = &Redis::start().await;
    for (tasks, count) in [(512, 300_000), (64, 300_000), (8, 100_000), (1, 20_000)] {
        Table::new(format!("Redis Streams publish from {tasks} task(s), k/s"))
            .row("Clove", || async {
                redis.call::<()>("FLUSHALL").await;
                let app = clove(RedisStreams::connect(redis.url()).await.unwrap(), "plain").await;
                from_tasks(tasks, count, app.ctx(), clove_publishes).await
            })
            .row("RustStream", || async {
                redis.call::<()>("FLUSHALL").await;
                let (running, publisher) =
                    peers::ruststream(&redis.url(), Setting::NoConsumer).await;
                let figure = from_tasks(tasks, count, publisher, peers::ruststream_publishes).await;
                running.shutdown().await.unwrap();
                figure
            })
            .row("bare loop on the redis crate", || async {
                redis.call::<()>("FLUSHALL").await;
                let publishes = async |mut connection: MultiplexedConnection, count| {
                    let order = Order::typical();
                    for _ in 0..count {
                        connection
                            .send_packed_command(
                                cmd("XADD").arg(&["orders", "*", "d"]).arg(order.json()),
                            )
                            .await
                            .unwrap();
                    }
                };
                from_tasks(tasks, count, redis.connection().await.unwrap(), publishes).await
            })
            .print()
            .await;
    }
}

/// Publishes stamped orders, 1,000 a second, from a task.
pub(super) async fn paced<F: Future<Output = ()> + Send>(
    count: u64,
    publish: impl Fn(Order) -> F + Send + 'static,
) -> [f64; 2] {
    work::expect(count);
    tokio::spawn(async move {
        let mut clock = tokio::time::interval(Duration::from_millis(1));
        for _ in 0..count {
            clock.tick().await;
            publish(Order::stamped()).await;
        }
    });
    work::finished().await;
    work::latencies()
}

pub(super) async fn clove_paced(bus: impl clove_runtime::Bus, consumer: &str) -> [f64; 2] {
    let app = clove(bus, consumer).await;
    app.start_consumers().await.unwrap();
    let ctx = app.ctx();
    let publish = move |order| {
        let ctx = ctx.clone();
        async move { ctx.bus.events.publish("orders", &order).await.unwrap() }
    };
    let figures = paced(2000, publish).await;
    app.shutdown().await;
    figures
}

pub async fn latency() {
    let redis = &Redis::start().await;
    for (index, name) in ["p50", "p99"].into_iter().enumerate() {
        Table::new(format!(
            "Redis Streams latency at 1,000 a second, {name} in µs"
        ))
        .row("Clove", || async {
            redis.call::<()>("FLUSHALL").await;
            clove_paced(RedisStreams::connect(redis.url()).await.unwrap(), "timed").await[index]
        })
        .row("RustStream", || async {
            redis.call::<()>("FLUSHALL").await;
            let (running, publisher) = peers::ruststream(&redis.url(), Setting::Timed).await;
            let publish = move |order| {
                let publisher = publisher.clone();
                async move { peers::ruststream_publish(&*publisher, &order).await }
            };
            let figures = paced(2000, publish).await;
            running.shutdown().await.unwrap();
            figures[index]
        })
        .print()
        .await;
    }
}

pub async fn waiting() {
    let (redis, body) = (&Redis::start().await, &Order::typical().json()[..]);
    let (url, fields) = (&redis.url(), &[b"d", body]);
    for (slots, consumer) in [(64, "waiting_64"), (512, "waiting_512")] {
        let count = slots * 600;
        let waits = async |(), count| {
            let order = Order::typical();
            for _ in 0..count {
                work::handle_slowly(&order).await;
            }
        };
        Table::new(format!("Handlers that await 1 ms, {slots} at a time, k/s"))
            .row("Clove on Redis Streams", || {
                clove_drains(redis, url, consumer, count, fields)
            })
            .row("the same waits alone", || {
                work::expect(u64::MAX);
                from_tasks(slots, count, (), waits)
            })
            .print()
            .await;
    }
}

/// Each drain runs in a process of its own, which prints its peak.
pub async fn footprint() {
    let redis = &Redis::start().await;
    let peak = async |count: u64, lines| {
        fill(
            redis,
            "plain",
            count,
            &[b"d", &Order::with_lines(lines).json()],
        )
        .await;
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child
            .args(["drain-and-print-peak", &redis.url(), &count.to_string()])
            .output()
            .unwrap();
        String::from_utf8(output.stdout)
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    };
    Table::new("Peak memory while draining, MB")
        .row("100,000 of 206 B", || peak(100_000, 2))
        .row("1,000,000 of 206 B", || peak(1_000_000, 2))
        .row("30,000 of 10 KB", || peak(30_000, 190))
        .row("300 of 1 MB", || peak(300, 19_200))
        .print()
        .await;
}

pub async fn drain_and_print_peak(url: &str, count: u64) {
    work::expect(count);
    let app = clove(RedisStreams::connect(url).await.unwrap(), "plain").await;
    app.start_consumers().await.unwrap();
    work::finished().await;
    app.shutdown().await;
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))
        .unwrap();
    println!("{}", peak.trim().parse::<f64>().unwrap() * 1024.0 / 1e6);
}
