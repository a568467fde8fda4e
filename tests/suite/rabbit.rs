//! What is particular to RabbitMQ.

use clove_runtime::amqp::RabbitMq;
use clove_runtime::{Bus, Tls};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cli::{check_finds, check_passes};

async fn plain_client(rabbit: &Rabbit) -> Channel {
    let channel = Connection::connect(&rabbit.url(), ConnectionProperties::default())
        .await
        .unwrap()
        .create_channel()
        .await
        .unwrap();
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    channel
}

async fn send(channel: &Channel, key: &str, body: &str, properties: BasicProperties) {
    let sent = channel.basic_publish(
        "clove".into(),
        key.into(),
        BasicPublishOptions::default(),
        body.as_bytes(),
        properties,
    );
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

async fn queue(channel: &Channel, name: &str) {
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(name.into(), durable, FieldTable::default()).await.unwrap();
}

async fn take(channel: &Channel, queue: &str) -> lapin::message::Delivery {
    let mut found = None;
    eventually("a message", async || {
        found = channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap();
        found.is_some()
    })
    .await;
    found.unwrap().delivery
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn plain_clients_can_send_and_receive() {
    let rabbit = Rabbit::with_config("").await;
    let (app, plain) = (
        start(RabbitMq::connect(rabbit.url()).await.unwrap(), &["jobs/delayed", "jobs/email"])
            .await,
        plain_client(&rabbit).await,
    );
    queue(&plain, "outside").await;
    plain
        .queue_bind(
            "outside".into(),
            "clove".into(),
            "news.#".into(),
            Default::default(),
            Default::default(),
        )
        .await
        .unwrap();
    app.ctx().bus.events.publish("news.today", &[1]).id("m1").header("trace", "abc").await.unwrap();
    let sent = take(&plain, "outside").await;
    assert_eq!(
        (&sent.data[..], sent.properties.message_id(), sent.properties.delivery_mode()),
        (&b"[1]"[..], &Some("m1".into()), &Some(2))
    );
    assert_eq!(
        sent.properties.headers().as_ref().unwrap().inner()["trace"],
        AMQPValue::LongString("abc".into())
    );

    // `CC` would send each retry to the other subscription's queue, and `expiration` would drop it.
    let (mut headers, binary) = (FieldTable::default(), AMQPValue::ByteArray(vec![0xff, 0].into()));
    headers.insert(
        "CC".into(),
        AMQPValue::FieldArray(
            vec![AMQPValue::LongString("clove:email:orders.created".into())].into(),
        ),
    );
    headers.insert("binary".into(), binary.clone()).insert("count".into(), AMQPValue::LongInt(7));
    headers.insert("x-clove-channel".into(), AMQPValue::LongString("forged".into()));
    let properties = BasicProperties::default()
        .with_headers(headers)
        .with_expiration("60000".into())
        .with_correlation_id("c".into());
    send(&plain, "work", "\u{feff}{\"n\":1,\"fails\":9}", properties).await;
    let dead = take(&plain, "clove:delayed:work:dead").await.properties;

    let runs = app.ctx().journal.runs();
    assert!(
        runs.len() == 4
            && runs.iter().all(|run| run.message.channel() == "work" && run.message.id().is_none())
    );
    assert_eq!(
        serde_json::to_string(runs[3].message.headers()).unwrap(),
        "{\"binary\":\"\u{fffd}\\u0000\",\"count\":\"7\"}"
    );
    let stored = dead.headers().as_ref().unwrap().inner();
    assert_eq!(
        (&stored["binary"], dead.expiration(), dead.correlation_id()),
        (&binary, &None, &Some("c".into()))
    );
    for (name, value) in [
        ("channel", "work"),
        ("failures", "4"),
        ("reason", "Retries exhausted after 4 attempt(s): boom"),
    ] {
        assert_eq!(stored[format!("x-clove-{name}").as_str()], AMQPValue::LongString(value.into()));
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn bad_names_and_clashes_fail_the_boot_and_declaring_can_be_left_to_the_operator() {
    let rabbit = Rabbit::with_config("").await;
    let boot = async |declare, consumer| {
        let bus = RabbitMq::builder().declare(declare).connect(rabbit.url()).await?;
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
    assert_contains!(boot(true, "jobs/spaced").await.unwrap_err(), "as a wildcard");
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
        bus.check(&clove_runtime::adapter::Subscription::new(long.leak(), "s")).unwrap_err(),
        "allows 255"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn deleted_queues_are_made_again_and_no_copy_is_lost() {
    let rabbit = Rabbit::with_config("").await;
    let (app, plain) = (
        start(Tuning::default().rabbit().connect(rabbit.url()).await.unwrap(), &["jobs/parallel"])
            .await,
        plain_client(&rabbit).await,
    );
    for (first, suffix) in [(0, ":dead"), (10, ":retry"), (20, "")] {
        let name = format!("clove:parallel:work{suffix}");
        plain.queue_delete(name.as_str().into(), QueueDeleteOptions::default()).await.unwrap();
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
async fn a_retry_that_came_due_without_its_queue_is_handled_at_the_next_start() {
    let rabbit = Rabbit::with_config("").await;
    let connect = async || Tuning::patient().rabbit().connect(rabbit.url()).await.unwrap();
    let (app, plain) =
        (start(connect().await, &["jobs/parallel"]).await, plain_client(&rabbit).await);
    let retry_queue = "clove:parallel:work:retry";
    app.shutdown().await;
    plain.queue_delete(retry_queue.into(), QueueDeleteOptions::default()).await.unwrap();

    let ours = format!("1.{:016x}", retry_queue.len());
    for (key, body) in [("1.gone", r#"{"n":1}"#), (&ours, r#"{"n":2}"#)] {
        let (exit, options) = ("clove.delay.exit".into(), BasicPublishOptions::default());
        let sent =
            plain.basic_publish(exit, key.into(), options, body.as_bytes(), Default::default());
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    }
    let app = start(connect().await, &["jobs/parallel"]).await;
    app.ctx().journal.wait_for_success(2).await;
    assert_eq!(take(&plain, "clove.delay.parked").await.data, br#"{"n":1}"#);
    assert_eq!(app.ctx().journal.succeeded(), [2]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn tls_credentials_and_the_applications_own_connection() {
    let (certificates, port) = (Certificates::new(), free_port());
    let [ca, certificate, key] = certificates.paths();
    let config = format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = {ca}\nssl_options.certfile = {certificate}\n\
         ssl_options.keyfile = {key}\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
         default_user = app\ndefault_pass = p@ss"
    );
    let mut rabbit = Rabbit::with_config(&config).await;
    rabbit.process.wait_for_port(port).await;
    let tls = Tls::default()
        .root_certificate(&*certificates.ca)
        .client_certificate(&*certificates.certificate, &*certificates.key);
    let url = format!("amqps://app:p%40ss@localhost:{port}/");
    let app = start(
        RabbitMq::builder().tls(tls.clone()).connect(&url).await.unwrap(),
        &["jobs/parallel"],
    )
    .await;
    works(&app, "work", 0).await;
    app.shutdown().await;
    RabbitMq::connect(&url).await.unwrap_err();
    let refused = RabbitMq::builder()
        .tls(tls)
        .connect(url.replace("p%40ss", "hunter2"))
        .await
        .unwrap_err()
        .to_string();
    assert!(refused.contains("REFUSED") && !refused.contains("hunter2"), "{refused}");

    let url: &str = rabbit.url().replace("://", "://app:p%40ss@").leak();
    let own = RabbitMq::builder()
        .exchange("amq.topic")
        .connect_with(move || Connection::connect(url, ConnectionProperties::default()));
    works(&start(own.await.unwrap(), &["jobs/parallel"]).await, "work", 0).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_message_that_the_client_cannot_parse_is_moved_aside() {
    let rabbit = Rabbit::with_config("").await;
    let app =
        start(Tuning::default().rabbit().connect(rabbit.url()).await.unwrap(), &["jobs/parallel"])
            .await;
    // `lapin` sends only UTF-8, so a relay spoils the id on its way.
    let relay = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, port) = (format!("amqp://{}", relay.local_addr().unwrap()), rabbit.port);
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = relay.accept().await.unwrap().0.into_split();
        let (mut from_server, mut to_server) =
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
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
    spoiling.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    send(&spoiling, "work", "{}", BasicProperties::default().with_correlation_id("SPOIL".into()))
        .await;

    let (plain, passive) =
        (plain_client(&rabbit).await, QueueDeclareOptions { passive: true, ..Default::default() });
    let aside = async || {
        plain
            .queue_declare("clove:parallel:work:unreadable".into(), passive, FieldTable::default())
            .await
            .unwrap()
            .message_count()
            == 1
    };
    eventually("the broker to move it", aside).await;
    works(&app, "work", 0).await;
}
