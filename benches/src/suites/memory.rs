//! The memory bus.

use clove_runtime::MemoryBus;

use crate::peers;
use crate::table::Table;
use crate::work::{self, Order, clove, clove_publishes, rate};

pub const COUNT: u64 = 1_000_000;

/// Thousands a second, from the first publish to the last handler.
async fn round_trip(publishing: impl Future<Output = ()> + Send + 'static) -> f64 {
    work::expect(COUNT);
    tokio::spawn(publishing);
    rate(COUNT, work::finished()).await
}

pub async fn memory() {
    Table::new("In memory, publish and consume, k/s")
        .row("Clove", clove_round_trip)
        .row("RustStream", || async {
            let (running, publisher) = peers::ruststream_in_memory().await;
            let figure = round_trip(peers::ruststream_publishes(publisher, COUNT)).await;
            running.shutdown().await.unwrap();
            figure
        })
        .print()
        .await;

    Table::new("In memory on one thread, ns for a publish and its delivery")
        .row("Clove", || async { on_one_thread(clove_round_trip) })
        .row("serde_json alone", || async {
            on_one_thread(json_round_trip)
        })
        .print()
        .await;

    Table::new("In memory on one thread, ns for a delivery alone")
        .row("Clove", || async { on_one_thread(clove_deliveries) })
        .row("serde_json alone", || async { on_one_thread(json_decodes) })
        .print()
        .await;
}

/// Within what a queue holds.
const BACKLOG: u64 = 60_000;

async fn clove_deliveries() -> f64 {
    let app = clove(MemoryBus::new(), "plain").await;
    app.start_consumers().await.unwrap();
    work::expect(BACKLOG);
    // It never yields, so nothing is delivered before the clock starts.
    tokio::task::unconstrained(clove_publishes(app.ctx(), BACKLOG)).await;
    rate(BACKLOG, work::finished()).await
}

async fn json_decodes() -> f64 {
    let bodies = vec![Order::typical().json(); BACKLOG as usize];
    work::expect(u64::MAX);
    rate(BACKLOG, async {
        for body in bodies {
            work::handle(&serde_json::from_str(str::from_utf8(&body).unwrap()).unwrap());
        }
    })
    .await
}

fn on_one_thread<F: Future<Output = f64> + 'static>(work: fn() -> F) -> f64 {
    let run = move || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(work())
    };
    1e6 / std::thread::spawn(run).join().unwrap()
}

pub async fn clove_round_trip() -> f64 {
    let app = clove(MemoryBus::new(), "plain").await;
    app.start_consumers().await.unwrap();
    round_trip(clove_publishes(app.ctx(), COUNT)).await
}

/// What the payload itself costs: its bytes, and the struct that they become.
pub async fn json_round_trip() -> f64 {
    let order = Order::typical();
    round_trip(async move {
        let mut scratch = Vec::new();
        for _ in 0..COUNT {
            scratch.clear();
            serde_json::to_writer(&mut scratch, &order).unwrap();
            work::handle(
                &serde_json::from_str(
                    str::from_utf8(&std::hint::black_box(scratch.clone())).unwrap(),
                )
                .unwrap(),
            );
        }
    })
    .await
}
