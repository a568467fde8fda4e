//! Streams and consumers that an operator has set up.

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn stream_settings_that_lose_messages_fail_the_boot_by_name() {
    let (nats, plain) = server().await;
    let hour = 3_600_000_000_000_u64;
    let mut cases = vec![
        ("THEIRS", "tree", json!({"max_msgs": 10}), "`discard: old`"),
        (
            "THEIRS",
            "tree",
            json!({"max_bytes": 1 << 20}),
            "`max_bytes`",
        ),
        (
            "THEIRS",
            "tree",
            json!({"max_msgs_per_subject": 1, "discard": "new"}),
            "`max_msgs_per_subject`",
        ),
        (
            "THEIRS",
            "tree",
            json!({"storage": "memory"}),
            "`storage: memory`",
        ),
        (
            "CLOVE-RETRY",
            "_CLOVE.retry.>",
            json!({"max_age": hour}),
            "`max_age`",
        ),
        (
            "CLOVE-DEAD",
            "_CLOVE.dead.>",
            json!({"retention": "interest"}),
            "`retention: interest`",
        ),
        (
            "CLOVE-BODIES",
            "_CLOVE.bodies.>",
            json!({"max_msgs": 10}),
            "`max_msgs`",
        ),
    ];
    if plain.is_server_compatible(2, 10, 0) {
        let limits = json!({"consumer_limits": {"inactive_threshold": hour}});
        cases.push(("THEIRS", "tree", limits, "`inactive_threshold`"));
    }
    for (stream, subject, settings, name) in cases {
        create_stream(
            &plain,
            stream,
            changed(settings, json!({"subjects": [subject]})),
        )
        .await;
        assert_contains!(
            boot_error(bus(&nats).await, "jobs/tree").await,
            stream,
            name
        );
        check_finds(&nats.url(), "jobs/tree", name);
        let willing = JetStream::builder()
            .allow_message_loss()
            .connect(nats.url())
            .await
            .unwrap();
        start(willing, &["jobs/tree"]).await.shutdown().await;
        for stream in api(&plain, "STREAM.NAMES", Value::Null).await["streams"]
            .as_array()
            .unwrap()
        {
            api(
                &plain,
                &format!("STREAM.DELETE.{}", stream.as_str().unwrap()),
                Value::Null,
            )
            .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_limit_that_comes_to_drop_dead_letters_shows_in_health() {
    let (nats, plain) = server().await;
    let app = start(bus(&nats).await, &["jobs/tree"]).await;
    update_stream(
        &plain,
        "CLOVE-DEAD",
        json!({"discard": "old", "max_msgs": 5}),
    )
    .await;
    wait_for_detail(&app, "`discard: old`").await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn consumer_settings_that_lose_messages_fail_the_boot_by_name() {
    let (nats, plain) = server().await;
    start(bus(&nats).await, &["jobs/billing"])
        .await
        .shutdown()
        .await;
    let delayed = format!("{BILLING}_delayed");
    let delayed_filter = format!("_CLOVE.retry.{delayed}");
    for (stream, name, filter, setting, value) in [
        (
            "CLOVE_orders",
            BILLING,
            "orders.created",
            "headers_only",
            json!(true),
        ),
        (
            "CLOVE_orders",
            BILLING,
            "orders.created",
            "inactive_threshold",
            json!(3_600_000_000_000_u64),
        ),
        (
            "CLOVE-RETRY",
            &delayed,
            &delayed_filter,
            "max_ack_pending",
            json!(1000),
        ),
    ] {
        let delete = format!("CONSUMER.DELETE.{stream}.{name}");
        api(&plain, &delete, Value::Null).await;
        create_consumer(&plain, stream, name, filter, json!({setting: value})).await;
        assert_contains!(
            boot_error(bus(&nats).await, "jobs/billing").await,
            name,
            setting
        );
        check_finds(&nats.url(), "jobs/billing", setting);
        api(&plain, &delete, Value::Null).await;
        create_consumer(&plain, stream, name, filter, json!({})).await;
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_consumers_limits_on_pulls_are_obeyed() {
    let (nats, plain) = server().await;
    create_stream(&plain, "THEIRS", json!({"subjects": ["orders.>"]})).await;
    let limits = json!({"max_batch": 2, "max_expires": 500_000_000, "max_bytes": 2 << 20});
    create_consumer(&plain, "THEIRS", BILLING, "orders.created", limits).await;
    let logs = Logs::capture();
    publish(
        &producer(bus(&nats).await, &["jobs/billing"]).await,
        "orders.created",
        (0..200).map(Job::new),
    )
    .await;
    start(bus(&nats).await, &["jobs/billing"])
        .await
        .ctx()
        .journal
        .wait_for_runs(200)
        .await;
    assert_eq!(logs.lines_with("reconnecting"), [""; 0]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_work_queue_serves_one_subscription_and_says_so_to_a_second() {
    let (nats, plain) = server().await;
    create_stream(
        &plain,
        "THEIRS",
        json!({"subjects": ["orders.>"], "retention": "workqueue"}),
    )
    .await;
    works(
        &start(bus(&nats).await, &["jobs/billing"]).await,
        "orders.created",
        0,
    )
    .await;
    assert_contains!(
        boot_error(bus(&nats).await, "jobs/email").await,
        "`retention: limits`"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_pattern_is_refused_on_a_stream_that_has_only_part_of_it() {
    let (nats, plain) = server().await;
    create_stream(&plain, "THEIRS", json!({"subjects": ["orders.paid"]})).await;
    assert_contains!(
        boot_error(bus(&nats).await, "jobs/tail").await,
        "THEIRS",
        "only part"
    );
    check_finds(&nats.url(), "jobs/tail", "only part");
    works(
        &start(bus(&nats).await, &["jobs/billing"]).await,
        "orders.created",
        0,
    )
    .await;
}
