//! Metrics and traces, through real recorders and exporters.

use clove_runtime::redis::RedisPubSub;
use clove_runtime::{MemoryBus, State};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};
use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing_subscriber::prelude::*;

#[tokio::test(start_paused = true)]
async fn deliveries_and_publishes_are_counted_under_bounded_labels() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let app = start(MemoryBus::new(), &["jobs/billing", "jobs/star"]).await;
    app.ctx().journal.pause(true);
    publish(
        &app,
        "orders.created",
        [
            Job::new(0).sleeping(2000),
            Job::new(1).failing(1),
            Job::new(2).rejecting(),
        ],
    )
    .await;
    app.ctx().bus.events.publish("", &0).await.unwrap_err();
    app.ctx().journal.wait_for_runs(2).await;
    assert_contains!(
        recorder.handle().render(),
        r#"clove_in_flight{bus="events",consumer="jobs/billing"} 1"#
    );
    app.ctx().journal.pause(false);
    app.drain().await;

    let (text, billing) = (
        recorder.handle().render(),
        r#"{bus="events",consumer="jobs/billing""#,
    );
    for line in [
        r#"deliveries_total$,outcome="ack"} 2"#,
        r#"deliveries_total$,outcome="retry"} 1"#,
        r#"deliveries_total$,outcome="reject"} 1"#,
        "in_flight$} 0",
        "duration_seconds_count$} 4",
        "duration_seconds_sum$} 2",
    ] {
        assert_contains!(text, &line.replace('$', billing));
    }
    assert_contains!(
        text,
        r#"publishes_total{bus="events",outcome="confirmed"} 3"#,
        r#"outcome="failed"} 1"#
    );
    assert!(!text.contains("orders."));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn an_outage_is_counted_and_fails_readiness_but_not_liveness() {
    let (recorder, mut redis) = (
        PrometheusBuilder::new().build_recorder(),
        Redis::start().await,
    );
    let _installed = metrics::set_default_local_recorder(&recorder);
    let app = start(
        RedisPubSub::builder()
            .capacity(1)
            .connect(redis.url())
            .await
            .unwrap(),
        &["jobs/email"],
    )
    .await;
    app.ctx().journal.pause(true);
    publish(&app, "orders.created", [Job::new(0)]).await;
    app.ctx().journal.wait_for_runs(1).await;
    publish(&app, "orders.created", (1..5).map(Job::new)).await;
    wait_for_detail(&app, "3 in all").await;
    assert!(app.is_ready());
    redis.process.kill();
    wait_for_state(&app, State::Reconnecting).await;
    assert!(app.is_live() && !app.is_ready());
    let labels = r#"{bus="events",consumer="jobs/email"}"#;
    assert_contains!(
        recorder.handle().render(),
        &format!("reconnects_total{labels} 1"),
        &format!("dropped_total{labels} 3")
    );
}

async fn traced(work: impl Future<Output = ()>) -> Vec<SpanData> {
    let (_logs, exporter) = (Logs::capture(), InMemorySpanExporter::default());
    let provider = SdkTracerProvider::builder()
        .with_simple_exporter(exporter.clone())
        .build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _installed = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    work.await;
    exporter.get_finished_spans().unwrap()
}

fn attribute(span: &SpanData, name: &str) -> String {
    span.attributes
        .iter()
        .find(|it| it.key.as_str() == name)
        .map(|it| it.value.to_string())
        .unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn one_trace_runs_through_retries_and_into_what_a_handler_publishes() {
    let spans = traced(async {
        let app = start(MemoryBus::new(), &["jobs/tree", "jobs/billing"]).await;
        app.ctx()
            .bus
            .events
            .publish("orders.created", &Job::new(0).failing(1))
            .id("m1")
            .await
            .unwrap();
        publish(&app, "tree", [Job::new(1)]).await;
        app.drain().await;
    });
    let spans = spans.await;
    let named = |name: &str| {
        spans
            .iter()
            .filter(|span| span.name == name)
            .collect::<Vec<_>>()
    };
    let ([send], [failed, retried]) = (
        &named("send orders.created")[..],
        &named("process orders.created")[..],
    ) else {
        panic!("{spans:#?}")
    };
    assert_eq!(
        (&send.span_kind, &retried.span_kind),
        (&SpanKind::Producer, &SpanKind::Consumer)
    );
    assert_eq!(
        [failed.parent_span_id, retried.parent_span_id],
        [send.span_context.span_id(); 2]
    );
    assert_eq!(
        (
            &failed.status,
            &retried.status,
            attribute(failed, "error.type")
        ),
        (&Status::error("retry"), &Status::Unset, "retry".into())
    );
    let names = [
        "system",
        "operation.type",
        "destination.name",
        "consumer.group.name",
        "message.id",
    ];
    assert_eq!(
        names.map(|name| attribute(retried, &format!("messaging.{name}"))),
        ["clove", "process", "orders.created", "billing", "m1"]
    );

    let tree = [named("send tree"), named("process tree")].concat();
    assert!(
        tree.len() == 6
            && tree
                .iter()
                .all(|span| span.span_context.trace_id() == tree[0].span_context.trace_id())
    );
    assert_ne!(
        tree[0].span_context.trace_id(),
        send.span_context.trace_id()
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_links_to_its_publishers_and_a_broken_context_is_ignored() {
    let spans = traced(async {
        let app = start(MemoryBus::new(), &["batches/singly"]).await;
        app.dispatch("bulk", &Job::new(0))
            .header("traceparent", "garbage")
            .await
            .unwrap();
        publish(&app, "bulk", (0..3).map(Job::new)).await;
        app.drain().await;
    });
    let links: Vec<_> = spans
        .await
        .iter()
        .filter(|span| span.name == "process bulk")
        .map(|span| span.links.len())
        .collect();
    assert_eq!(links, [0, 3]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_bus_without_headers_still_publishes() {
    let redis = Redis::start().await;
    let spans = traced(async {
        let app = start(
            RedisPubSub::connect(redis.url()).await.unwrap(),
            &["jobs/email"],
        )
        .await;
        publish(&app, "orders.created", [Job::new(1)]).await;
        app.ctx().journal.wait_for_success(1).await;
    });
    assert_eq!(attribute(&spans.await[0], "messaging.system"), "redis");
}
