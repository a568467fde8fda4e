//! Kills workers under load, and cuts their links or breaks a cluster's nodes. Then it checks that every
//! confirmed publish ended handled or dead-lettered in each subscription.
//!
//! `cargo build --release -p clove-tests && target/release/soak --messages 1000000 --faults 100`

use std::time::{Duration, Instant, SystemTime};

use clap::Parser;
use clove_runtime::App;
use clove_tests::support::*;
use clove_tests::{Ctx, Job};
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::time::sleep;

const CONSUMERS: [&str; 2] = ["jobs/soak_narrow", "jobs/soak_wide"];
const REPLICAS: usize = 3;
const TUNING: Tuning = Tuning { lease_ms: 3000, timeout_ms: 3000, max_deliveries: 10 };
/// How long after a link's fault a message's first success can still go unacked: until a deadline notices.
const FAULT_REACH_MS: u64 = 2 * TUNING.timeout_ms + 2000;
/// How long before one: the time for an ack to reach the broker, on a busy machine.
const ACK_LAG_MS: u64 = 2000;

#[derive(Parser)]
struct Options {
    #[arg(long, value_enum, default_value = "redis")]
    broker: Kind,
    /// Three nodes, which lose their leader, restart and refuse writes, in place of faults on the links.
    #[arg(long)]
    cluster: bool,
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

enum Servers {
    /// With a proxy for each replica.
    One(Box<Broker>, Vec<Proxy>),
    Three(Cluster),
}

impl Servers {
    async fn start(options: &Options) -> Self {
        if options.cluster {
            return Self::Three(Cluster::start(options.broker).await);
        }
        let broker = Broker::start(options.broker).await;
        let proxies = join_all((0..REPLICAS).map(|_| Proxy::to(broker.port()))).await;
        Self::One(Box::new(broker), proxies)
    }

    /// For a replica, or for the publisher.
    fn url_for(&self, replica: Option<usize>) -> String {
        match (self, replica) {
            (Self::One(broker, proxies), Some(replica)) => broker.url_via(proxies[replica].port),
            (Self::One(broker, _), None) => broker.url(),
            (Self::Three(cluster), _) => cluster.url(),
        }
    }

