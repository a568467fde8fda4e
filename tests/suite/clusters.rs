//! Three nodes, and what happens to each of them in the field, under load.

use clove_runtime::{App, State};
use clove_tests::support::*;
use clove_tests::{Ctx, Job};

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn nats_rides_out_every_fault() {
    ride_out_every_fault(Cluster::start(Kind::Nats).await).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn rabbit_rides_out_every_fault() {
    ride_out_every_fault(Cluster::start(Kind::Rabbit).await).await;
}

fn job(n: u32) -> Job {
    match n % 5 {
        0 => Job::new(n).rejecting(),
        1 => Job::new(n).failing(1),
        _ => Job::new(n),
    }
}

/// Publishes until it is cancelled, and notes each job that the broker confirmed.
async fn keep_publishing(app: &App<Ctx>, next: &mut u32, confirmed: &mut Vec<u32>) {
    loop {
        *next += 1;
        if app
            .ctx()
            .bus
            .events
            .publish("work", &job(*next))
            .await
            .is_ok()
        {
            confirmed.push(*next);
        }
        tokio::time::sleep(ms(10)).await;
    }
}

async fn ride_out_every_fault(mut cluster: Cluster) {
    Logs::capture();
    let tuning = Tuning {
        lease_ms: 3000,
        timeout_ms: 10_000,
        max_deliveries: 20,
    };
    let app = start(
        tuning.connect(&cluster.url()).await.unwrap(),
        &["jobs/parallel"],
    )
    .await;
    let journal = &app.ctx().journal;
    let mut next = 0;
    let mut confirmed = Vec::new();

    let restarts = (0..Cluster::NODES).map(ClusterFault::PlannedRestart);
    for fault in restarts.chain([ClusterFault::LeaderLost, ClusterFault::WritesRefused]) {
        let handles_more = async || {
            let before = journal.succeeded().len();
            let what = format!("more successes around {fault:?}");
            eventually(&what, async || journal.succeeded().len() > before + 20).await;
        };
        let meanwhile = async || match fault {
            ClusterFault::WritesRefused => tokio::time::sleep(ms(3000)).await,
            _ => handles_more().await,
        };
        let faulting = async {
            cluster.inject(fault, meanwhile).await;
            handles_more().await;
        };
        tokio::select! {
            () = faulting => {}
            () = keep_publishing(&app, &mut next, &mut confirmed) => {}
        }
    }

    let mut missing = confirmed;
    eventually("every confirmed job to be handled or dead", async || {
        let Ok(letters) = app.dead_letters().list().await else {
            return false;
        };
        let dead: Vec<_> = letters
            .iter()
            .map(|it| it.payload["n"].as_u64().unwrap())
            .collect();
        assert!(
            dead.iter().all(|n| n % 5 == 0),
            "a good job is dead: {letters:?}"
        );
        let succeeded = journal.succeeded();
        missing.retain(|&n| !succeeded.contains(&n) && !dead.contains(&n.into()));
        tokio::time::sleep(ms(500)).await;
        missing.is_empty()
    })
    .await;
    wait_for_state(&app, State::Consuming).await;
}
