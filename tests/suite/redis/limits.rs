//! Servers that are set up in a way that could lose messages or stop a consumer.

use clove_runtime::redis::{RedisPubSub, RedisStreams};
use clove_runtime::{Bus, Tls};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};

use super::{CHANNEL, start_on, streams};

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_server_that_can_evict_streams_is_refused() {
    let redis = Redis::with_config("maxmemory 100mb\nmaxmemory-policy allkeys-lru").await;
    let error = streams().connect(redis.url()).await.unwrap_err();
    assert_contains!(error, "allkeys-lru", "noeviction", "allow_eviction");
    streams()
        .allow_eviction()
        .connect(redis.url())
        .await
        .unwrap();
    RedisPubSub::connect(redis.url()).await.unwrap();

    for harmless in [
        ["CONFIG SET maxmemory-policy volatile-lru", "PING"],
        [
            "CONFIG SET maxmemory-policy allkeys-lfu",
            "CONFIG SET maxmemory 0",
        ],
        ["CONFIG SET maxmemory 100mb", "ACL SETUSER default -info"],
    ] {
        for command in harmless {
            redis.call::<()>(command).await;
        }
        streams().connect(redis.url()).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn too_few_connections_fail_the_boot() {
    let redis = Redis::with_config("maxclients 4").await;
    let consumers = [
        "jobs/billing",
        "jobs/email",
        "jobs/parallel",
        "jobs/wide",
        "jobs/delayed",
    ];
    let streams = streams().connect(redis.url()).await.unwrap().boxed();
    let pubsub = RedisPubSub::connect(redis.url()).await.unwrap().boxed();
    let without_retries = ["jobs/email", "jobs/star", "jobs/spaced", "jobs/exact"];
    for (bus, consumers) in [(streams, &consumers[..]), (pubsub, &without_retries[..])] {
        let error = build(bus, consumers)
            .start()
            .await
            .expect_err("the boot should fail");
        assert_contains!(error, "maxclients", "one for each subscription");
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_sharding_proxy_gets_dead_letters_and_redrives_in_steps() {
    let redis = Redis::with_config("cluster-enabled yes\nrename-command HELLO \"\"").await;
    redis.own_every_slot().await;
    let app = start_on(&redis, streams(), &["jobs/billing"]).await;
    works(&app, CHANNEL, 0).await;

    let operator = producer(
        streams().connect(redis.url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    operator.dead_letters().redrive().await.unwrap();
    app.ctx().journal.wait_for_runs(5).await;
    wait_until_settled(&app).await;
    assert_eq!(wait_for_dead(&app, 1).await.len(), 1);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn replicas_with_one_host_name_and_process_id_get_different_names() {
    const REPLICAS: &str = "CLOVE_TEST_REDIS_URL";
    if let Ok(url) = std::env::var(REPLICAS) {
        let app = start(RedisStreams::connect(url).await.unwrap(), &["jobs/email"]).await;
        app.ctx().journal.pause(true);
        publish(&app, CHANNEL, [Job::new(1)]).await;
        app.ctx().journal.wait_for_runs(1).await;
        std::process::exit(0);
    }
    let redis = Redis::start().await;
    let mut names = Vec::new();
    for _ in 0..2 {
        let id = super::run_this_test_alone(REPLICAS, &redis.url()).await;
        let (name, _) = redis.pending(CHANNEL, "email").await.pop().unwrap();
        names.push(name.replacen(&format!("-{id}"), "-1", 1));
    }
    assert_ne!(names[0], names[1]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn certificates_are_refused_for_the_applications_own_client() {
    let redis = Redis::start().await;
    let client = || redis::Client::open(redis.url()).unwrap();
    let error = streams()
        .tls(Tls::default())
        .connect_with(client())
        .await
        .unwrap_err();
    assert_contains!(error, "connect_with");
    let pubsub = RedisPubSub::builder().tls(Tls::default());
    assert_contains!(
        pubsub.connect_with(client()).await.unwrap_err(),
        "connect_with"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_publish_that_runs_out_of_time_fails_alone() {
    let redis = Redis::start().await;
    let bus = streams()
        .command_timeout(ms(6000))
        .connect(redis.url())
        .await
        .unwrap();
    let app = producer(bus, &["jobs/email"]).await;
    publish(&app, CHANNEL, [Job::new(0)]).await;
    let publish_at = async |milliseconds| {
        tokio::time::sleep(ms(milliseconds)).await;
        app.ctx().bus.events.publish(CHANNEL, &Job::new(1)).await
    };
    // Three publishes take every place in flight, so the next two wait and leave in one batch.
    redis.call::<()>("CLIENT PAUSE 60000 WRITE").await;
    let early = async {
        let results = tokio::join!(
            publish_at(0),
            publish_at(50),
            publish_at(100),
            publish_at(600)
        );
        redis.call::<()>("CLIENT UNPAUSE").await;
        results.3
    };
    let (early, late) = tokio::join!(early, publish_at(5500));
    assert!(early.is_err());
    late.unwrap();
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_password_that_stops_working_does_not_flood_the_log() {
    let (logs, redis) = (Logs::capture(), Redis::start().await);
    redis.call::<()>("ACL SETUSER app on >right ~* +@all").await;
    let url = redis.url().replace("://", "://app:right@");
    let app = start(streams().connect(url).await.unwrap(), &["jobs/billing"]).await;
    redis.call::<()>("ACL SETUSER app resetpass >other").await;
    redis.call::<()>("CLIENT KILL USER app").await;
    let began = std::time::Instant::now();
    for _ in 0..2 {
        let job = Job::new(1);
        let ctx = app.ctx();
        let publishes = (0..100).map(|_| ctx.bus.events.publish(CHANNEL, &job).into_future());
        assert!(
            futures_util::future::join_all(publishes)
                .await
                .iter()
                .all(Result::is_err)
        );
    }
    let lines = logs.lines_with("WARN").len() as u64;
    assert!(
        (1..=22 + began.elapsed().as_secs()).contains(&lines),
        "{lines} lines"
    );
}
