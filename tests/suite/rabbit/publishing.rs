//! What becomes of a publish that no queue takes, or that fails.

use futures_util::future::join_all;

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn without_declaring_a_publish_that_reaches_no_queue_fails() {
    let rabbit = Rabbit::with_config("").await;
    start(patient(&rabbit).await, &["jobs/wide"])
        .await
        .shutdown()
        .await;

    // Returns and confirms cross on one channel, and each must reach its own publisher.
    let strict = Tuning::patient()
        .rabbit()
        .declare(false)
        .connect(rabbit.url())
        .await
        .unwrap();
    let strict = producer(strict, &["jobs/parallel"]).await;
    let ctx = strict.ctx();
    let outcomes = join_all((0..400).map(async |n| {
        let channel = if n % 2 == 0 { "work" } else { "nobody" };
        ctx.bus.events.publish(channel, &Job::new(n)).await
    }));
    for (n, outcome) in outcomes.await.into_iter().enumerate() {
        if n % 2 == 0 {
            outcome.unwrap();
        } else {
            assert_contains!(outcome.unwrap_err(), "no queue");
        }
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn every_subscription_outlives_the_deletion_of_the_exchange() {
    let rabbit = Rabbit::with_config("").await;
    let plain = plain_client(&rabbit).await;
    start(patient(&rabbit).await, &["jobs/wide"])
        .await
        .shutdown()
        .await;
    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    let outside = producer(patient(&rabbit).await, &["jobs/parallel"]).await;
    plain
        .exchange_delete("clove".into(), ExchangeDeleteOptions::default())
        .await
        .unwrap();

    let mut confirmed = Vec::new();
    for n in 0..10 {
        if outside
            .ctx()
            .bus
            .events
            .publish("work", &Job::new(n))
            .await
            .is_ok()
        {
            confirmed.push(n);
        }
    }
    assert!(confirmed.len() >= 9);
    assert_eq!(
        sorted(wait_for_successes(&app, confirmed.len()).await),
        confirmed
    );
    let stopped = start(patient(&rabbit).await, &["jobs/wide"]).await;
    assert_eq!(
        sorted(wait_for_successes(&stopped, confirmed.len()).await),
        confirmed
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn what_nobody_consumed_goes_to_the_first_application_alone() {
    let rabbit = Rabbit::with_config("").await;
    let outside = producer(patient(&rabbit).await, &["jobs/parallel"]).await;
    for n in 0..40 {
        publish(&outside, "orders.created", [Job::new(n)]).await;
        publish(&outside, "nobody", [Job::new(n)]).await;
    }
    let all: Vec<_> = (0..41).collect();

    let first = start(patient(&rabbit).await, &["jobs/email"]).await;
    publish(&outside, "orders.created", [Job::new(40)]).await;
    assert_eq!(wait_for_successes(&first, 41).await, all);
    let message = &first.ctx().journal.runs()[0].message;
    assert_eq!(
        (message.channel(), message.attempt()),
        ("orders.created", 1)
    );
    for sibling in ["jobs/billing", "jobs/hash"] {
        let app = start(patient(&rabbit).await, &[sibling]).await;
        assert_eq!(wait_for_successes(&app, 41).await, all);
        app.shutdown().await;
    }

    let stranger = clove_runtime::adapter::Subscription::new("orders.created", "stranger");
    let bus = patient(&rabbit).await;
    let _source = bus.subscribe(&stranger).await.unwrap();
    let plain = plain_client(&rabbit).await;
    assert_eq!(length(&plain, "clove:stranger:orders.created").await, 0);
    eventually("the rest to be kept", async || {
        length(&plain, "clove.unrouted").await == 40
    })
    .await;
    let queues = rabbit.ctl(&["list_queues", "name", "arguments"]).await;
    let kept = queues
        .lines()
        .find(|line| line.starts_with("clove.unrouted"))
        .unwrap();
    assert_contains!(kept, "100000", "134217728");
    assert!(!queues.contains(":work"), "{queues}");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_publish_over_the_brokers_size_limit_fails_alone() {
    let rabbit = Rabbit::with_config("max_message_size = 100000").await;
    let app = start(patient(&rabbit).await, &["jobs/wide"]).await;
    let ctx = app.ctx();
    let outcomes = join_all((0..100).map(async |n| {
        let size = [0, 50_000, 0, 0, 200_000][n as usize % 5];
        ctx.bus
            .events
            .publish(
                "work",
                &Job {
                    padding: "x".repeat(size),
                    ..Job::new(n)
                },
            )
            .await
    }));
    for (n, outcome) in outcomes.await.into_iter().enumerate() {
        if n % 5 == 4 {
            let error = outcome.unwrap_err();
            assert!(error.is_invalid(), "{error}");
            assert_contains!(error, "max_message_size");
        } else {
            outcome.unwrap();
        }
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_publish_that_misses_its_deadline_fails_alone() {
    let rabbit = Rabbit::with_config("").await;
    start(patient(&rabbit).await, &["jobs/wide"])
        .await
        .shutdown()
        .await;
    let bus = RabbitMq::builder()
        .command_timeout(ms(6000))
        .connect(rabbit.url())
        .await
        .unwrap();
    let app = producer(bus, &["jobs/parallel"]).await;
    let ctx = app.ctx();
    publish(&app, "work", [Job::new(0)]).await;

    rabbit.process.freeze().await;
    let first = async {
        let outcome = ctx.bus.events.publish("work", &Job::new(1)).await;
        rabbit.process.thaw();
        outcome
    };
    let second = async {
        tokio::time::sleep(ms(4000)).await;
        ctx.bus.events.publish("work", &Job::new(2)).await
    };
    let (first, second) = tokio::join!(first, second);
    assert_contains!(first.unwrap_err(), "did not answer");
    second.unwrap();
}
