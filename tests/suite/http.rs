//! axum, the probes, and tasks.

use axum::Router;
use axum::routing::get;
use clove_runtime::App;
use clove_tests::assert_contains;
use clove_tests::support::{eventually, free_port, http, ms};
use layout::Ctx;
use layout::services::log::Log;

fn routes(_: &App<Ctx>) -> Router {
    let trigger = async |ctx: Ctx| format!("{:?}", ctx.unit_of_work().await.unwrap().0);
    let slow = async |ctx: Ctx| {
        ctx.log.add("began");
        tokio::time::sleep(ms(300)).await;
        ctx.bus.events.publish("orders.paid", "ok").await.unwrap();
    };
    Router::new()
        .route("/trigger", get(trigger))
        .route("/slow", get(slow))
}

#[tokio::test]
async fn each_request_is_a_scope() {
    let port = free_port();
    let app = layout::app()
        .serve(format!("127.0.0.1:{port}"), routes)
        .start()
        .await
        .unwrap();
    app.ctx().log.take();
    let (status, body) = http(port, "GET /trigger?secret=1", "").await.unwrap();
    assert_eq!(
        (status, body.as_str()),
        (200, r#"Http { method: "GET", path: "/trigger" }"#)
    );
    assert_eq!(app.ctx().log.take(), "+tracer +work -work -tracer");

    let error = layout::app()
        .serve(format!("127.0.0.1:{port}"), routes)
        .start()
        .await
        .unwrap_err();
    assert_contains!(error, "cannot listen on", &port.to_string());
}

#[tokio::test]
async fn a_failed_eager_value_or_a_missing_layer_is_a_500() {
    let (port, log) = (free_port(), Log::with(|log| log.broken = "tracer"));
    let app = layout::app()
        .overrides(|with| with.log.set(log))
        .serve(format!("127.0.0.1:{port}"), routes)
        .start()
        .await
        .unwrap();
    assert_eq!(
        http(port, "GET /trigger", "").await.unwrap(),
        (500, String::new())
    );

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, routes(&app)).into_future());
    assert_contains!(
        http(port, "GET /trigger", "").await.unwrap().1,
        "ScopeLayer"
    );
}

#[tokio::test]
async fn a_shutdown_fails_readiness_finishes_requests_drains_and_then_tears_down() {
    let (port, probes) = (free_port(), free_port());
    let app = layout::app()
        .serve(format!("127.0.0.1:{port}"), routes)
        .serve_probes(format!("127.0.0.1:{probes}"));
    let (app, mut log) = (app.start().await.unwrap(), String::new());
    let (status, body) = http(probes, "GET /readyz", "").await.unwrap();
    assert!(status == 200 && body.contains(r#""state":"consuming""#));

    let request = tokio::spawn(http(port, "GET /slow", ""));
    eventually("the request", async || {
        app.ctx().log.take().contains("began")
    })
    .await;
    let probing = async {
        [
            http(probes, "GET /readyz", "").await.unwrap().0,
            http(probes, "GET /livez", "").await.unwrap().0,
        ]
    };
    assert_eq!(tokio::join!(app.shutdown(), probing).1, [503, 200]);
    log += &app.ctx().log.take();
    assert_eq!(request.await.unwrap().unwrap().0, 200);
    assert!(
        log.ends_with("-notifier -invoices -events") && log.contains("+work -work"),
        "{log}"
    );
    http(port, "GET /trigger", "").await.unwrap_err();
}

#[tokio::test]
async fn a_failed_task_ends_the_run_and_is_reported() {
    let log = Log::with(|_| {});
    let app = layout::app()
        .overrides(|with| with.log.set(log.clone()))
        .task("relay", async |_| Err("no database".into()));
    assert_contains!(
        app.run().await.unwrap_err(),
        "The task `relay` failed: no database"
    );
    assert!(log.take().ends_with("-events"));

    let app = layout::app()
        .task("relay", async |_| panic!("boom"))
        .start()
        .await
        .unwrap();
    eventually("liveness to fail", async || {
        !app.is_live() && !app.is_ready()
    })
    .await;
}

#[tokio::test]
async fn a_task_can_end_the_run() {
    let log = Log::with(|_| {});
    let job = async |app: App<Ctx>| {
        app.stop();
        Ok(())
    };
    layout::app()
        .overrides(|with| with.log.set(log.clone()))
        .task("job", job)
        .run()
        .await
        .unwrap();
    assert!(log.take().ends_with("-events"));
}
