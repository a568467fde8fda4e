//! Decoding, validation and publishing.

use clove_runtime::{App, Bus, MemoryBus, Outcome};
use clove_tests::consumers::payloads::{ORDER_PLACED, Order};
use clove_tests::support::start;
use clove_tests::{Ctx, assert_contains};
use serde_json::{Value, json};

async fn app() -> App<Ctx> {
    start(MemoryBus::new(), &["payloads"]).await
}

/// Bad payloads are rejected on their first delivery, though the consumers have retries.
async fn reason(channel: &str, body: impl Into<Vec<u8>>) -> String {
    match app()
        .await
        .dispatch_raw(channel, body.into())
        .await
        .unwrap()
    {
        Outcome::Reject {
            reason,
            failures: 0,
        } => reason,
        other => panic!("{other:?}"),
    }
}

fn echoes(app: &App<Ctx>) -> Vec<Value> {
    app.published("events")
        .unwrap()
        .into_iter()
        .filter(|it| it.channel == "echo")
        .map(|it| it.payload)
        .collect()
}

#[tokio::test]
async fn other_producers_json_gives_the_same_payload() {
    let forms = [
        "{\"orderId\":\"é/日🎉\",\"total\":10}",
        "\u{feff}{\"orderId\":\"é/日🎉\",\"total\":10.0}",
        "\r\n{\r\n\t\"total\" : 1e1,\r\n\t\"orderId\" : \"é/日🎉\"\r\n}\r\n",
        r#"{"order\u0049d":"\u00e9\/\u65e5\ud83c\udf89","total":10,"extra":{"a":[null]}}"#,
    ];
    let app = app().await;
    for form in forms {
        assert_eq!(
            app.dispatch_raw("typed", form).await.unwrap(),
            Outcome::Ack,
            "{form}"
        );
    }
    assert_eq!(
        echoes(&app),
        vec![json!({"orderId": "é/日🎉", "total": 10.0, "lines": []}); forms.len()]
    );
}

