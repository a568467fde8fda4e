//! Working with clients that are not Clove.

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn plain_clients_can_send_and_receive() {
    let rabbit = Rabbit::with_config("").await;
    let (app, plain) = (
        start(
            RabbitMq::connect(rabbit.url()).await.unwrap(),
            &["jobs/delayed", "jobs/email"],
        )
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
    app.ctx()
        .bus
        .events
        .publish("news.today", &[1])
        .id("m1")
        .header("trace", "abc")
        .await
        .unwrap();
    let sent = take(&plain, "outside").await;
    assert_eq!(
        (
            &sent.data[..],
            sent.properties.message_id(),
            sent.properties.delivery_mode()
        ),
        (&b"[1]"[..], &Some("m1".into()), &Some(2))
    );
    assert_eq!(
        sent.properties.headers().as_ref().unwrap().inner()["trace"],
        AMQPValue::LongString("abc".into())
    );

    assert_eq!(
        sent.properties.content_type(),
        &Some("application/json".into())
    );

    // `CC` would send each retry to the other subscription's queue, and `expiration` would drop it.
    let (mut headers, binary) = (
        FieldTable::default(),
        AMQPValue::ByteArray(vec![0xff, 0].into()),
    );
    headers.insert(
        "CC".into(),
        AMQPValue::FieldArray(
            vec![AMQPValue::LongString("clove:email:orders.created".into())].into(),
        ),
    );
    headers
        .insert("binary".into(), binary.clone())
        .insert("count".into(), AMQPValue::LongInt(7));
    headers.insert(
        "x-clove-channel".into(),
        AMQPValue::LongString("forged".into()),
    );
    let properties = BasicProperties::default()
        .with_headers(headers)
        .with_expiration("60000".into())
        .with_correlation_id("c".into());
    send(
        &plain,
        "clove",
        "work",
        "\u{feff}{\"n\":1,\"fails\":9}",
        properties,
    )
    .await;
    let dead = take(&plain, "clove:delayed:work:dead.2").await.properties;

    let runs = app.ctx().journal.runs();
    assert!(
        runs.len() == 4
            && runs
                .iter()
                .all(|run| run.message.channel() == "work" && run.message.id().is_none())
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
        assert_eq!(
            stored[format!("x-clove-{name}").as_str()],
            AMQPValue::LongString(value.into())
        );
    }
}
