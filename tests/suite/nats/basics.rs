//! Plain clients, awkward messages, names, and what is deleted under a running application.

use async_nats::HeaderMap;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn plain_clients_can_send_and_receive() {
    let (nats, plain) = server().await;
    let app = start(
        JetStream::connect(nats.url()).await.unwrap(),
        &["jobs/billing", "jobs/tail"],
    )
    .await;
    let mut outside = plain.subscribe("news.>").await.unwrap();
    api(&plain, "INFO", Value::Null).await;
    let events = &app.ctx().bus.events;
    events
        .publish("news.today", &[1])
        .header("trace", "abc")
        .await
        .unwrap();
    let sent = outside.next().await.unwrap();
    assert_eq!(
        (
            &sent.payload[..],
            sent.headers.unwrap().get("trace").unwrap().as_str()
        ),
        (&b"[1]"[..], "abc")
    );

    // A copy that kept these would be refused, or dropped as a repeat.
    let mut headers = HeaderMap::new();
    headers.insert("Nats-Msg-Id", "m1");
    headers.insert("Nats-Expected-Stream", "CLOVE_orders");
    plain
        .request_with_headers(
            "orders.created",
            headers,
            r#"{"n":1,"fails":9,"only_for":"billing"}"#.into(),
        )
        .await
        .unwrap();
    let dead = wait_for_dead(&app, 1).await.remove(0);
    assert_eq!(
        (
            dead.message_id.as_deref(),
            dead.failures,
            dead.headers.len()
        ),
        (Some("m1"), 3, 1)
    );
    let stored = api(
        &plain,
        "STREAM.MSG.GET.CLOVE-DEAD",
        json!({"last_by_subj": format!("_CLOVE.dead.{BILLING}")}),
    )
    .await;
    assert_eq!(stored["message"]["seq"], 1);

    for n in [2, 3] {
        events
            .publish("orders.paid", &Job::new(n))
            .id("same")
            .await
            .unwrap();
    }
    app.ctx().journal.wait_for_success(3).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn headers_that_the_client_cannot_read_stop_nothing() {
    let (nats, _plain) = server().await;
    let app = start(
        Tuning::default().nats().connect(nats.url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    let (block, body) = (
        &b"NATS/1.0\r\nraw: \xff\xfe\r\n\r\n"[..],
        &br#"{"n":1}"#[..],
    );
    let line = format!(
        "CONNECT {{\"headers\":true,\"verbose\":false}}\r\nHPUB orders.created {} {}\r\n",
        block.len(),
        block.len() + body.len()
    );
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", nats.port))
        .await
        .unwrap();
    socket
        .write_all(&[line.as_bytes(), block, body, b"\r\n"].concat())
        .await
        .unwrap();

    let run = app.ctx().journal.wait_for_runs(1).await.remove(0);
    assert_eq!(
        (run.n, run.message.headers()["raw"].as_str()),
        (1, "\u{fffd}\u{fffd}")
    );
    works(&app, "orders.created", 10).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_message_that_fills_max_payload_can_still_be_retried_and_redriven() {
    let (nats, plain) = server().await;
    let app = start(
        JetStream::connect(nats.url()).await.unwrap(),
        &["payloads/raw"],
    )
    .await;
    let (events, body) = (&app.ctx().bus.events, vec![7; 1024 * 1024]);
    let error = events
        .publish_raw("raw", body.clone())
        .id("too much")
        .await
        .unwrap_err();
    assert!(
        error.is_invalid() && error.to_string().contains("max_payload"),
        "{error}"
    );
    events.publish_raw("raw", body.clone()).await.unwrap();
    assert!(wait_for_dead(&app, 1).await[0].body == body);
    app.dead_letters().redrive().await.unwrap();
    assert!(
        app.ctx()
            .journal
            .wait_for_runs(6)
            .await
            .iter()
            .all(|run| *run.message.body() == body)
    );
    wait_for_dead(&app, 1).await;
    app.dead_letters().purge().await.unwrap();
    assert_eq!(
        api(&plain, "STREAM.INFO.CLOVE-BODIES", Value::Null).await["state"]["messages"],
        0
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn bad_names_and_clashes_fail_the_boot_and_declaring_can_be_left_to_the_operator() {
    let (nats, plain) = server().await;
    let boot = async |declare, consumer| {
        build(
            JetStream::builder()
                .declare(declare)
                .connect(nats.url())
                .await
                .unwrap(),
            &[consumer],
        )
        .start()
        .await
    };
    assert_contains!(
        boot(false, "jobs/parallel").await.unwrap_err(),
        "CLOVE-RETRY",
        "declare(true)"
    );
    check_passes(&nats.url(), "jobs/parallel");
    assert_eq!(api(&plain, "INFO", Value::Null).await["streams"], 0);
    assert_contains!(
        boot(true, "jobs/hash").await.unwrap_err(),
        "would match nothing",
        "orders.>",
        "src/consumers/jobs.rs"
    );
    assert_contains!(boot(true, "jobs/spaced").await.unwrap_err(), "no spaces");

    api(
        &plain,
        "STREAM.CREATE.THEIRS",
        json!({"name": "THEIRS", "subjects": ["orders.*", "work"]}),
    )
    .await;
    let config = json!({"durable_name": BILLING, "filter_subject": "orders.created", "ack_policy": "explicit", "max_deliver": 3});
    api(
        &plain,
        &format!("CONSUMER.DURABLE.CREATE.THEIRS.{BILLING}"),
        json!({"stream_name": "THEIRS", "config": config}),
    )
    .await;
    assert_contains!(
        boot(true, "jobs/billing").await.unwrap_err(),
        BILLING,
        "max_deliver"
    );
    check_finds(&nats.url(), "jobs/billing", "max_deliver");

    assert_contains!(
        boot(false, "jobs/parallel").await.unwrap_err(),
        "has no consumer"
    );
    boot(true, "jobs/parallel").await.unwrap().shutdown().await;
    let app = boot(false, "jobs/parallel").await.unwrap();
    works(&app, "work", 0).await;
    assert!(
        app.ctx()
            .bus
            .events
            .publish("a b", &1)
            .await
            .unwrap_err()
            .is_invalid()
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn lost_consumers_and_streams_are_made_again_skipping_nothing() {
    let (nats, plain) = server().await;
    let app = start(
        Tuning::default().nats().connect(nats.url()).await.unwrap(),
        &["jobs/billing"],
    )
    .await;
    let losses = [
        format!("CONSUMER.DELETE.CLOVE_orders.{BILLING}"),
        "STREAM.DELETE.CLOVE_orders".into(),
        "STREAM.DELETE.CLOVE-RETRY".into(),
        "STREAM.DELETE.CLOVE-DEAD".into(),
    ];
    for (round, loss) in (0..).zip(losses) {
        api(&plain, &loss, Value::Null).await;
        works(&app, "orders.created", round * 10).await;
    }
    wait_for_state(&app, State::Consuming).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn tls_credentials_a_prefix_history_and_the_applications_own_client() {
    let certificates = Certificates::new();
    let [ca, certificate, key] = certificates.paths();
    let login = "authorization { user: app, password: \"p@ss\" }";
    let nats = Nats::with_config(&format!("tls {{ cert_file: {certificate:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}\n{login}")).await;
    let tls = Tls::default()
        .root_certificate(&*certificates.ca)
        .client_certificate(&*certificates.certificate, &*certificates.key);
    let (url, builder) = (format!("tls://app:p%40ss@localhost:{}", nats.port), || {
        JetStream::builder().prefix("shop.").tls(tls.clone())
    });
    publish(
        &producer(builder().connect(&url).await.unwrap(), &["jobs/parallel"]).await,
        "work",
        [Job::new(7)],
    )
    .await;
    let app = start(
        builder()
            .start_at_earliest(true)
            .connect(&url)
            .await
            .unwrap(),
        &["jobs/parallel"],
    )
    .await;
    assert_eq!(
        app.ctx().journal.wait_for_runs(1).await[0]
            .message
            .channel(),
        "work"
    );
    works(&app, "work", 0).await;
    let refused = builder()
        .connect(url.replace("p%40ss", "hunter2"))
        .await
        .unwrap_err()
        .to_string();
    assert!(
        refused.contains("authorization") && !refused.contains("hunter2"),
        "{refused}"
    );

    let (_nats, own) = server().await;
    let app = start(
        JetStream::builder()
            .connect_with(own.clone())
            .await
            .unwrap(),
        &["jobs/parallel"],
    )
    .await;
    works(&app, "work", 0).await;
    app.shutdown().await;
    api(&own, "INFO", Value::Null).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_retry_that_its_consumer_skipped_is_queued_again() {
    let (nats, plain) = server().await;
    let config =
        json!({"subjects": ["_CLOVE.retry.>"], "retention": "workqueue", "discard": "new"});
    create_stream(&plain, "CLOVE-RETRY", config).await;
    let name = format!("{BILLING}_retry");
    let subject = format!("_CLOVE.retry.{name}");
    // With another filter for a while, the consumer moves past the retry.
    create_consumer(
        &plain,
        "CLOVE-RETRY",
        &name,
        "_CLOVE.retry.other",
        json!({}),
    )
    .await;
    plain
        .request(subject.clone(), r#"{"n":1}"#.into())
        .await
        .unwrap();
    plain
        .request("_CLOVE.retry.other", "".into())
        .await
        .unwrap();
    let next = format!("$JS.API.CONSUMER.MSG.NEXT.CLOVE-RETRY.{name}");
    let mut pulled = plain.subscribe("pulled").await.unwrap();
    plain
        .publish_with_reply(next, "pulled", "".into())
        .await
        .unwrap();
    plain
        .request(pulled.next().await.unwrap().reply.unwrap(), "+ACK".into())
        .await
        .unwrap();
    create_consumer(&plain, "CLOVE-RETRY", &name, &subject, json!({})).await;

    let app = start(bus(&nats).await, &["jobs/billing"]).await;
    app.ctx().journal.wait_for_success(1).await;
    eventually("the queue to empty", async || {
        stream_info(&plain, "CLOVE-RETRY").await["state"]["messages"] == 0
    })
    .await;
    assert_eq!(app.ctx().journal.started(), [1]);
}
