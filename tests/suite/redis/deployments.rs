//! Passwords, TLS, Sentinel and Cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use clove_runtime::conformance::Suite;
use clove_runtime::redis::RedisPubSub;
use clove_runtime::{BrokerError, BrokerErrorKind, Error, State, Tls};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};

use super::{CHANNEL, pubsub_works, streams};

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_password_or_a_restricted_user() {
    let user =
        "user app on >p@ss/word ~shop:* ~{shop:* resetchannels &shop:* +@all -@dangerous -@admin";
    let redis = Redis::with_config(&format!("requirepass hunter2\n{user}")).await;
    let url = |login: &str, rest: &str| redis.url().replace("://", &format!("://{login}")) + rest;
    for url in [
        url(":hunter2@", "/3?protocol=resp3"),
        url("app:p%40ss%2Fword@", ""),
    ] {
        works(
            &start(
                streams().prefix("shop:").connect(&url).await.unwrap(),
                &["jobs/parallel"],
            )
            .await,
            "work",
            0,
        )
        .await;
        pubsub_works(
            RedisPubSub::builder()
                .prefix("shop:")
                .connect(&url)
                .await
                .unwrap(),
        )
        .await;
    }
    for login in ["", ":wrong-secret@", "app:wrong/secret@"] {
        let error = streams()
            .connect(url(login, ""))
            .await
            .unwrap_err()
            .to_string();
        assert!(
            !error.contains("secret")
                && ["auth", "password"]
                    .iter()
                    .any(|it| error.to_lowercase().contains(it)),
            "{error}"
        );
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_failed_connect_tells_its_kind() {
    let redis = Redis::with_config("requirepass hunter2").await;
    let mut stopped = Redis::start().await;
    stopped.process.kill();
    let silent = Proxy::to(redis.port).await;
    silent.set(Link::BlackHole);
    let kind = |error: Error| error.find::<BrokerError>().map(BrokerError::kind);
    for (url, timeout, expected) in [
        (
            redis.url().replace("redis:", "http:"),
            20_000,
            BrokerErrorKind::Invalid,
        ),
        (redis.url(), 0, BrokerErrorKind::Invalid),
        (stopped.url(), 20_000, BrokerErrorKind::NotSent),
        (redis.url(), 20_000, BrokerErrorKind::Refused),
        (
            redis.url().replace("://", "://:wrong@"),
            20_000,
            BrokerErrorKind::Refused,
        ),
        (
            format!("redis://127.0.0.1:{}", silent.port),
            200,
            BrokerErrorKind::Unknown,
        ),
    ] {
        let error = streams()
            .command_timeout(ms(timeout))
            .connect(&url)
            .await
            .unwrap_err();
        assert_eq!(kind(error), Some(expected), "{url}");
        let pubsub = RedisPubSub::builder().command_timeout(ms(timeout));
        assert_eq!(
            kind(pubsub.connect(&url).await.unwrap_err()),
            Some(expected),
            "{url}"
        );
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn credentials_that_rotate() {
    let redis = Redis::start().await;
    let generation = Arc::new(AtomicU32::new(0));
    let rotate = async || {
        let n = generation.load(Ordering::Relaxed) + 1;
        redis
            .call::<()>(&format!("ACL SETUSER app{n} on >token{n} ~* &* +@all"))
            .await;
        generation.store(n, Ordering::Relaxed);
    };
    let current = Arc::clone(&generation);
    let fetch = move || {
        let n = current.load(Ordering::Relaxed);
        async move { Ok((format!("app{n}"), format!("token{n}"))) }
    };
    rotate().await;
    let url = redis.url().replace("://", "://nobody:stale@");
    let bus = streams()
        .credentials(fetch.clone())
        .connect(&url)
        .await
        .unwrap();
    let app = start(bus, &["jobs/parallel"]).await;
    works(&app, "work", 0).await;

    // Deleting a user closes its connections, and new ones get the new login.
    rotate().await;
    redis.call::<()>("ACL DELUSER app1").await;
    works(&app, "work", 10).await;
    app.shutdown().await;

    // An open connection logs in again.
    let bus = RedisPubSub::builder()
        .credentials(fetch)
        .connect(&url)
        .await
        .unwrap();
    rotate().await;
    tokio::time::pause();
    tokio::time::advance(ms(61_000)).await;
    tokio::time::resume();
    eventually("a new login", async || {
        redis
            .call::<String>("CLIENT LIST")
            .await
            .contains("user=app3")
    })
    .await;
    pubsub_works(bus).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_applications_own_client() {
    let redis = Redis::start().await;
    let client = redis::Client::open(redis.url()).unwrap();
    works(
        &start(
            streams().connect_with(client.clone()).await.unwrap(),
            &["jobs/parallel"],
        )
        .await,
        "work",
        0,
    )
    .await;
    pubsub_works(RedisPubSub::builder().connect_with(client).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn tls_with_a_private_authority() {
    let (certificates, port) = (Certificates::new(), free_port());
    let [ca, certificate, key] = certificates.paths();
    let config = format!(
        "tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {certificate}\ntls-key-file {key}"
    );
    let (_redis, url) = (
        Redis::with_config(&config).await,
        format!("rediss://localhost:{port}"),
    );
    let tls = Tls::default()
        .root_certificate(&*certificates.ca)
        .client_certificate(&*certificates.certificate, &*certificates.key);

    works(
        &start(
            streams().tls(tls.clone()).connect(&url).await.unwrap(),
            &["jobs/parallel"],
        )
        .await,
        "work",
        0,
    )
    .await;
    pubsub_works(
        RedisPubSub::builder()
            .tls(tls.clone())
            .connect(&url)
            .await
            .unwrap(),
    )
    .await;
    assert_contains!(streams().connect(&url).await.unwrap_err(), "certificate");
    assert_contains!(
        streams()
            .tls(tls)
            .connect(url.replace("rediss", "redis"))
            .await
            .unwrap_err(),
        "rediss"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_sentinel_failover() {
    let login = "requirepass hunter2\nmasterauth hunter2";
    let mut primary = Redis::with_config(login).await;
    let _replica =
        Redis::with_config(&format!("{login}\nreplicaof 127.0.0.1 {}", primary.port)).await;
    let outside = redis::Client::open(primary.url().replace("://", "://:hunter2@")).unwrap();
    let mut outside = outside.get_multiplexed_async_connection().await.unwrap();
    let mut is_replicated = async || {
        redis::cmd("WAIT")
            .arg(1)
            .arg(100)
            .query_async(&mut outside)
            .await
            == Ok(1)
    };
    eventually("the replica", &mut is_replicated).await;
    let watch = "sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000\nsentinel auth-pass main hunter2";
    let sentinel = Redis::sentinel(&format!(
        "sentinel monitor main 127.0.0.1 {} 1\n{watch}",
        primary.port
    ))
    .await;
    eventually("Sentinel to see the replica", async || {
        !sentinel
            .call::<Vec<redis::Value>>("SENTINEL REPLICAS main")
            .await
            .is_empty()
    })
    .await;

    let url = format!(
        "redis+sentinel://:hunter2@127.0.0.1:{},127.0.0.1:{}/main",
        primary.port, sentinel.port
    );
    let app = start(streams().connect(&url).await.unwrap(), &["jobs/parallel"]).await;
    works(&app, "work", 0).await;
    eventually("the replica", &mut is_replicated).await;
    primary.process.kill();
    wait_for_state(&app, State::Reconnecting).await;
    wait_for_state(&app, State::Consuming).await;
    works(&app, "work", 10).await;
    pubsub_works(RedisPubSub::connect(&url).await.unwrap()).await;
    assert_contains!(
        streams().connect(sentinel.url()).await.unwrap_err(),
        "redis+sentinel://"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_demoted_primary_is_left_when_it_can_be_written_again() {
    let (redis, other) = (Redis::start().await, Redis::start().await);
    let app = start(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/parallel"],
    )
    .await;
    redis
        .call::<()>(&format!("REPLICAOF 127.0.0.1 {}", other.port))
        .await;
    wait_for_state(&app, State::Reconnecting).await;
    assert!(
        !app.ctx()
            .bus
            .events
            .publish("work", &0)
            .await
            .unwrap_err()
            .is_outcome_unknown()
    );
    redis.call::<()>("REPLICAOF NO ONE").await;
    works(&app, "work", 0).await;
}

async fn cluster(replicas: usize) -> Vec<Redis> {
    let mut nodes = Vec::new();
    for index in 0..3 + replicas {
        let node = Redis::with_config("cluster-enabled yes\ncluster-node-timeout 1500").await;
        node.call::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1))
            .await;
        if index < 3 {
            let slots: Vec<_> = (index * 16384 / 3..(index + 1) * 16384 / 3).collect();
            node.send::<()>(redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots))
                .await
                .unwrap();
        }
        nodes.push(node);
        nodes[0]
            .call::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[index].port))
            .await;
    }
    for node in &nodes {
        eventually("the cluster", async || {
            node.call::<String>("CLUSTER INFO")
                .await
                .contains("cluster_state:ok")
        })
        .await;
    }
    nodes
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_cluster_conforms_and_keeps_names_with_braces_apart() {
    let nodes = cluster(0).await;
    Suite::new(|| {
        streams()
            .command_timeout(ms(20_000))
            .connect(nodes[1].url())
    })
    .run()
    .await
    .unwrap();
    pubsub_works(RedisPubSub::connect(nodes[2].url()).await.unwrap()).await;

    let own = redis::cluster::ClusterClient::new([nodes[0].url()]).unwrap();
    let app = start(
        streams().connect_with(own).await.unwrap(),
        &["jobs/braces_a", "jobs/braces_b"],
    )
    .await;
    works(&app, "{t}.a", 0).await;
    works(&app, "a}b", 10).await;
    assert!(
        app.ctx()
            .journal
            .runs()
            .iter()
            .all(|run| (run.n < 10) == (run.message.channel() == "{t}.a"))
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_cluster_is_refused_if_any_node_can_evict_streams() {
    let nodes = cluster(0).await;
    nodes[2].call::<()>("CONFIG SET maxmemory 100mb").await;
    nodes[2]
        .call::<()>("CONFIG SET maxmemory-policy allkeys-random")
        .await;
    assert_contains!(
        streams().connect(nodes[0].url()).await.unwrap_err(),
        "allkeys-random"
    );
    let own = redis::cluster::ClusterClient::new([nodes[0].url()]).unwrap();
    assert_contains!(
        streams().connect_with(own).await.unwrap_err(),
        "allkeys-random"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_slot_moves_under_load() {
    let nodes = cluster(0).await;
    let app = start(
        streams().connect(nodes[2].url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    let (from, to, slot) = (&nodes[0], &nodes[1], 4403);
    let (from_id, to_id): (String, String) = (
        from.call("CLUSTER MYID").await,
        to.call("CLUSTER MYID").await,
    );
    let moving = async {
        app.ctx().journal.wait_for_runs(50).await;
        to.call::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"))
            .await;
        from.call::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"))
            .await;
        while let Some(key) = from
            .call::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))
            .await
            .pop()
        {
            from.call::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port))
                .await;
            tokio::time::sleep(ms(200)).await;
        }
        for node in [to, from, &nodes[2]] {
            node.call::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"))
                .await;
        }
    };
    let publishing = async {
        for n in 0..400 {
            publish(&app, CHANNEL, [Job::new(n).failing(n % 2)]).await;
            tokio::time::sleep(ms(2)).await;
        }
    };
    tokio::join!(moving, publishing);
    for n in 0..400 {
        app.ctx().journal.wait_for_success(n).await;
    }
    assert_eq!(to.len(CHANNEL).await, 400);
    works(&app, CHANNEL, 1000).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_cluster_fails_over_from_the_node_in_the_url() {
    let mut nodes = cluster(1).await;
    let replicate = format!(
        "CLUSTER REPLICATE {}",
        nodes[0].call::<String>("CLUSTER MYID").await
    );
    eventually("a replica", async || {
        nodes[3].try_call::<()>(&replicate).await.is_ok()
    })
    .await;
    let app = start(
        streams().connect(nodes[0].url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    works(&app, CHANNEL, 0).await;
    for node in &nodes {
        eventually("the replica to be known", async || {
            node.call::<String>("CLUSTER NODES").await.contains("slave")
        })
        .await;
    }
    eventually("replication", async || {
        nodes[3]
            .call::<String>("INFO replication")
            .await
            .contains("link_status:up")
    })
    .await;
    nodes[0].process.kill();
    wait_for_state(&app, State::Reconnecting).await;
    wait_for_state(&app, State::Consuming).await;
    works(&app, CHANNEL, 10).await;
}
