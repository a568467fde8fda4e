//! What a channel's stream takes, what it keeps, and where a new subscription starts in it.

use clove_runtime::nats::JetStreamBuilder;
use futures_util::StreamExt;
use futures_util::future::join_all;

use super::*;

async fn backlog(nats: &Nats, subscription: &Subscription) -> Option<u64> {
    let plain = async_nats::connect(nats.url()).await.unwrap();
    let list = api(&plain, "CONSUMER.LIST.CLOVE_orders", Value::Null).await;
    let is_its = |it: &&Value| it["name"].as_str().unwrap().starts_with(subscription.name);
    list["consumers"].as_array()?.iter().find(is_its)?["num_pending"].as_u64()
}

async fn fill(plain: &Client, subject: &'static str, count: usize) {
    for n in 1..=count {
        if n % 1000 == 0 || n == count {
            plain.request(subject, "{}".into()).await.unwrap();
        } else {
            plain.publish(subject, "{}".into()).await.unwrap();
        }
    }
}

async fn wait_for_first(plain: &Client, stream: &str, sequence: u64) {
    let first = async || {
        stream_info(plain, stream).await["state"]["first_seq"]
            .as_u64()
            .unwrap()
    };
    eventually("a trim", async || first().await >= sequence).await;
    assert_eq!(first().await, sequence);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_stream_leaves_other_subjects_to_those_who_answer_requests() {
    let (nats, plain) = server().await;
    let _source = bus(&nats)
        .await
        .subscribe(&Subscription::new("orders.created", "s"))
        .await
        .unwrap();
    publish(
        &producer(bus(&nats).await, &["jobs/wide"]).await,
        "orders.paid",
        [Job::new(0)],
    )
    .await;
    let subjects = stream_info(&plain, "CLOVE_orders").await["config"]["subjects"].take();
    assert_eq!(subjects, json!(["orders.created", "orders.paid"]));
    let unanswered = plain.request("orders.price", "".into()).await.unwrap_err();
    assert_eq!(
        unanswered.kind(),
        async_nats::RequestErrorKind::NoResponders
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn processes_that_add_subjects_at_once_lose_none_and_the_list_is_bounded() {
    let (nats, plain) = server().await;
    join_all((0..3).map(async |process| {
        let app = producer(
            Tuning::patient().nats().connect(nats.url()).await.unwrap(),
            &["jobs/wide"],
        )
        .await;
        for user in 0..80 {
            publish(&app, &format!("user.{process}-{user}.seen"), [Job::new(0)]).await;
        }
    }))
    .await;
    for user in 0..300 {
        let app = producer(
            JetStream::builder()
                .connect_with(plain.clone())
                .await
                .unwrap(),
            &["jobs/wide"],
        )
        .await;
        publish(&app, &format!("user.{user}.seen"), [Job::new(0)]).await;
    }
    let info = stream_info(&plain, "CLOVE_user").await;
    assert_eq!(info["config"]["subjects"], json!(["user.*.seen"]));
    assert_eq!(info["state"]["messages"], 540);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_running_subscription_puts_back_its_subject() {
    let (nats, plain) = server().await;
    let app = start(bus(&nats).await, &["jobs/tree"]).await;
    update_stream(&plain, "CLOVE_tree", json!({"subjects": ["tree.other"]})).await;
    eventually("the subject", async || {
        plain.request("tree", "{}".into()).await.is_ok()
    })
    .await;
    app.ctx().journal.wait_for_success(0).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_first_application_gets_what_was_kept_and_a_later_one_logs_what_it_skips() {
    let (nats, _plain) = server().await;
    let logs = Logs::capture();
    let publisher = producer(
        bus(&nats).await,
        &["jobs/billing", "jobs/email", "jobs/tail"],
    )
    .await;
    publish(&publisher, "orders.created", (0..3).map(Job::new)).await;
    assert!(
        publisher
            .status()
            .await
            .unwrap()
            .iter()
            .all(|row| row.counts.absent)
    );

    let boot = async |consumer| start(bus(&nats).await, &[consumer]).await;
    for app in join_all(["jobs/billing", "jobs/email"].map(boot)).await {
        app.ctx().journal.wait_for_runs(3).await;
    }
    let other = bus(&nats).await;
    assert_eq!(backlog(&nats, &pattern("orders.>", "tail")).await, Some(3));
    let later = Subscription::new("orders.created", "later");
    let _source = other.subscribe(&later).await.unwrap();
    assert_eq!(backlog(&nats, &later).await, Some(0));
    assert_eq!(logs.lines_with("skipped=3").len(), 1);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_new_pattern_gets_only_what_nobody_had_subscribed_to() {
    let (nats, _plain) = server().await;
    let _first = bus(&nats)
        .await
        .subscribe(&Subscription::new("orders.created", "first"))
        .await
        .unwrap();
    let publisher = producer(bus(&nats).await, &["jobs/tail"]).await;
    for (n, channel) in (0..).zip(["orders.created", "orders.paid", "orders.created"]) {
        publish(&publisher, channel, [Job::new(n)]).await;
    }
    let app = start(bus(&nats).await, &["jobs/tail"]).await;
    publish(&publisher, "orders.created", [Job::new(3)]).await;
    app.ctx().journal.wait_for_success(3).await;
    wait_until_settled(&app).await;
    assert_eq!(app.ctx().journal.started(), [1, 3]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn history_in_a_stream_of_format_1_is_not_replayed() {
    let (nats, plain) = server().await;
    create_stream(
        &plain,
        "CLOVE_tree",
        json!({"subjects": ["tree", "tree.>"], "discard": "new"}),
    )
    .await;
    fill(&plain, "tree", 3).await;
    let app = start(bus(&nats).await, &["jobs/tree"]).await;
    wait_until_settled(&app).await;
    assert!(app.ctx().journal.started().is_empty());
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_publisher_trims_to_100_000_but_never_what_a_subscription_needs() {
    let (nats, plain) = server().await;
    let app = producer(bus(&nats).await, &["jobs/wide"]).await;
    let _idle = bus(&nats)
        .await
        .subscribe(&Subscription::new("a.idle", "s"))
        .await
        .unwrap();
    publish(&app, "a.busy", [Job::new(0)]).await;
    fill(&plain, "a.busy", 499).await;
    fill(&plain, "a.idle", 1).await;
    fill(&plain, "a.busy", 99_598).await;
    publish(&app, "a.busy", [Job::new(0)]).await;
    wait_for_first(&plain, "CLOVE_a", 101).await;
    fill(&plain, "a.busy", 1000).await;
    publish(&app, "a.busy", [Job::new(0)]).await;
    wait_for_first(&plain, "CLOVE_a", 501).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn large_messages_are_trimmed_by_size() {
    let (nats, plain) = server().await;
    let app = producer(
        Tuning::patient().nats().connect(nats.url()).await.unwrap(),
        &["jobs/wide"],
    )
    .await;
    let ctx = app.ctx();
    let publishes = (0..150).map(async |_| {
        ctx.bus
            .events
            .publish_raw("a", vec![0; 1_000_000])
            .await
            .unwrap()
    });
    futures_util::stream::iter(publishes)
        .buffered(4)
        .count()
        .await;
    let bytes = async || {
        stream_info(&plain, "CLOVE_a").await["state"]["bytes"]
            .as_u64()
            .unwrap()
    };
    eventually("a trim", async || bytes().await <= 128 << 20).await;
    assert!(bytes().await > 120 << 20);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn other_streams_are_trimmed_only_when_asked_and_keep_all_trims_none() {
    let (nats, plain) = server().await;
    let small = json!({"max_msgs": 10, "discard": "new"});
    create_stream(
        &plain,
        "CLOVE_old",
        changed(small.clone(), json!({"subjects": ["old", "old.>"]})),
    )
    .await;
    // A shutdown trims, so nothing is left to wait for after it.
    let publish_and_count = async |builder: JetStreamBuilder, channel, count| {
        let app = producer(builder.connect(nats.url()).await.unwrap(), &["jobs/wide"]).await;
        publish(&app, channel, (0..count).map(Job::new)).await;
        app.shutdown().await;
        stream_info(&plain, &format!("CLOVE_{channel}")).await["state"]["messages"].take()
    };
    assert_eq!(publish_and_count(JetStream::builder(), "old", 8).await, 8);
    publish_and_count(JetStream::builder(), "new", 1).await;
    update_stream(&plain, "CLOVE_new", small).await;
    assert_eq!(
        publish_and_count(JetStream::builder().keep_all(), "new", 7).await,
        8
    );

    let app = producer(bus(&nats).await, &["jobs/wide"]).await;
    publish(&app, "new", [Job::new(0)]).await;
    wait_for_first(&plain, "CLOVE_new", 5).await;
    let app = producer(
        JetStream::builder()
            .max_len(2)
            .connect(nats.url())
            .await
            .unwrap(),
        &["jobs/wide"],
    )
    .await;
    publish(&app, "old", [Job::new(0)]).await;
    wait_for_first(&plain, "CLOVE_old", 8).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_trim_leaves_a_pending_message_pending() {
    let (nats, plain) = server().await;
    create_stream(&plain, "THEIRS", json!({"subjects": ["work"]})).await;
    let bus = Tuning::patient()
        .nats()
        .max_len(0)
        .connect(nats.url())
        .await
        .unwrap();
    let app = start(bus, &["jobs/parallel"]).await;
    publish(
        &app,
        "work",
        (1..=50).map(|n| Job::new(n).sleeping(if n == 20 { 600_000 } else { 0 })),
    )
    .await;
    app.ctx().journal.wait_for_runs(50).await;
    wait_for_first(&plain, "THEIRS", 20).await;
    eventually("one pending message", async || {
        app.status().await.unwrap()[0].counts.pending == Some(1)
    })
    .await;
    assert_eq!(sorted(app.ctx().journal.started()), Vec::from_iter(1..=50));
}
