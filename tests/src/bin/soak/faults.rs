//! The servers, and what goes wrong with them and with the replicas.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use clove_tests::support::*;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::{Options, REPLICAS, TUNING};

/// How long after a link's fault a message's first success can still go unacked: until a deadline notices.
pub const FAULT_REACH_MS: u64 = 2 * TUNING.timeout_ms + 2000;

pub enum Servers {
    /// With a proxy for each replica.
    One(Box<Broker>, Vec<Proxy>),
    Three(Cluster),
}

impl Servers {
    pub async fn start(options: &Options) -> Self {
        if options.cluster {
            return Self::Three(Cluster::start(options.broker).await);
        }
        let broker = Broker::start(options.broker).await;
        let proxies = join_all((0..REPLICAS).map(|_| Proxy::to(broker.port()))).await;
        Self::One(Box::new(broker), proxies)
    }

    /// For a replica, or for the publisher.
    pub fn url_for(&self, replica: Option<usize>) -> String {
        match (self, replica) {
            (Self::One(broker, proxies), Some(replica)) => broker.url_via(proxies[replica].port),
            (Self::One(broker, _), None) => broker.url(),
            (Self::Three(cluster), _) => cluster.url(),
        }
    }

    /// Breaks something for a while, and mends it.
    async fn inject(&mut self, replicas: Range<usize>, rng: &mut fastrand::Rng) {
        match self {
            Self::One(_, proxies) => {
                for proxy in &proxies[replicas] {
                    proxy.set(
                        rng.choice([Link::Cut, Link::BlackHole, Link::NoReplies])
                            .unwrap(),
                    );
                    sleep(ms(rng.u64(100..800))).await;
                    proxy.set(Link::Open);
                }
            }
            Self::Three(cluster) => {
                let restart = ClusterFault::PlannedRestart(rng.usize(..Cluster::NODES));
                let faults = [
                    ClusterFault::LeaderLost,
                    restart,
                    ClusterFault::WritesRefused,
                ];
                let fault = rng.choice(faults).unwrap();
                println!("{fault:?}");
                cluster
                    .inject(fault, async || sleep(ms(rng.u64(1000..5000))).await)
                    .await;
            }
        }
    }
}

/// Returns when each fault began and when its reach ended, and the largest worker's memory before each.
pub async fn inject_faults(
    servers: &mut Servers,
    replicas: &mut [Process],
    options: &Options,
) -> (Vec<(u64, u64)>, Vec<u64>) {
    let (mut rng, mut faults, mut memory) = (
        fastrand::Rng::with_seed(options.seed),
        Vec::new(),
        Vec::new(),
    );
    let mut clock = tokio::time::interval(Duration::from_secs_f64(options.spacing));
    clock.tick().await;
    for _ in 0..options.faults {
        clock.tick().await;
        memory.extend(replicas.iter().filter_map(Process::memory_kib).max());
        let began = unix_ms();
        // Only one replica of an ordered consumer is active, so its faults strike each in turn.
        let one = rng.usize(..REPLICAS);
        let struck = if options.ordered {
            0..REPLICAS
        } else {
            one..one + 1
        };
        match rng.u8(..10) {
            0..3 => {
                replicas[struck].iter_mut().for_each(Process::restart);
                faults.push((began, unix_ms()));
            }
            3..6 if options.ordered => {
                for replica in &mut replicas[struck] {
                    restart_cleanly(replica).await;
                }
                faults.push((began, unix_ms()));
            }
            _ => {
                servers.inject(struck, &mut rng).await;
                faults.push((began, unix_ms() + FAULT_REACH_MS));
            }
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

async fn restart_cleanly(replica: &mut Process) {
    if replica.exited().is_none() {
        replica.terminate();
        replica.wait().await;
    }
    replica.restart();
}

fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}
