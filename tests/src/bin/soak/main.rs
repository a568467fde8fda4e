//! Kills workers under load, and cuts their links or breaks a cluster's nodes. Then it checks that every
//! confirmed publish ended handled or dead-lettered in each subscription, and with `--ordered` that
//! each key's messages ran in order.
//!
//! `cargo build --release -p clove-tests && target/release/soak --messages 1000000 --faults 100`

mod faults;
mod order;
mod outcomes;

use std::time::{Duration, Instant};

use clap::Parser;
use clove_runtime::App;
use clove_tests::support::*;
use clove_tests::{Ctx, Job};
use faults::{Servers, inject_faults};
use futures_util::StreamExt;
use tokio::time::sleep;

const REPLICAS: usize = 3;
/// Fewer than there are keys, so that no two of them have the same key.
const BURSTS_AT_ONCE: usize = 256;
const TUNING: Tuning = Tuning {
    lease_ms: 3000,
    timeout_ms: 3000,
    max_deliveries: 10,
};

#[derive(Parser)]
struct Options {
    #[arg(long, value_enum, default_value = "redis")]
    broker: Kind,
    /// Three nodes, which lose their leader, restart and refuse writes, in place of faults on the links.
    #[arg(long)]
    cluster: bool,
    /// One `ordered` consumer and 1,000 keys, with clean restarts among the faults.
    #[arg(long)]
    ordered: bool,
    #[arg(long, default_value_t = 100_000)]
    messages: u32,
    #[arg(long, default_value_t = 10)]
    faults: u32,
    /// Seconds from one fault to the next. The publishes are spread over all of them. Under about 10, every
    /// moment is near a fault, and a needless duplicate goes unnoticed.
    #[arg(long, default_value_t = 15.0)]
    spacing: f64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Options {
    fn consumers(&self) -> &'static [&'static str] {
        if self.ordered {
            &["jobs/ordered"]
        } else {
            &["jobs/soak_narrow", "jobs/soak_wide"]
        }
    }
}

/// Of each hundred, about 5 fail once, 1 always fails, 1 is rejected and 2 are slow.
fn job(seed: u64, n: u32) -> Job {
    match fastrand::Rng::with_seed(seed << 32 | u64::from(n)).u8(..100) {
        0..5 => Job::new(n).failing(1),
        5 => Job::new(n).failing(u32::MAX),
        6 => Job::new(n).rejecting(),
        7..9 => Job::new(n).sleeping(3),
        _ => Job::new(n),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (options, began) = (Options::parse(), Instant::now());
    let mut servers = Servers::start(&options).await;
    let workers = Workers::new(
        std::env::current_exe().unwrap().with_file_name("worker"),
        TUNING,
        options.consumers(),
    );
    let mut replicas = Vec::new();
    for replica in 0..REPLICAS {
        replicas.push(workers.start(&servers.url_for(Some(replica))).await);
    }
    let bus = Tuning {
        timeout_ms: 30_000,
        ..TUNING
    }
    .connect(&servers.url_for(None))
    .await;
    let app = producer(bus.unwrap(), options.consumers()).await;

    let (confirmed, (faults, memory)) = tokio::join!(
        publish_paced(&app, &options),
        inject_faults(&mut servers, &mut replicas, &options)
    );
    // Not every broker can say what it has pending, so the end is when all is accounted for, or when
    // nothing has happened for longer than any lease.
    let (mut journal_size, mut grew_at) = (0, Instant::now());
    let tally = loop {
        sleep(ms(2000)).await;
        let size = workers.journal().metadata().unwrap().len();
        if std::mem::replace(&mut journal_size, size) != size {
            grew_at = Instant::now();
            continue;
        }
        let has_waited = grew_at.elapsed() > ms(60_000);
        if !has_waited && !is_empty(&app).await {
            continue;
        }
        let tally = outcomes::audit(&app, &workers, &confirmed, &faults, &options).await;
        if tally.lost == 0 || has_waited {
            break tally;
        }
    };

    let peak = |samples: &[u64]| samples.iter().max().unwrap_or(&0) / 1024;
    let (early, late) = memory.split_at(memory.len() / 2);
    println!(
        "{} confirmed publishes and {} faults in {:.0?}",
        confirmed.iter().filter(|it| **it).count(),
        faults.len(),
        began.elapsed()
    );
    println!("{tally:#?}");
    for row in app.status().await.unwrap() {
        println!("left in the broker: {:?}", row.counts);
    }
    println!(
        "peak worker memory: {} MiB in the first half, {} MiB in the second",
        peak(early),
        peak(late)
    );
    if options.ordered {
        let order = order::audit(&app, &workers, &confirmed).await;
        println!("{order:#?}");
        assert_eq!(order.out_of_order, 0, "messages ran out of order");
    } else {
        assert_eq!(
            tally.duplicates_away_from_faults, 0,
            "messages were repeated for no cause"
        );
    }
    assert_eq!((tally.lost, tally.wrongly_dead), (0, 0));
    assert!(is_empty(&app).await, "the broker still counts messages");
    assert!(peak(late) <= peak(early) + 16, "memory grew");
}

async fn is_empty(app: &App<Ctx>) -> bool {
    let Ok(rows) = app.status().await else {
        return false;
    };
    let mut counts = rows
        .iter()
        .flat_map(|row| [row.counts.backlog, row.counts.pending, row.counts.delayed]);
    counts.all(|count| count.unwrap_or(0) == 0)
}

/// Returns whether each publish was confirmed.
async fn publish_paced(app: &App<Ctx>, options: &Options) -> Vec<bool> {
    let (ctx, began) = (app.ctx(), tokio::time::Instant::now());
    let duration = Duration::from_secs_f64(options.spacing * f64::from(options.faults + 1));
    let publish = async |n| {
        let job = job(options.seed, n);
        if options.ordered {
            ctx.bus
                .events
                .publish("accounts", &job)
                .key(order::key(n).to_string())
                .await
                .is_ok()
        } else {
            ctx.bus.events.publish("soak", &job).await.is_ok()
        }
    };
    let burst_size = if options.ordered { order::BURST } else { 1 };
    let publish_burst = async |first: u32| {
        let progress = f64::from(first) / f64::from(options.messages);
        tokio::time::sleep_until(began + duration.mul_f64(progress)).await;
        let mut confirmed = Vec::new();
        for n in first..options.messages.min(first + burst_size) {
            confirmed.push(publish(n).await);
        }
        confirmed
    };
    let firsts = (0..options.messages).step_by(burst_size as usize);
    futures_util::stream::iter(firsts)
        .map(publish_burst)
        .buffered(BURSTS_AT_ONCE)
        .concat()
        .await
}
