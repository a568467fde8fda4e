//! Booting: names, checks, the report, health.

use clove_runtime::MemoryBus;
use clove_tests::assert_contains;
use clove_tests::support::Logs;
use layout::services::log::Log;

#[tokio::test]
async fn the_report_has_every_problem_with_its_files() {
    let logs = Logs::capture();
    let error = misconfigured::app().start().await.unwrap_err();
    assert_eq!(
        format!("{error:?}\n"),
        include_str!("../fixtures/boot_report.txt")
    );
    assert_eq!(error.problems().len(), 5);
    assert_eq!(logs.lines_with("consuming"), [""; 0]);
}

#[tokio::test]
async fn names_come_from_the_module_tree() {
    let logs = Logs::capture();
    let app = layout::app().start().await.unwrap();
    let names: Vec<_> = app
        .health()
        .into_iter()
        .map(|row| format!("{} on {}", row.consumer, row.bus))
        .collect();
    let expected = [
        "billing/inline on rabbit_orders",
        "billing/order_created on events",
        "match/first on async",
        "match/second on async",
    ];
    assert_eq!(names, expected);
    assert_eq!(logs.lines_with("consuming").len(), expected.len());

    let ctx = app.ctx();
    assert_eq!(
        (*ctx.r#type, *ctx.limits, ctx.billing_invoices.most),
        ("keyword", 7, 7)
    );
    ctx.bus.rabbit_orders.publish("x", &1).await.unwrap();
    ctx.bus.r#async.publish("x", &1).await.unwrap();
    let counts = ["events", "rabbit_orders", "async"].map(|bus| app.published(bus).unwrap().len());
    assert_eq!(counts, [0, 1, 1]);
}

#[tokio::test]
async fn a_failed_boot_tears_down_what_it_made() {
    let log = Log::with(|log| log.broken = "notifier");
    let error = layout::app()
        .overrides(|with| with.log.set(log.clone()))
        .start()
        .await
        .unwrap_err();
    assert_contains!(
        error,
        "`notifier` could not be created",
        "postgres://***@db/shop",
        "src/services/notifier.rs:10"
    );
    assert_eq!(log.take(), "+events +invoices -invoices -events");
}

#[tokio::test]
async fn what_needs_a_failed_value_is_not_reported_too() {
    let log = Log::with(|log| log.broken = "invoices");
    let error = layout::app()
        .overrides(|with| with.log.set(log))
        .start()
        .await
        .unwrap_err();
    assert_eq!(error.problems().len(), 1, "{error}");
}

#[tokio::test]
async fn health_is_a_serializable_row_for_each_subscription() {
    let app = layout::app()
        .only(["billing/order_created"])
        .start()
        .await
        .unwrap();
    let mut rows = serde_json::to_value(app.health()).unwrap();
    assert!(rows[0]["since"].take().as_str().unwrap().ends_with('Z'));
    let row = serde_json::json!({
        "bus": "events", "consumer": "billing/order_created", "channel": "orders.*", "subscription": "billing",
        "state": "consuming", "detail": null, "since": null,
    });
    assert_eq!(rows, serde_json::json!([row]));
    app.shutdown().await;
    assert_eq!(
        serde_json::to_value(app.health()).unwrap()[0]["state"],
        "stopped"
    );
}

#[tokio::test]
async fn consumers_are_selected_by_name_or_folder() {
    let selected = async |only: &[&str], except: &[&str]| {
        let app = layout::app()
            .only(only.iter().copied())
            .except(except.iter().copied())
            .start()
            .await;
        app.map(|app| {
            app.health()
                .into_iter()
                .map(|row| row.consumer)
                .collect::<Vec<_>>()
                .join(" ")
        })
    };
    assert_eq!(
        selected(&["billing/"], &["billing/inline"]).await.unwrap(),
        "billing/order_created"
    );
    assert_eq!(
        selected(&[], &["billing"]).await.unwrap(),
        "match/first match/second"
    );
    assert_contains!(
        selected(&["bill"], &[]).await.unwrap_err(),
        "`bill`",
        "billing/order_created"
    );
    assert_contains!(
        selected(&["match"], &["match"]).await.unwrap_err(),
        "removes every consumer"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_application_can_be_started_and_used_from_any_task() {
    let task = tokio::spawn(async {
        let app = layout::app()
            .overrides(|with| with.bus.events.set(MemoryBus::new()))
            .start()
            .await
            .unwrap();
        let ctx = app.ctx();
        tokio::spawn(async move { ctx.bus.events.publish("orders.x", "fail").await })
            .await
            .unwrap()
            .unwrap();
        app.drain().await;
        app.dead("events").unwrap().len()
    });
    assert_eq!(task.await.unwrap(), 1);
}