#[tokio::test]
async fn what_is_not_json_fails_to_decode() {
    let utf16: Vec<u8> = "\u{feff}{}"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let deep = format!(
        r#"{{"orderId":"o1","total":1,"x":{}{}}}"#,
        "[".repeat(100_000),
        "]".repeat(100_000)
    );
    let cases: [(&[u8], &str); 9] = [
        (br#"{"orderId":"o1","total":NaN}"#, "no NaN"),
        (br#"{"orderId":"o1","total":-Infinity}"#, "no NaN"),
        (b"", "empty"),
        (b"{not json", "not valid JSON"),
        (br#"{"total":"x", oops"#, "not valid JSON"),
        (b"{\"orderId\":\"\xff\",\"total\":1}", "utf-8"),
        (&utf16, "UTF-16"),
        (deep.as_bytes(), "nested too deep"),
        (&[b' '; 8 * 1024 * 1024 + 1], "too large"),
    ];
    for (body, cause) in cases {
        let reason = reason("typed", body).await;
        assert!(
            reason.starts_with("Payload failed to decode: ") && reason.contains(cause),
            "{reason}"
        );
    }
}

#[tokio::test]
async fn a_wrong_shape_names_the_field_and_not_its_value() {
    let wrong = r#"{"orderId":"o1","total":1,"lines":[{"quantity":"4111-1111"}]}"#;
    let expected =
        "Payload failed validation: lines[0].quantity: invalid type: string, expected u32";
    assert_eq!(reason("typed", wrong).await, expected);
    assert_eq!(
        reason("typed", r#"{"total":1}"#).await,
        "Payload failed validation: missing field `orderId`"
    );
}

#[tokio::test]
async fn a_schema_is_enforced_only_where_asked_for() {
    let broken = r#"{"orderId":"§","total":-4111,"lines":[{"quantity":0}]}"#;
    let reason = reason("schema", broken).await;
    assert_contains!(
        reason,
        "Payload failed validation: ",
        "orderId: ",
        "total: ",
        "lines[0].quantity: ",
        "minimum"
    );
    assert!(
        !reason.contains("4111") && !reason.contains('§'),
        "{reason}"
    );

    let app = app().await;
    assert_eq!(
        app.dispatch_raw("schema", r#"{"orderId":"o1","total":0}"#)
            .await
            .unwrap(),
        Outcome::Ack
    );
    assert_eq!(
        app.dispatch_raw("typed", broken).await.unwrap(),
        Outcome::Ack
    );
    assert_eq!(
        app.dispatch_raw("typed", r#"{"id":"an alias","total":1}"#)
            .await
            .unwrap(),
        Outcome::Ack
    );
}

#[tokio::test]
async fn a_check_written_by_hand_can_refuse_or_normalise() {
    let free = reason("inspected", r#"{"orderId":"o1","total":0}"#).await;
    assert_eq!(free, "Payload failed validation: total must not be zero");
    let app = app().await;
    assert_eq!(
        app.dispatch("inspected", &json!({"orderId": "o1", "total": 1}))
            .await
            .unwrap(),
        Outcome::Ack
    );
    app.dispatch("normalised", &["A", "É"]).await.unwrap();
    assert_eq!(echoes(&app), [json!(["a", "é"])]);
}

#[tokio::test]
async fn the_message_after_a_bad_one_is_handled() {
    let app = app().await;
    let events = &app.ctx().bus.events;
    events.publish_raw("typed", "{oops").await.unwrap();
    events
        .publish(
            ORDER_PLACED,
            &Order {
                order_id: "o1".into(),
                total: 1.0,
                lines: vec![],
            },
        )
        .await
        .unwrap();
    app.drain().await;
    assert_eq!(
        (echoes(&app).len(), &app.dead("events").unwrap()[0].body[..]),
        (1, &b"{oops"[..])
    );
}

#[tokio::test]
async fn a_bus_can_replace_json_both_ways() {
    let backwards = |bytes: &[u8]| bytes.iter().rev().copied().collect::<Vec<_>>();
    let bus = MemoryBus::new().codec(
        move |value| serde_json::to_vec(value).map(|json| backwards(&json)),
        move |body| serde_json::from_slice(&backwards(body)),
    );
    let app = start(bus, &["payloads"]).await;
    let events = &app.ctx().bus.events;
    events.publish("normalised", &["AB"]).await.unwrap();
    events.publish("normalised", &[7]).await.unwrap();
    events.publish_raw("normalised", "[]").await.unwrap();
    app.drain().await;

    assert_eq!(
        (echoes(&app), &app.published("events").unwrap()[0].body[..]),
        (vec![json!(["ab"])], &br#"]"BA"["#[..])
    );
    let dead = app.dead("events").unwrap();
    assert_contains!(
        dead[0].reason,
        "Payload failed validation: [0]: invalid type: integer"
    );
    assert_contains!(dead[1].reason, "Payload failed to decode: ");
}

#[tokio::test]
async fn publish_refuses_what_no_consumer_could_take() {
    let app = start(MemoryBus::new().max_payload(1000), &["payloads"]).await;
    let events = &app.ctx().bus.events;
    let deep = (0..200).fold(json!(0), |inner, _| json!([inner]));
    let refusals = [
        (events.publish("a", &"x".repeat(999)).await, "1001 bytes"),
        (events.publish("a", &deep).await, "nested too deep"),
        (events.publish("", &1).await, "name is empty"),
        (
            events.publish("a", &1).header("x-clove-attempt", "9").await,
            "reserved",
        ),
        (
            events.publish("a", &1).header("X-CLOVE-x", "9").await,
            "reserved",
        ),
        (
            events.publish("a", &1).key("k".repeat(70_000)).await,
            "over the limit of 32768",
        ),
    ];
    for (result, cause) in refusals {
        let error = result.unwrap_err();
        assert!(error.is_invalid() && !error.is_outcome_unknown());
        assert_contains!(error, cause);
    }
    events.publish("a", &"x".repeat(998)).await.unwrap();
    assert_eq!(app.published("events").unwrap().len(), 1);
}

#[tokio::test]
async fn a_whole_number_with_a_fraction_is_an_integer() {
    let app = app().await;
    let body = r#"[{"method":"Card","ids":[7.0, 1e3, 2.50E1, 9007199254740993.0],"note":"7.0"}]"#;
    assert_eq!(
        app.dispatch_raw("payments", body).await.unwrap(),
        Outcome::Ack
    );
    assert_eq!(
        echoes(&app),
        [json!([[7, 1000, 25, 9_007_199_254_740_993_u64]])]
    );
    let order = r#"{"orderId":"o1","total":1,"lines":[{"quantity":2.0}]}"#;
    assert_eq!(
        app.dispatch_raw("schema", order).await.unwrap(),
        Outcome::Ack
    );

    for inexact in ["7.5", "7.0000000000000000001", "1e-1"] {
        let body = format!(r#"{{"orderId":"o1","total":1,"lines":[{{"quantity":{inexact}}}]}}"#);
        assert_contains!(
            reason("typed", body).await,
            "lines[0].quantity",
            "expected u32"
        );
    }
}

#[tokio::test]
async fn integers_over_64_bits_keep_every_digit() {
    let app = app().await;
    let ids = [u128::MAX - 1, u128::MAX];
    assert_eq!(app.dispatch("ids", &ids).await.unwrap(), Outcome::Ack);
    assert_eq!(echoes(&app), [json!(ids.map(|id| id.to_string()))]);
    assert_contains!(
        reason("ids", format!("[{0},{0}]", u128::MAX)).await,
        "unique"
    );
}

#[tokio::test]
async fn an_unknown_variant_names_its_tag() {
    let outer = reason("payments", r#"[{"ids":[],"method":"Cheque"}]"#).await;
    assert_contains!(outer, "[0].method: unknown variant, expected `Card`");
    let inner = r#"[{"ids":[],"method":"Card","wallet":{"kind":"Watch"}}]"#;
    assert_contains!(
        reason("payments", inner).await,
        "[0].wallet.kind: unknown variant"
    );
}

#[tokio::test]
async fn messagepack_keeps_a_binary_field() {
    let app = app().await;
    let body: &[u8] = b"\x81\xa5image\xc4\x02\xff\x00";
    assert_eq!(app.dispatch_raw("scans", body).await.unwrap(), Outcome::Ack);
    assert_eq!(app.published("events").unwrap()[0].body, body);
    assert_contains!(
        reason("scans", b"\x81\xa5image\xc3").await,
        "MessagePack at image"
    );
    let deep = [&b"\x81\xa1x"[..], &[0x91; 100_000]].concat();
    assert_contains!(reason("scans", deep).await, "depth limit");
}
