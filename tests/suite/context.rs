//! Lifetimes, triggers and teardown. The log reads `+name` for made and `-name` for destroyed.

use std::sync::Arc;

use clove_runtime::{App, ContextError, Outcome, Trigger};
use clove_tests::assert_contains;
use clove_tests::support::{eventually, ms};
use layout::Ctx;
use layout::services::log::Log;

async fn start_with(log: Arc<Log>) -> App<Ctx> {
    let app = layout::app()
        .overrides(|with| with.log.set(log.clone()))
        .drain_timeout(ms(1000))
        .start()
        .await
        .unwrap();
    assert_eq!(log.take(), "+events +invoices +notifier");
    app
}

async fn deliver(log: Arc<Log>, ending: &str) -> (Outcome, String) {
    let outcome = start_with(log.clone())
        .await
        .dispatch("orders.paid", ending)
        .await
        .unwrap();
    (outcome, log.take())
}

fn job() -> Trigger {
    Trigger::Other("job".to_owned())
}

#[tokio::test]
async fn only_eager_values_are_made_unasked() {
    assert_eq!(
        deliver(Arc::default(), "idle").await,
        (Outcome::Ack, "+tracer -tracer".to_owned())
    );
}

#[tokio::test(start_paused = true)]
async fn teardown_runs_in_reverse_however_the_handler_ends() {
    for ending in ["ok", "fail", "panic", "hang"] {
        let (outcome, log) = deliver(Arc::default(), ending).await;
        assert_eq!(
            (outcome == Outcome::Ack, log.as_str()),
            (ending == "ok", "+tracer +work -work -tracer")
        );
    }
}

#[tokio::test]
async fn eager_values_come_before_decoding() {
    let app = start_with(Arc::default()).await;
    assert_ne!(
        app.dispatch_raw("orders.paid", "{").await.unwrap(),
        Outcome::Ack
    );
    assert_eq!(app.ctx().log.take(), "+tracer -tracer");
}

#[tokio::test]
async fn a_failing_factory_fails_the_delivery() {
    for (broken, expected) in [("tracer", ""), ("work", "+tracer -tracer")] {
        let (outcome, log) = deliver(Log::with(|log| log.broken = broken), "ok").await;
        assert_contains!(
            format!("{outcome:?}"),
            "Reject",
            "the factory of",
            "failures: 1"
        );
        assert_eq!(log, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_hook_spoils_neither_the_others_nor_the_verdict() {
    for log in [
        Log::with(|log| log.panics = "work"),
        Log::with(|log| log.hangs = "work"),
    ] {
        assert_eq!(
            deliver(log, "ok").await,
            (Outcome::Ack, "+tracer +work -tracer".to_owned())
        );
    }
}

#[tokio::test]
async fn the_trigger_describes_the_delivery() {
    let (_, log) = deliver(Arc::default(), "trigger").await;
    let trigger = r#"Delivery { bus: "events", channel: "orders.paid", subscription: "billing", consumer: "billing/order_created" }"#;
    assert_contains!(log, trigger);
}

#[tokio::test]
async fn a_delivery_has_no_session() {
    let (outcome, log) = deliver(Arc::default(), "session").await;
    assert_contains!(format!("{outcome:?}"), "ScopeUnavailable", "`cart`");
    assert!(!log.contains("cart"));
}

#[tokio::test]
async fn requests_share_their_session_and_nothing_else() {
    let ctx = start_with(Arc::default()).await.ctx();
    assert!(matches!(
        ctx.tracer().await,
        Err(ContextError::ScopeUnavailable { key: "tracer", .. })
    ));
    let session = ctx.open_session(job()).await.unwrap();
    for _ in 0..2 {
        let request = session.open_request(job()).await.unwrap();
        assert_eq!(
            (
                request.cart().await.unwrap(),
                request.tracer().await.unwrap()
            ),
            (&vec![1], &job())
        );
        request.close().await;
    }
    session.close().await;
    assert_eq!(
        ctx.log.take(),
        "+tracer +cart -tracer +tracer -tracer -cart"
    );
}

#[tokio::test]
async fn a_dropped_scope_is_torn_down_and_makes_nothing_more() {
    let ctx = start_with(Arc::default()).await.ctx();
    let request = ctx.open_request(job()).await.unwrap();
    let escaped = Ctx::clone(&request);
    drop(request);
    assert!(escaped.unit_of_work().await.is_err());
    let mut log = String::new();
    eventually("the teardown", async || {
        log += &ctx.log.take();
        log.ends_with("-tracer")
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn shutdown_tears_down_abandoned_scopes_then_services_then_buses() {
    let app = start_with(Arc::default()).await;
    app.ctx()
        .bus
        .events
        .publish("orders.paid", "hang")
        .await
        .unwrap();
    for _ in 0..2 {
        app.shutdown().await;
    }
    assert_eq!(
        app.ctx().log.take(),
        "+tracer +work -work -tracer -notifier -invoices -events"
    );
    assert_eq!(app.published("events").unwrap()[1].channel, "goodbye");
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_hangs_cannot_hold_up_a_shutdown() {
    let app = start_with(Log::with(|log| log.hangs = "notifier")).await;
    let began = tokio::time::Instant::now();
    app.shutdown().await;
    assert_eq!(
        (began.elapsed(), app.ctx().log.take().as_str()),
        (ms(2000), "-invoices -events")
    );
}
