//! Giving back messages that no handler has started.

use super::*;

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn an_alarm_neither_holds_up_a_release_nor_makes_a_duplicate() {
    let rabbit = Rabbit::with_config("").await;
    let plain = plain_client(&rabbit).await;
    start(patient(&rabbit).await, &["jobs/parallel"])
        .await
        .shutdown()
        .await;
    let retries = "clove:parallel:work:retry.2";
    for n in 0..4 {
        send(
            &plain,
            "",
            retries,
            &format!(r#"{{"n":{n}}}"#),
            Default::default(),
        )
        .await;
        plain
            .basic_get(retries.into(), Default::default())
            .await
            .unwrap()
            .unwrap();
    }
    let app = start(patient(&rabbit).await, &["jobs/parallel"]).await;
    app.ctx().journal.pause(true);
    publish(&app, "work", (4..8).map(Job::new)).await;
    app.ctx().journal.wait_for_runs(4).await;

    // Nothing can be published now, so a requeue is what sends the busy handlers four more.
    rabbit.set_alarm(true).await;
    plain
        .basic_nack(
            4,
            BasicNackOptions {
                multiple: true,
                requeue: true,
            },
        )
        .await
        .unwrap();
    eventually("their release", async || length(&plain, retries).await == 4).await;

    rabbit.set_alarm(false).await;
    app.ctx().journal.pause(false);
    wait_for_successes(&app, 8).await;
    publish(&app, "work", [Job::new(8).failing(1)]).await;
    app.ctx().journal.wait_for_success(8).await;
    assert_eq!(sorted(app.ctx().journal.succeeded()), Vec::from_iter(0..9));
}
