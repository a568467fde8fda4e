//! Three nodes.

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_host_list_outlives_a_node_and_health_shows_a_lost_majority() {
    let mut cluster = RabbitCluster::start().await;
    let survivor = &cluster.nodes[1];
    let watching = RabbitMq::connect(survivor.url()).await.unwrap();
    let watching = start(watching, &["jobs/email"]).await;
    assert_eq!(cluster.leader().await, 1);

    // The first host of the list is down, and queues that are declared now still get three members.
    cluster.stop(0).await;
    let app = start(
        RabbitMq::connect(cluster.url()).await.unwrap(),
        &["jobs/parallel"],
    )
    .await;
    works(&app, "work", 0).await;
    let members = cluster.nodes[1]
        .ctl(&["list_queues", "name", "members"])
        .await;
    for queue in members
        .lines()
        .filter(|line| line.starts_with("clove:parallel"))
    {
        assert_eq!(queue.matches("@localhost").count(), 3, "{queue}");
    }
    app.shutdown().await;

    cluster.kill(2);
    wait_for_state(&watching, State::Reconnecting).await;
    cluster.revive(2).await;
    wait_for_state(&watching, State::Consuming).await;
    cluster.refuse_writes(true).await;
    wait_for_detail(&watching, "short of memory or disk").await;
}
