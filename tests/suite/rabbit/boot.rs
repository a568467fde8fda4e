//! What the boot accepts, and what it refuses.

use crate::cli::{check_finds, check_passes};

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn bad_names_and_clashes_fail_the_boot_and_declaring_can_be_left_to_the_operator() {
    let rabbit = Rabbit::with_config("").await;
    let boot = async |declare, consumer| {
        let bus = RabbitMq::builder()
            .declare(declare)
            .connect(rabbit.url())
            .await?;
        Ok::<_, clove_runtime::Error>(build(bus, &[consumer]).start().await?)
    };
    assert_contains!(
        boot(false, "jobs/parallel").await.unwrap_err(),
        "the exchange \"clove\"",
        "declare(true)"
    );
    assert_contains!(
        boot(true, "jobs/tail").await.unwrap_err(),
        "would match nothing",
        "src/consumers/jobs.rs"
    );
    assert_contains!(
        boot(true, "jobs/spaced").await.unwrap_err(),
        "as a wildcard"
    );
    queue(&plain_client(&rabbit).await, "clove:email:orders.created").await;
    assert_contains!(
        boot(true, "jobs/email").await.unwrap_err(),
        "clove:email:orders.created",
        "inequivalent",
        "src/consumers/jobs.rs"
    );
    check_finds(&rabbit.url(), "jobs/email", "inequivalent");

    check_passes(&rabbit.url(), "jobs/parallel");
    assert_contains!(
        boot(false, "jobs/parallel").await.unwrap_err(),
        "the queue \"clove:parallel:work"
    );
    boot(true, "jobs/parallel").await.unwrap().shutdown().await;
    check_passes(&rabbit.url(), "jobs/parallel");
    let app = boot(false, "jobs/parallel").await.unwrap();
    works(&app, "work", 0).await;

    let (events, long) = (&app.ctx().bus.events, "x".repeat(256));
    for refused in [
        events.publish(&long, &1),
        events.publish("a", &1).id(&long),
        events.publish("a", &1).header("CC", "x"),
    ] {
        assert!(refused.await.unwrap_err().is_invalid());
    }
    let bus = RabbitMq::connect(rabbit.url()).await.unwrap();
    assert_contains!(
        bus.check(&clove_runtime::adapter::Subscription::new(long.leak(), "s"))
            .unwrap_err(),
        "allows 255"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_limit_that_is_too_low_fails_the_boot_by_name() {
    let rabbit = Rabbit::with_config("channel_max = 10").await;
    let many = [
        "jobs/parallel",
        "jobs/wide",
        "jobs/delayed",
        "jobs/email",
        "jobs/billing",
    ];
    let refused = build(patient(&rabbit).await, &many)
        .start()
        .await
        .unwrap_err();
    assert_contains!(refused, "channel_max", "for each subscription");

    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    works(&app, "work", 0).await;
    app.shutdown().await;

    rabbit
        .ctl(&["set_user_limits", "guest", r#"{"max-connections":2}"#])
        .await;
    let refused = build(patient(&rabbit).await, &["jobs/parallel"])
        .start()
        .await
        .unwrap_err();
    assert_contains!(refused, "connection limit", "three connections");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_documented_permissions_and_an_exchange_with_an_alternate_are_enough() {
    let rabbit = Rabbit::with_config("").await;
    let plain = plain_client(&rabbit).await;
    let durable = ExchangeDeclareOptions {
        durable: true,
        ..Default::default()
    };
    let mut arguments = FieldTable::default();
    arguments.insert(
        "alternate-exchange".into(),
        AMQPValue::LongString("amq.fanout".into()),
    );
    let topic = lapin::ExchangeKind::Topic;
    plain
        .exchange_declare("clove".into(), topic, durable, arguments)
        .await
        .unwrap();

    let documented = include_str!("../../../docs/rabbitmq.md")
        .lines()
        .find_map(|line| line.strip_prefix("rabbitmqctl set_permissions "))
        .unwrap();
    let mut grant = vec!["set_permissions"];
    grant.extend(documented.split(' ').map(|word| word.trim_matches('\'')));
    rabbit.ctl(&["add_user", "app", "secret"]).await;
    rabbit.ctl(&grant).await;

    let url = rabbit.url().replace("://", "://app:secret@");
    let bus = Tuning::patient().rabbit().connect(&url).await.unwrap();
    let app = start(bus, &["jobs/parallel"]).await;
    works(&app, "work", 0).await;
    assert_eq!(app.dead_letters().redrive().await.unwrap(), 1);
    wait_for_dead(&app, 1).await;
    assert_eq!(app.dead_letters().purge().await.unwrap(), 1);
    assert_eq!(app.health()[0].detail, None);
    check_passes(&url, "jobs/parallel");

    let other = producer(patient(&rabbit).await, &["jobs/email"]).await;
    assert!(other.status().await.unwrap()[0].counts.absent);
}
