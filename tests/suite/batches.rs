//! Handlers that take many messages at once.

use clove_runtime::{MemoryBus, Outcome};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains, on_every_broker};
use tokio::time::Instant;

#[tokio::test(start_paused = true)]
async fn a_batch_runs_when_it_is_full_or_has_waited() {
    let (app, began) = (
        start(MemoryBus::new(), &["batches/singly"]).await,
        Instant::now(),
    );
    publish(&app, "bulk", (0..23).map(Job::new)).await;
    app.drain().await;
    let journal = &app.ctx().journal;
    assert_eq!(
        *journal.batches.lock().unwrap(),
        [
            (0..10).collect::<Vec<_>>(),
            (10..20).collect(),
            (20..23).collect()
        ]
    );
    assert_eq!(
        [19, 20].map(|n| journal.runs()[n].at - began),
        [ms(0), ms(50)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_failure_or_a_panic_fails_the_whole_batch_but_not_what_never_decoded() {
    for bad in [
        Job::new(1).failing(9),
        Job {
            panics: true,
            ..Job::new(1)
        },
    ] {
        let app = start(MemoryBus::new(), &["batches/together"]).await;
        app.ctx().bus.events.publish_raw("bulk", "{").await.unwrap();
        publish(&app, "bulk", [Job::new(0), bad]).await;
        app.drain().await;
        let dead = app.dead("events").unwrap();
        assert_eq!(
            dead.iter()
                .map(|letter| letter.failures)
                .collect::<Vec<_>>(),
            [0, 2, 2]
        );
        assert_contains!(dead[0].reason, "Payload failed to decode");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_does_not_wait_for_a_batch_to_fill() {
    let (app, began) = (
        start(MemoryBus::new(), &["batches/together"]).await,
        Instant::now(),
    );
    publish(&app, "bulk", (0..3).map(Job::new)).await;
    tokio::time::sleep(ms(1000)).await;
    app.shutdown().await;
    assert_eq!(
        (app.ctx().journal.succeeded(), began.elapsed()),
        (vec![0, 1, 2], ms(1000))
    );
}

#[tokio::test]
async fn dispatch_is_a_batch_of_one_and_a_wrong_index_acks_nothing() {
    let app = start(MemoryBus::new(), &["batches/singly"]).await;
    assert_eq!(
        app.dispatch("bulk", &Job::new(1)).await.unwrap(),
        Outcome::Ack
    );
    let job = Job {
        padding: "wrong index".into(),
        ..Job::new(2).failing(1)
    };
    assert!(matches!(
        app.dispatch("bulk", &job).await.unwrap(),
        Outcome::Retry { .. }
    ));
    assert!(matches!(
        app.dispatch_raw("bulk", "[").await.unwrap(),
        Outcome::Reject { .. }
    ));
    assert_eq!(app.ctx().journal.batches.lock().unwrap().len(), 2);
}

on_every_broker! {
    each_message_has_its_own_verdict_and_count,
}

async fn each_message_has_its_own_verdict_and_count(broker: Broker) {
    let app = start(
        Tuning::patient().connect(&broker.url()).await.unwrap(),
        &["batches/singly"],
    )
    .await;
    let journal = &app.ctx().journal;
    journal.pause(true);
    app.ctx()
        .bus
        .events
        .publish_raw("bulk", "not json")
        .await
        .unwrap();
    publish(
        &app,
        "bulk",
        (0..60)
            .map(|n| Job::new(n).failing(n % 4))
            .chain([Job::new(60).rejecting()]),
    )
    .await;
    journal.pause(false);

    assert_eq!(wait_for_dead(&app, 17).await.len(), 17);
    eventually("the rest", async || journal.succeeded().len() == 45).await;
    assert!((0..60).all(
        |n| journal.started().iter().filter(|run| **run == n).count() as u32 == (n % 4 + 1).min(3)
    ));
    assert_eq!(
        journal.batches.lock().unwrap().iter().map(Vec::len).max(),
        Some(10)
    );
}
