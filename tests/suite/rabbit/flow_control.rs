//! Pauses, order by key and delayed publishes, where RabbitMQ differs from other brokers.

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn without_declaring_only_a_pause_needs_its_exchange() {
    let rabbit = Rabbit::with_config("").await;
    let plain = plain_client(&rabbit).await;
    start(patient(&rabbit).await, &["jobs/parallel"])
        .await
        .shutdown()
        .await;
    let strict = async || {
        let bus = Tuning::patient()
            .rabbit()
            .declare(false)
            .connect(rabbit.url())
            .await
            .unwrap();
        start(bus, &["jobs/parallel"]).await
    };
    let app = strict().await;
    app.pause("jobs/parallel").await.unwrap();
    wait_for_state(&app, State::Paused).await;
    app.resume("jobs/parallel").await.unwrap();
    wait_for_state(&app, State::Consuming).await;
    app.shutdown().await;

    plain
        .exchange_delete("clove:parallel:work:running".into(), Default::default())
        .await
        .unwrap();
    let app = strict().await;
    works(&app, "work", 0).await;
    assert_contains!(
        app.pause("jobs/parallel").await.unwrap_err(),
        "clove:parallel:work:running"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_delayed_publish_reaches_plain_clients_when_due_or_is_kept() {
    let rabbit = Rabbit::with_config("").await;
    let plain = plain_client(&rabbit).await;
    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    queue(&plain, "outside").await;
    let (options, arguments) = Default::default();
    plain
        .queue_bind(
            "outside".into(),
            "clove".into(),
            "news".into(),
            options,
            arguments,
        )
        .await
        .unwrap();

    let began = tokio::time::Instant::now();
    for channel in ["news", "nobody"] {
        app.ctx()
            .bus
            .events
            .publish(channel, &1)
            .delay(ms(2000))
            .await
            .unwrap();
    }
    assert_eq!(take(&plain, "outside").await.routing_key.as_str(), "news");
    assert!(began.elapsed() >= ms(2000));
    assert_eq!(
        take(&plain, "clove.unrouted").await.routing_key.as_str(),
        "nobody"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn health_says_when_a_blocked_key_has_filled_the_prefetch() {
    let rabbit = Rabbit::with_config("").await;
    let app = start(patient(&rabbit).await, &["jobs/ordered"]).await;
    publish(
        &app,
        "accounts",
        [Job {
            defer_ms: Some(3_600_000),
            ..Job::new(0)
        }],
    )
    .await;
    publish_all(&app, "accounts", (1..1100).map(Job::new)).await;
    wait_for_detail(&app, "1024 messages are held back").await;
    assert_eq!(app.ctx().journal.started(), [0]);
}
