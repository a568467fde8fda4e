//! Planned failovers, and a Sentinel deployment with parts missing.

use std::cell::Cell;

use clove_runtime::redis::RedisPubSub;
use clove_runtime::{App, Bus};
use clove_tests::support::*;
use clove_tests::{Ctx, Job};
use redis::sentinel::{SentinelClient, SentinelServerType};

use super::{CHANNEL, streams};

struct Deployment {
    primary: Redis,
    replica: Redis,
    sentinels: [Redis; 2],
}

impl Deployment {
    /// `config` is for the primary and the replica.
    async fn start(config: &str) -> Self {
        let primary = Redis::with_config(config).await;
        let replica =
            Redis::with_config(&format!("{config}\nreplicaof 127.0.0.1 {}", primary.port)).await;
        eventually("replication", async || {
            replica
                .call::<String>("INFO replication")
                .await
                .contains("link_status:up")
        })
        .await;
        let watch = format!("sentinel monitor main 127.0.0.1 {} 2", primary.port);
        let sentinels = [Redis::sentinel(&watch).await, Redis::sentinel(&watch).await];
        for sentinel in &sentinels {
            for list in ["SENTINEL REPLICAS main", "SENTINEL SENTINELS main"] {
                eventually(list, async || {
                    !sentinel.call::<Vec<redis::Value>>(list).await.is_empty()
                })
                .await;
            }
        }
        Self {
            primary,
            replica,
            sentinels,
        }
    }

    /// It names only the Sentinel that does not lead the failover.
    fn url(&self, login: &str) -> String {
        format!(
            "redis+sentinel://{login}127.0.0.1:{}/main",
            self.sentinels[0].port
        )
    }

    async fn begin_failover(&self) {
        eventually("a failover", async || {
            self.sentinels[1]
                .try_call::<()>("SENTINEL FAILOVER main")
                .await
                .is_ok()
        })
        .await;
    }

    async fn fails_over_losing_nothing(&self, app: &App<Ctx>) {
        let is_over = Cell::new(false);
        let publishing = async {
            let mut confirmed = Vec::new();
            for n in (0..).take_while(|_| !is_over.get()) {
                if app
                    .ctx()
                    .bus
                    .events
                    .publish(CHANNEL, &Job::new(n))
                    .await
                    .is_ok()
                {
                    confirmed.push(n);
                }
                tokio::time::sleep(ms(10)).await;
            }
            confirmed
        };
        let failing_over = async {
            app.ctx().journal.wait_for_runs(20).await;
            self.begin_failover().await;
            eventually("the promotion", async || {
                let info = self.replica.try_call::<String>("INFO replication").await;
                info.is_ok_and(|info| info.contains("role:master"))
            })
            .await;
            let length = async || {
                self.replica
                    .try_call("XLEN orders.created")
                    .await
                    .unwrap_or(0)
            };
            let inherited = self.replica.len(CHANNEL).await;
            eventually("publishes to move", async || {
                length().await > inherited + 20
            })
            .await;
            is_over.set(true);
        };
        let (confirmed, ()) = tokio::join!(publishing, failing_over);

        let entries = self.replica.entries(CHANNEL).await;
        let number = |entry: &Entry| serde_json::from_str::<Job>(entry.get("d")).unwrap().n;
        let stored: Vec<_> = entries.iter().map(number).collect();
        let lost = confirmed.iter().filter(|n| !stored.contains(n)).count();
        assert_eq!(lost, 0, "of {}", confirmed.len());
        for n in confirmed {
            app.ctx().journal.wait_for_success(n).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_planned_failover_loses_nothing() {
    let deployment = Deployment::start("").await;
    let app = start(
        streams().connect(deployment.url("")).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    deployment.fails_over_losing_nothing(&app).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_planned_failover_loses_nothing_with_the_applications_own_client() {
    let deployment = Deployment::start("").await;
    let sentinels = vec![deployment.sentinels[0].url()];
    let client = SentinelClient::build(sentinels, "main", None, SentinelServerType::Master);
    let bus = streams().connect_with(client.unwrap()).await.unwrap();
    deployment
        .fails_over_losing_nothing(&start(bus, &["jobs/billing"]).await)
        .await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn publishing_goes_on_without_the_replica_and_without_the_sentinels() {
    let deployment = Deployment::start("").await;
    let bus = streams()
        .command_timeout(ms(20_000))
        .connect(deployment.url(""))
        .await
        .unwrap();
    let app = producer(bus, &["jobs/billing"]).await;
    for server in [
        &deployment.replica,
        &deployment.sentinels[1],
        &deployment.sentinels[0],
    ] {
        server.process.freeze().await;
        publish(&app, CHANNEL, (0..100).map(Job::new)).await;
    }
    assert_eq!(deployment.primary.len(CHANNEL).await, 300);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_documented_permissions_are_enough() {
    let docs = std::fs::read_to_string(repository().join("docs/redis.md")).unwrap();
    let users = docs.lines().filter(|line| line.starts_with("user shop "));
    let user = users.collect::<Vec<_>>().join("\n");
    let deployment = Deployment::start(&user).await;
    let url = deployment.url("shop:secret@");
    let bus = streams().prefix("shop:").connect(&url).await.unwrap();
    let app = start(bus, &["jobs/parallel"]).await;
    works(&app, "work", 0).await;
    app.dead_letters().redrive().await.unwrap();
    app.ctx().journal.wait_for_runs(5).await;
    wait_for_dead(&app, 1).await;
    app.dead_letters().purge().await.unwrap();
    app.status().await.unwrap();
    app.shutdown().await;

    let bus = RedisPubSub::builder()
        .prefix("shop:")
        .connect(&url)
        .await
        .unwrap()
        .boxed();
    super::pubsub_works(bus).await;
    // The client library names itself when it connects, and ignores a refusal.
    let refusals = format!(
        "{:?}",
        deployment
            .primary
            .call::<Vec<redis::Value>>("ACL LOG")
            .await
    );
    let refused = refusals.matches("\"object\"").count();
    assert_eq!(
        refused,
        refusals.matches("\"client|setinfo\"").count(),
        "{refusals}"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_sentinels_password_may_have_what_a_query_may_have() {
    let primary = Redis::start().await;
    let watch = format!("sentinel monitor main 127.0.0.1 {} 1", primary.port);
    let sentinel = Redis::sentinel(&watch).await;
    sentinel.call::<()>("ACL SETUSER default >a/b?c+d=").await;
    let url = format!("redis+sentinel://127.0.0.1:{}/main", sentinel.port);
    assert!(streams().connect(&url).await.is_err());
    streams()
        .connect(format!("{url}?sentinel_password=a/b?c+d="))
        .await
        .unwrap();
}
