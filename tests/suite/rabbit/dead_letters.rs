//! Dead letters, and what RabbitMQ itself sets aside.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn listing_destroys_nothing_under_a_delivery_limit() {
    let rabbit = Rabbit::with_config("").await;
    set_policy(&rabbit, ".*", r#"{"delivery-limit":2}"#).await;
    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    publish(&app, "work", (0..10).map(|n| Job::new(n).rejecting())).await;
    eventually("ten letters", async || {
        app.status().await.unwrap()[0].counts.dead == Some(10)
    })
    .await;
    for _ in 0..6 {
        assert_eq!(app.dead_letters().list().await.unwrap().len(), 10);
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_length_limit_refuses_copies_and_drops_none() {
    let rabbit = Rabbit::with_config("").await;
    set_policy(&rabbit, "work:", r#"{"max-length":3}"#).await;
    let app = start(patient(&rabbit).await, &["jobs/wide"]).await;
    for n in 0..20 {
        publish(&app, "work", [Job::new(n).rejecting()]).await;
        app.ctx().journal.wait_for_runs(n as usize + 1).await;
    }
    wait_for_detail(&app, "a dead letter could not be written").await;
    assert!(app.dead_letters().count().await.unwrap() >= 3);
    rabbit.ctl(&["clear_policy", "test"]).await;
    assert_eq!(wait_for_dead(&app, 20).await.len(), 20);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn listings_at_once_each_see_every_letter_and_disturb_no_consumer() {
    let rabbit = Rabbit::with_config("").await;
    let app = start(
        RabbitMq::connect(rabbit.url()).await.unwrap(),
        &["jobs/wide"],
    )
    .await;
    join_all((0..100).map(|n| publish(&app, "work", [Job::new(n).rejecting()]))).await;
    eventually("the letters", async || {
        app.status().await.unwrap()[0].counts.dead == Some(100)
    })
    .await;
    app.ctx().journal.pause(true);
    publish(&app, "work", [Job::new(100)]).await;
    app.ctx().journal.wait_for_runs(101).await;

    let other = producer(patient(&rabbit).await, &["jobs/wide"]).await;
    let counts = join_all([&app, &app, &other].map(|app| app.dead_letters().count())).await;
    for count in counts {
        assert_eq!(count.unwrap(), 100);
    }
    app.ctx().journal.pause(false);
    app.ctx().journal.wait_for_success(100).await;
    assert_eq!(app.ctx().journal.runs().len(), 101);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn restarts_during_an_alarm_condemn_no_message() {
    let rabbit = Rabbit::with_config("").await;
    let plain = plain_client(&rabbit).await;
    let first = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    publish(&first, "work", [Job::new(100).rejecting()]).await;
    wait_for_dead(&first, 1).await;
    first.shutdown().await;
    let outside = producer(patient(&rabbit).await, &["jobs/parallel"]).await;
    publish(&outside, "work", (0..20).map(Job::new)).await;

    // Each restart takes the first four, and can neither finish them nor copy them.
    rabbit.set_alarm(true).await;
    let restarting = plain_client(&rabbit).await;
    for _ in 0..23 {
        let mut last = 0;
        for _ in 0..4 {
            let got = restarting
                .basic_get("clove:parallel:work".into(), Default::default())
                .await;
            last = got.unwrap().unwrap().delivery_tag;
        }
        let all = BasicNackOptions {
            multiple: true,
            requeue: true,
        };
        restarting.basic_nack(last, all).await.unwrap();
    }
    let aside = async || length(&plain, "clove:parallel:work:unreadable").await == 4;
    eventually("the broker to move four", aside).await;
    assert_eq!(outside.status().await.unwrap()[0].counts.dead, Some(5));
    assert_eq!(outside.dead_letters().count().await.unwrap(), 5);

    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    rabbit.set_alarm(false).await;
    assert_eq!(
        sorted(wait_for_successes(&app, 20).await),
        (0..20).collect::<Vec<_>>()
    );
    app.shutdown().await;

    send(
        &plain,
        "",
        "clove:parallel:work:unreadable",
        r#"{"n":50}"#,
        Default::default(),
    )
    .await;
    assert_eq!(wait_for_dead(&outside, 2).await.len(), 2);
    assert_eq!(
        outside
            .dead_letters()
            .reason("set it aside")
            .redrive()
            .await
            .unwrap(),
        1
    );
    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    app.ctx().journal.wait_for_success(50).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_message_that_the_client_cannot_parse_is_moved_aside() {
    let rabbit = Rabbit::with_config("").await;
    let app = start(
        Tuning::default()
            .rabbit()
            .connect(rabbit.url())
            .await
            .unwrap(),
        &["jobs/parallel"],
    )
    .await;
    // `lapin` sends only UTF-8, so a relay spoils the id on its way.
    let relay = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, port) = (
        format!("amqp://{}", relay.local_addr().unwrap()),
        rabbit.port,
    );
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = relay.accept().await.unwrap().0.into_split();
        let (mut from_server, mut to_server) = tokio::net::TcpStream::connect(("127.0.0.1", port))
            .await
            .unwrap()
            .into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        let mut buffer = vec![0; 65_536];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            buffer[..length]
                .windows(5)
                .position(|bytes| bytes == b"SPOIL")
                .into_iter()
                .for_each(|at| buffer[at] = 0xff);
            to_server.write_all(&buffer[..length]).await.unwrap();
        }
    });
    let spoiling = Connection::connect(&url, ConnectionProperties::default())
        .await
        .unwrap()
        .create_channel()
        .await
        .unwrap();
    spoiling
        .confirm_select(ConfirmSelectOptions::default())
        .await
        .unwrap();
    send(
        &spoiling,
        "clove",
        "work",
        "{}",
        BasicProperties::default().with_correlation_id("SPOIL".into()),
    )
    .await;

    let plain = plain_client(&rabbit).await;
    let aside = async || length(&plain, "clove:parallel:work:unreadable").await == 1;
    eventually("the broker to move it", aside).await;

    assert_contains!(wait_for_dead(&app, 1).await[0].reason, "not UTF-8");
    eventually("the purge", async || {
        app.dead_letters().purge().await.unwrap() == 1
    })
    .await;
    works(&app, "work", 0).await;
}
