//! What an application's own tests use.

use clove_runtime::{MemoryBus, Outcome, State};
use clove_tests::support::{build, publish};
use clove_tests::{Job, assert_contains};
use layout::services::billing::invoices::Invoices;

use crate::conformance::Toy;

#[tokio::test]
async fn consumers_can_be_held_back_and_started_later() {
    let app = build(MemoryBus::new(), &["jobs/email"])
        .start_consumers(false)
        .start()
        .await
        .unwrap();
    assert_eq!(app.health()[0].state, State::Stopped);
    publish(&app, "orders.created", [Job::new(1)]).await;
    for _ in 0..2 {
        app.start_consumers().await.unwrap();
    }
    publish(&app, "orders.created", [Job::new(2)]).await;
    app.drain().await;
    assert_eq!(
        (
            app.ctx().journal.started(),
            app.published("events").unwrap().len()
        ),
        (vec![2], 2)
    );
}

#[tokio::test]
async fn dispatch_uses_no_bus_and_acts_on_no_verdict() {
    let app = build(MemoryBus::new(), &["jobs/email"])
        .start()
        .await
        .unwrap();
    let outcome = app
        .dispatch("orders.created", &Job::new(1).rejecting())
        .id("i")
        .key("k")
        .await
        .unwrap();
    assert!(matches!(outcome, Outcome::Reject { .. }));
    assert!(app.published("events").unwrap().is_empty() && app.dead("events").unwrap().is_empty());
    let message = &app.ctx().journal.runs()[0].message;
    assert_eq!(
        (message.id(), message.key(), message.subscription()),
        (Some("i"), Some("k"), "email")
    );
}

#[tokio::test]
async fn dispatch_needs_exactly_one_consumer() {
    let app = layout::app().start().await.unwrap();
    let several = app.dispatch("orders.created", "ok").await.unwrap_err();
    assert_contains!(
        several,
        "several consumers",
        "src/consumers/billing/mod.rs:6",
        "order_created.rs:6"
    );
    assert_contains!(
        app.dispatch("nowhere", "ok").await.unwrap_err(),
        "no consumer matches",
        "\"orders.*\""
    );
    assert_eq!(
        app.dispatch("orders.created", "ok")
            .bus("events")
            .await
            .unwrap(),
        Outcome::Ack
    );
    assert_eq!(
        app.dispatch("orders.paid", "ok").await.unwrap(),
        Outcome::Ack
    );
}

#[tokio::test]
async fn records_are_only_for_memory_buses() {
    let app = build(Toy::default(), &["jobs/email"])
        .start()
        .await
        .unwrap();
    assert_contains!(
        app.published("events").unwrap_err(),
        "not a MemoryBus",
        "src/bus/events.rs"
    );
    assert_contains!(app.dead("evnets").unwrap_err(), "no bus `evnets`", "events");
}

#[tokio::test]
async fn an_override_replaces_a_factory() {
    let app = layout::app().overrides(|with| {
        with.billing_invoices.set(Invoices { most: 1 });
        with.bus.events.set(MemoryBus::new());
    });
    let ctx = app.start().await.unwrap().ctx();
    assert_eq!(
        (ctx.billing_invoices.most, ctx.log.take().as_str()),
        (1, "+notifier")
    );
}