    /// Breaks something for a while, and mends it.
    async fn inject(&mut self, rng: &mut fastrand::Rng) {
        match self {
            Self::One(_, proxies) => {
                let proxy = &proxies[rng.usize(..REPLICAS)];
                proxy.set(rng.choice([Link::Cut, Link::BlackHole, Link::NoReplies]).unwrap());
                sleep(ms(rng.u64(100..800))).await;
                proxy.set(Link::Open);
            }
            Self::Three(cluster) => {
                let restart = ClusterFault::PlannedRestart(rng.usize(..Cluster::NODES));
                let faults = [ClusterFault::LeaderLost, restart, ClusterFault::WritesRefused];
                let fault = rng.choice(faults).unwrap();
                println!("{fault:?}");
                cluster.inject(fault, async || sleep(ms(rng.u64(1000..5000))).await).await;
            }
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

fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (options, began) = (Options::parse(), Instant::now());
    let mut servers = Servers::start(&options).await;
    let workers =
        Workers::new(std::env::current_exe().unwrap().with_file_name("worker"), TUNING, &CONSUMERS);
    let mut replicas = Vec::new();
    for replica in 0..REPLICAS {
        replicas.push(workers.start(&servers.url_for(Some(replica))).await);
    }
    let bus = Tuning { timeout_ms: 30_000, ..TUNING }.connect(&servers.url_for(None)).await;
    let app = producer(bus.unwrap(), &CONSUMERS).await;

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
        wait_until_settled(&app).await;
        let tally = audit(&app, &workers, &confirmed, &faults, options.seed).await;
        if tally.lost == 0 || grew_at.elapsed() > ms(60_000) {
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
    println!(
        "peak worker memory: {} MiB in the first half, {} MiB in the second",
        peak(early),
        peak(late)
    );
    assert_eq!((tally.lost, tally.wrongly_dead, tally.duplicates_away_from_faults), (0, 0, 0));
    assert!(peak(late) <= peak(early) + 16, "memory grew");
}

/// Returns whether each publish was confirmed.
async fn publish_paced(app: &App<Ctx>, options: &Options) -> Vec<bool> {
    let (ctx, began) = (app.ctx(), tokio::time::Instant::now());
    let duration = Duration::from_secs_f64(options.spacing * f64::from(options.faults + 1));
    let publish = async |n| {
        tokio::time::sleep_until(
            began + duration.mul_f64(f64::from(n) / f64::from(options.messages)),
        )
        .await;
        ctx.bus.events.publish("soak", &job(options.seed, n)).await.is_ok()
    };
    futures_util::stream::iter(0..options.messages).map(publish).buffered(256).collect().await
}

/// Returns when each fault began and when its reach ended, and the largest worker's memory before each.
async fn inject_faults(
    servers: &mut Servers,
    replicas: &mut [Process],
    options: &Options,
) -> (Vec<(u64, u64)>, Vec<u64>) {
    let (mut rng, mut faults, mut memory) =
        (fastrand::Rng::with_seed(options.seed), Vec::new(), Vec::new());
    let mut clock = tokio::time::interval(Duration::from_secs_f64(options.spacing));
    clock.tick().await;
    for _ in 0..options.faults {
        clock.tick().await;
        memory.extend(replicas.iter().filter_map(Process::memory_kib).max());
        let began = unix_ms();
        if rng.u8(..10) < 3 {
            replicas[rng.usize(..REPLICAS)].restart();
            faults.push((began, unix_ms()));
        } else {
            servers.inject(&mut rng).await;
            faults.push((began, unix_ms() + FAULT_REACH_MS));
        }
        // One that was booting when its link failed has exited, as it should.
        for replica in replicas.iter_mut() {
            if replica.exited().is_some() {
                replica.restart();
            }
        }
    }
    (faults, memory)
}

#[derive(Debug, Default)]
struct Tally {
    handled: u64,
    dead_lettered: u64,
    lost: u64,
    wrongly_dead: u64,
    duplicates: u64,
    duplicates_away_from_faults: u64,
    duplicate_dead_letters: u64,
}

async fn audit(
    app: &App<Ctx>,
    workers: &Workers,
    confirmed: &[bool],
    faults: &[(u64, u64)],
    seed: u64,
) -> Tally {
    let slot = |subscription: &str, n: u32| 2 * n as usize + usize::from(subscription == "wide");
    let (mut tally, mut succeeded_at, mut is_dead) =
        (Tally::default(), vec![0; 2 * confirmed.len()], vec![false; 2 * confirmed.len()]);
    for event in workers.events().filter(|event| event.succeeded) {
        let earlier =
            std::mem::replace(&mut succeeded_at[slot(&event.subscription, event.n)], event.unix_ms);
        // A message that was retried twice over shows it only at its later successes.
        let is_near = |&(began, ended): &(u64, u64)| {
            let reach =
                ended + if event.attempt > 1 { FAULT_REACH_MS + TUNING.lease_ms } else { 0 };
            (began - ACK_LAG_MS..=reach).contains(&earlier)
        };
        tally.handled += u64::from(earlier == 0);
        tally.duplicates += u64::from(earlier > 0);
        tally.duplicates_away_from_faults += u64::from(earlier > 0 && !faults.iter().any(is_near));
    }
    let listed = app.dead_letters().for_each(|letter| {
        let job = job(seed, letter.payload["n"].as_u64().unwrap() as u32);
        let was_dead = std::mem::replace(&mut is_dead[slot(&letter.subscription, job.n)], true);
        *(if was_dead { &mut tally.duplicate_dead_letters } else { &mut tally.dead_lettered }) += 1;
        tally.wrongly_dead += u64::from(!job.rejects && job.fails < u32::MAX);
    });
    listed.await.unwrap();
    let is_lost = |slot: &usize| confirmed[slot / 2] && succeeded_at[*slot] == 0 && !is_dead[*slot];
    tally.lost = (0..2 * confirmed.len()).filter(is_lost).count() as u64;
    tally
}
