//! Three servers.

use clove_runtime::App;
use clove_tests::Ctx;
use futures_util::StreamExt;
use futures_util::future::join_all;

use super::*;

const STREAMS: [&str; 4] = ["CLOVE_orders", "CLOVE-RETRY", "CLOVE-DEAD", "CLOVE-BODIES"];

async fn cluster() -> (NatsCluster, Client) {
    let cluster = NatsCluster::start().await;
    let client = async_nats::connect(cluster.url().split(',').collect::<Vec<_>>())
        .await
        .unwrap();
    (cluster, client)
}

async fn billing(cluster: &NatsCluster, replicas: Option<u8>) -> App<Ctx> {
    let mut builder = JetStream::builder().command_timeout(ms(10_000));
    if let Some(replicas) = replicas {
        builder = builder.replicas(replicas);
    }
    start(
        builder.connect(cluster.url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await
}

async fn copies(plain: &Client) -> Vec<Value> {
    let infos = join_all(STREAMS.map(|stream| stream_info(plain, stream))).await;
    infos
        .iter()
        .map(|info| info["config"]["num_replicas"].clone())
        .collect()
}

/// From 2.10 on, a cluster remembers the id of a write that it has refused.
#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_refused_copy_or_redrive_is_not_taken_for_a_stored_one() {
    let (mut cluster, plain) = cluster().await;
    let app = billing(&cluster, Some(3)).await;
    // Each stream has room for one message, and this takes it.
    plain
        .request("_CLOVE.retry.filler", "".into())
        .await
        .unwrap();
    publish(&app, "orders.created", [Job::new(0).rejecting()]).await;
    wait_for_dead(&app, 1).await;
    cluster.set_full(true).await;
    for _ in 0..2 {
        assert!(app.dead_letters().redrive().await.is_err());
    }

    let mut writes = plain.subscribe("_CLOVE.>").await.unwrap();
    publish(
        &app,
        "orders.created",
        [Job::new(1).rejecting(), Job::new(2).failing(1)],
    )
    .await;
    let mut tries = [0, 0];
    while tries.iter().any(|&count| count < 2) {
        let is_dead_letter = writes
            .next()
            .await
            .unwrap()
            .subject
            .starts_with("_CLOVE.dead");
        tries[usize::from(is_dead_letter)] += 1;
    }
    cluster.set_full(false).await;
    app.ctx().journal.wait_for_success(2).await;
    assert_eq!(wait_for_dead(&app, 2).await.len(), 2);
    assert_eq!(app.dead_letters().redrive().await.unwrap(), 2);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_default_is_three_copies_which_outlive_a_node_and_health_shows_a_lost_majority() {
    let (mut cluster, plain) = cluster().await;
    let app = billing(&cluster, None).await;
    assert_eq!(copies(&plain).await, [3; 4]);
    let leader = cluster.leader().await;
    cluster.stop(leader).await;
    works(&app, "orders.created", 0).await;
    cluster.kill((leader + 1) % 3);
    wait_for_state(&app, State::Reconnecting).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn streams_with_one_copy_get_more_and_keep_their_messages() {
    let (cluster, plain) = cluster().await;
    let app = billing(&cluster, Some(1)).await;
    works(&app, "orders.created", 0).await;
    app.shutdown().await;
    assert_eq!(copies(&plain).await, [1; 4]);
    plain
        .request("orders.created", r#"{"n":7}"#.into())
        .await
        .unwrap();

    let too_many = JetStream::builder()
        .replicas(5)
        .connect(cluster.url())
        .await
        .unwrap();
    assert_contains!(boot_error(too_many, "jobs/billing").await, "`replicas`");
    let app = billing(&cluster, None).await;
    assert_eq!(copies(&plain).await, [3; 4]);
    app.ctx().journal.wait_for_success(7).await;
    works(&app, "orders.created", 10).await;
    assert_eq!(app.dead_letters().count().await.unwrap(), 2);
    assert!(!app.ctx().journal.started().contains(&0));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_publish_waits_for_an_election() {
    let (mut cluster, plain) = cluster().await;
    create_stream(
        &plain,
        "WORK",
        json!({"subjects": ["work"], "num_replicas": 3}),
    )
    .await;
    let leader = stream_info(&plain, "WORK").await["cluster"]["leader"].take();
    let leader: usize = leader.as_str().unwrap()[1..].parse().unwrap();
    let survivor = cluster
        .url()
        .split(',')
        .nth((leader + 1) % 3)
        .unwrap()
        .to_owned();
    let app = producer(
        Tuning::patient().nats().connect(&survivor).await.unwrap(),
        &["jobs/wide"],
    )
    .await;
    publish(&app, "work", [Job::new(0)]).await;

    cluster.kill(leader);
    // A publish that reached the dead leader would have an unknown outcome.
    let plain = async_nats::connect(survivor).await.unwrap();
    eventually("the leader to be missed", async || {
        tokio::time::timeout(ms(200), plain.request("work", "{}".into()))
            .await
            .is_ok()
    })
    .await;
    publish(&app, "work", [Job::new(1)]).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_copy_has_an_id_only_where_the_servers_agree_on_repeats() {
    let (cluster, plain) = cluster().await;
    let app = billing(&cluster, None).await;
    publish(&app, "orders.created", [Job::new(0).rejecting()]).await;
    wait_for_dead(&app, 1).await;
    let config = json!({"stream_name": "CLOVE-DEAD", "config": {"durable_name": "look", "ack_policy": "explicit"}});
    api(&plain, "CONSUMER.DURABLE.CREATE.CLOVE-DEAD.look", config).await;
    let mut pulled = plain.subscribe("pulled").await.unwrap();
    plain
        .publish_with_reply(
            "$JS.API.CONSUMER.MSG.NEXT.CLOVE-DEAD.look",
            "pulled",
            "".into(),
        )
        .await
        .unwrap();
    let headers = pulled.next().await.unwrap().headers.unwrap();
    assert!(headers.get("x-clove-reason").is_some());
    assert_eq!(
        headers.get("Nats-Msg-Id").is_some(),
        plain.is_server_compatible(2, 10, 14)
    );
}
