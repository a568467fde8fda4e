//! The payload and the handler that every contender shares.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use clove_runtime::adapter::{BoxSource, Outgoing, Subscription};
use clove_runtime::{App, Bus, Capabilities, PublishError, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::Ctx;

#[derive(
    Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema, ruststream::Outgoing,
)]
#[outgoing(name = "orders")]
#[serde(default)]
pub struct Order {
    pub id: String,
    pub customer: String,
    #[schemars(range(min = 0))]
    pub total: f64,
    pub lines: Vec<Line>,
    pub sent_ns: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Line {
    pub sku: String,
    #[schemars(range(min = 1))]
    pub quantity: u32,
    pub price: f64,
}

impl Order {
    /// 206 bytes of JSON.
    pub fn typical() -> Self {
        let order = Self::with_lines(2);
        assert_eq!(order.json().len(), 206);
        order
    }

    /// Each line is 52 bytes.
    pub fn with_lines(count: usize) -> Self {
        let line = Line {
            sku: "SKU-000123-XL".into(),
            quantity: 2,
            price: 19.99,
        };
        let (id, customer) = (
            "ord_01HZX3K9T7Q2M5".into(),
            "cus_8f14e45fceea167a5a36ded".into(),
        );
        Self {
            id,
            customer,
            total: 79.96,
            lines: vec![line; count],
            sent_ns: 0,
        }
    }

    pub fn stamped() -> Self {
        Self {
            sent_ns: now_ns(),
            ..Self::with_lines(2)
        }
    }

    pub fn json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap()
    }
}

static REMAINING: AtomicU64 = AtomicU64::new(0);
static FINISHED: Notify = Notify::const_new();
static LATENCIES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

fn now_ns() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

pub fn expect(count: u64) {
    REMAINING.store(count, Relaxed);
    LATENCIES.lock().unwrap().clear();
}

/// Returns how many are then left to handle.
pub fn expect_more(count: u64) -> u64 {
    REMAINING.fetch_add(count, Relaxed).wrapping_add(count)
}

/// Waits until the expected number of orders has been handled.
pub async fn finished() {
    tokio::time::timeout(Duration::from_secs(300), FINISHED.notified())
        .await
        .expect("some orders were never handled");
}

pub fn handle(order: &Order) {
    black_box(order);
    if REMAINING.fetch_sub(1, Relaxed) == 1 {
        FINISHED.notify_one();
    }
}

pub fn handle_timed(order: &Order) {
    LATENCIES.lock().unwrap().push(now_ns() - order.sent_ns);
    handle(order);
}

pub async fn handle_slowly(order: &Order) {
    tokio::time::sleep(Duration::from_millis(1)).await;
    handle(order);
}

/// The median and the 99th percentile from publish to handler, in microseconds.
pub fn latencies() -> [f64; 2] {
    let mut latencies = LATENCIES.lock().unwrap();
    latencies.sort_unstable();
    [50, 99].map(|percent| latencies[latencies.len() * percent / 100] as f64 / 1e3)
}

/// Hides the other benchmarks' consumers, which a first deploy would subscribe to the channel too.
struct Alone<B>(B);

impl<B: Bus> Bus for Alone<B> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn publish(&self, message: Outgoing) -> impl Future<Output = Result<(), PublishError>> + Send {
        self.0.publish(message)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        let mut alone = *subscription;
        alone.siblings = &[];
        self.0.subscribe(&alone).await
    }
}

/// Clove on `bus`, with one consumer that has yet to start.
pub async fn clove(bus: impl Bus, consumer: &str) -> App<Ctx> {
    let name = if consumer.contains('/') {
        consumer.to_owned()
    } else {
        format!("orders/{consumer}")
    };
    let app = crate::app()
        .overrides(|with| with.bus.events.set(Alone(bus)))
        .only([name]);
    app.start_consumers(false).start().await.unwrap()
}

/// Thousands of `count` a second.
pub async fn rate(count: u64, work: impl Future<Output = ()>) -> f64 {
    let began = Instant::now();
    work.await;
    count as f64 / began.elapsed().as_secs_f64() / 1e3
}

/// Thousands a second, when `tasks` tasks share `count` calls of `publish`.
pub async fn from_tasks<P, F>(
    tasks: u64,
    count: u64,
    publisher: P,
    publish: impl Fn(P, u64) -> F,
) -> f64
where
    P: Clone,
    F: Future<Output = ()> + Send + 'static,
{
    rate(count / tasks * tasks, async {
        let running: tokio::task::JoinSet<_> = (0..tasks)
            .map(|_| publish(publisher.clone(), count / tasks))
            .collect();
        running.join_all().await;
    })
    .await
}

pub async fn clove_publishes(ctx: Ctx, count: u64) {
    let order = Order::typical();
    for _ in 0..count {
        ctx.bus.events.publish("orders", &order).await.unwrap();
    }
}
