//! Retries, when queues go missing or policies get in the way.

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn deleted_queues_are_made_again_and_no_copy_is_lost() {
    let rabbit = Rabbit::with_config("").await;
    let (app, plain) = (
        start(
            Tuning::default()
                .rabbit()
                .connect(rabbit.url())
                .await
                .unwrap(),
            &["jobs/parallel"],
        )
        .await,
        plain_client(&rabbit).await,
    );
    for (first, suffix) in [(0, ":dead.2"), (10, ":retry.2"), (20, "")] {
        let name = format!("clove:parallel:work{suffix}");
        plain
            .queue_delete(name.as_str().into(), QueueDeleteOptions::default())
            .await
            .unwrap();
        if suffix.is_empty() {
            eventually("the queue", async || {
                publish(&app, "work", [Job::new(99)]).await;
                app.ctx().journal.succeeded().contains(&99)
            })
            .await;
        }
        works(&app, "work", first).await;
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_subscription_that_refuses_its_retries_holds_up_no_other() {
    let rabbit = Rabbit::with_config("").await;
    let stuck = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    let delayed = |n| Job {
        retry_after: Some(3),
        ..Job::new(n).failing(1)
    };
    set_policy(
        &rabbit,
        "^clove:parallel:work:retry",
        r#"{"max-length":0,"overflow":"reject-publish"}"#,
    )
    .await;
    publish(&stuck, "work", (0..100).map(delayed)).await;
    stuck.ctx().journal.wait_for_runs(100).await;
    stuck.shutdown().await;

    // Its retries wait in the same delay queues.
    let other = start(patient(&rabbit).await, &["jobs/braces_a"]).await;
    publish(&other, "{t}.a", (0..5).map(delayed)).await;
    wait_for_successes(&other, 5).await;
    other.shutdown().await;

    let done = stuck.ctx().journal.succeeded();
    let again = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    again.ctx().journal.pause(true);
    publish(&again, "work", [Job::new(100)]).await;
    wait_for_detail(&again, "retries are late").await;
    rabbit.ctl(&["clear_policy", "test"]).await;
    again.ctx().journal.pause(false);
    let rest = wait_for_successes(&again, 101 - done.len()).await;
    assert_eq!(sorted([done, rest].concat()), (0..=100).collect::<Vec<_>>());
    eventually("health to clear", async || {
        again.health()[0].detail.is_none()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_time_to_live_makes_no_retry_early_and_a_stalled_delay_shows_in_health() {
    let rabbit = Rabbit::with_config("").await;
    let bus = RabbitMq::connect(rabbit.url()).await.unwrap();
    let app = start(bus, &["jobs/parallel"]).await;
    let after = |seconds, n| Job {
        retry_after: Some(seconds),
        ..Job::new(n).failing(1)
    };
    set_policy(&rabbit, "^clove.delay.[0-9]", r#"{"message-ttl":200}"#).await;
    publish(&app, "work", [after(4, 0)]).await;
    let runs = app.ctx().journal.wait_for_runs(2).await;
    assert!(
        runs[1].at - runs[0].at >= ms(4000),
        "after {:?}",
        runs[1].at - runs[0].at
    );

    // Three seconds are 2,048 + 512 + 256 + 128 + 64 ms, and this deletes the way to the second step.
    let plain = plain_client(&rabbit).await;
    plain
        .exchange_delete("clove.delay.04".into(), Default::default())
        .await
        .unwrap();
    publish(&app, "work", [after(3, 1)]).await;
    wait_for_detail(&app, "retries are late").await;
    eventually("health to clear", async || app.health()[0].detail.is_none()).await;
    publish(&app, "work", [after(3, 2)]).await;
    app.ctx().journal.wait_for_success(2).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn what_format_1_left_is_finished_with_or_without_declaring() {
    let rabbit = Rabbit::with_config("").await;
    let plain = plain_client(&rabbit).await;
    start(patient(&rabbit).await, &["jobs/parallel"])
        .await
        .shutdown()
        .await;
    for name in ["retry.2", "suspect.2", "dead.2", "retry"] {
        let name = format!("clove:parallel:work:{name}");
        plain
            .queue_delete(name.into(), QueueDeleteOptions::default())
            .await
            .unwrap();
    }
    plain
        .queue_delete("clove.delay.due".into(), QueueDeleteOptions::default())
        .await
        .unwrap();
    let bind = async |queue: &str, exchange: &str, key: &str| {
        let (options, arguments) = Default::default();
        plain
            .queue_bind(
                queue.into(),
                exchange.into(),
                key.into(),
                options,
                arguments,
            )
            .await
            .unwrap();
    };
    let parked = "clove.delay.parked";
    let durable = ExchangeDeclareOptions {
        durable: true,
        ..Default::default()
    };
    let topic = lapin::ExchangeKind::Topic;
    plain
        .exchange_declare(parked.into(), topic, durable, Default::default())
        .await
        .unwrap();
    format_1_queue(&plain, parked).await;
    bind(parked, parked, "#").await;

    // These come due while their queues do not exist.
    let retry_queue = "clove:parallel:work:retry";
    // Format 1 binds a retry queue by the FNV-1a hash of its name.
    let address = "ef43c6c73b0235b2";
    for (key, body) in [
        ("1.gone", r#"{"n":100}"#),
        (&format!("1.{address}"), r#"{"n":101}"#),
    ] {
        send(&plain, "clove.delay.exit", key, body, Default::default()).await;
    }
    for name in ["retry", "suspect", "dead"] {
        format_1_queue(&plain, &format!("clove:parallel:work:{name}")).await;
    }
    bind(retry_queue, "clove.delay.exit", &format!("#.{address}")).await;

    let bus = Tuning::patient()
        .rabbit()
        .declare(false)
        .connect(rabbit.url())
        .await
        .unwrap();
    let app = start(bus, &["jobs/parallel"]).await;
    works(&app, "work", 0).await;
    app.ctx().journal.wait_for_success(101).await;
    app.shutdown().await;

    send(&plain, "", retry_queue, r#"{"n":102}"#, Default::default()).await;
    send(
        &plain,
        "",
        "clove:parallel:work:suspect",
        r#"{"n":103}"#,
        Default::default(),
    )
    .await;
    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    assert_eq!(sorted(wait_for_successes(&app, 2).await), [102, 103]);
    let is_moved = async || length(&plain, "clove:parallel:work:dead.2").await == 1;
    eventually("the dead letter to be moved", is_moved).await;
    assert_eq!(app.status().await.unwrap()[0].counts.dead, Some(1));
    assert_eq!(
        app.dead_letters().list().await.unwrap()[0].reason,
        "unknown tenant"
    );
    assert_eq!(take(&plain, parked).await.data, br#"{"n":100}"#);
}

async fn format_1_queue(channel: &Channel, name: &str) {
    let durable = QueueDeclareOptions {
        durable: true,
        ..Default::default()
    };
    let mut arguments = FieldTable::default();
    arguments.insert(
        "x-queue-type".into(),
        AMQPValue::LongString("quorum".into()),
    );
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
    channel
        .queue_declare(name.into(), durable, arguments)
        .await
        .unwrap();
}
