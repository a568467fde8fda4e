//! Copies whose bodies are kept apart, when those bodies cannot be deleted or read.

use clove_runtime::App;
use clove_tests::Ctx;

use super::*;

/// The application may not publish to `denied`. The plain client may do anything.
async fn billing_without(denied: &str) -> (Nats, Client, App<Ctx>) {
    let limited =
        format!("user: app, password: secret, permissions: {{ publish: {{ deny: {denied:?} }} }}");
    let users = format!("users: [{{ {limited} }}, {{ user: admin, password: secret }}]");
    let nats = Nats::with_config(&format!("authorization {{ {users} }}")).await;
    let login = async_nats::ConnectOptions::with_user_and_password("admin".into(), "secret".into());
    let plain = login.connect(nats.url()).await.unwrap();
    let url = nats.url().replace("//", "//app:secret@");
    // Nothing comes back in time by its lease alone.
    let bus = Tuning::default()
        .nats()
        .ack_wait(ms(600_000))
        .connect(url)
        .await
        .unwrap();
    let app = start(bus, &["jobs/billing"]).await;
    plain
        .request("_CLOVE.bodies.kept", r#"{"n":1}"#.into())
        .await
        .unwrap();
    (nats, plain, app)
}

async fn send_copy(plain: &Client, lane: &str, body_at: &str) {
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("x-clove-body-at", body_at);
    let subject = format!("_CLOVE.retry.{BILLING}_{lane}");
    plain
        .request_with_headers(subject, headers, "".into())
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_body_that_cannot_be_deleted_fails_no_ack() {
    let logs = Logs::capture();
    let (_nats, plain, app) = billing_without("$JS.API.STREAM.MSG.DELETE.CLOVE-BODIES").await;
    send_copy(&plain, "retry", "1").await;
    app.ctx().journal.wait_for_success(1).await;
    eventually("a warning", async || {
        logs.text().contains("could not be deleted")
    })
    .await;
    wait_until_settled(&app).await;
    assert_eq!(logs.lines_with("an ack could not be written"), [""; 0]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_body_that_cannot_be_read_holds_up_no_other_message() {
    let (_nats, plain, app) = billing_without("$JS.API.STREAM.MSG.GET.CLOVE-BODIES").await;
    send_copy(&plain, "retry", "1").await;
    for n in 2..6 {
        let body = format!(r#"{{"n":{n}}}"#);
        plain
            .request(format!("_CLOVE.retry.{BILLING}_retry"), body.into())
            .await
            .unwrap();
    }
    for n in 2..6 {
        app.ctx().journal.wait_for_success(n).await;
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_copy_whose_body_was_deleted_is_a_dead_letter() {
    let (_nats, plain, app) = billing_without("nothing").await;
    for lane in ["retry", "delayed", "suspect"] {
        send_copy(&plain, lane, "99").await;
    }
    for letter in wait_for_dead(&app, 3).await {
        assert_contains!(letter.reason, "CLOVE-BODIES");
    }
    assert_eq!(app.dead_letters().purge().await.unwrap(), 3);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn headers_that_fill_max_payload_do_not_keep_a_message_from_the_dead_letters() {
    let nats = Nats::with_config("max_payload: 8192").await;
    let app = start(bus(&nats).await, &["jobs/billing"]).await;
    let job = Job::new(1).rejecting();
    let ctx = app.ctx();
    let publish = ctx.bus.events.publish("orders.created", &job);
    publish.header("large", "x".repeat(7950)).await.unwrap();
    assert_eq!(wait_for_dead(&app, 1).await[0].payload["n"], 1);
}
