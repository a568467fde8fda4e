//! The memory bus, end to end, on a paused clock.

use clove_runtime::{Capabilities, MemoryBus, Retries};
use clove_tests::support::{Logs, ms, publish, sorted, start, wait_for_detail};
use clove_tests::{Job, assert_contains};
use tokio::time::{Instant, sleep};

#[tokio::test(start_paused = true)]
async fn retries_wait_out_their_delays_and_end_as_a_dead_letter() {
    let (app, began) = (
        start(MemoryBus::new(), &["jobs/delayed"]).await,
        Instant::now(),
    );
    let events = &app.ctx().bus.events;
    events
        .publish("work", &Job::new(1).failing(9))
        .id("m")
        .key("k")
        .header("trace", "abc")
        .await
        .unwrap();
    events.publish("work", &Job::new(2)).await.unwrap();
    app.drain().await;

    let runs: Vec<_> = app
        .ctx()
        .journal
        .runs()
        .iter()
        .map(|run| (run.n, (run.at - began).as_millis()))
        .collect();
    assert_eq!(runs, [(1, 0), (2, 0), (1, 250), (1, 750), (1, 1350)]);
    let [dead] = &app.dead("events").unwrap()[..] else {
        panic!()
    };
    assert_eq!(
        (dead.reason.as_str(), dead.failures),
        ("Retries exhausted after 4 attempt(s): boom", 4)
    );
    assert_eq!(
        (
            dead.channel.as_str(),
            dead.subscription.as_str(),
            &dead.payload["n"]
        ),
        ("work", "delayed", &1.into())
    );
    assert_eq!(
        (
            dead.message_id.as_deref(),
            dead.key.as_deref(),
            dead.headers["trace"].as_str()
        ),
        (Some("m"), Some("k"), "abc")
    );
}

#[tokio::test(start_paused = true)]
async fn patterns_expand_and_literals_do_not() {
    let app = start(MemoryBus::new(), &["jobs/hash", "jobs/star", "jobs/exact"]).await;
    for channel in ["orders", "orders.a", "orders.a.b", "user.#1", "user.x"] {
        publish(&app, channel, [Job::new(0)]).await;
    }
    app.drain().await;
    let runs = app.ctx().journal.runs();
    let mut seen: Vec<_> = runs
        .iter()
        .map(|run| format!("{} {}", run.message.subscription(), run.message.channel()))
        .collect();
    seen.sort();
    assert_eq!(
        seen,
        [
            "exact user.#1",
            "hash orders",
            "hash orders.a",
            "hash orders.a.b",
            "star orders.a"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn max_in_flight_is_one_unless_raised() {
    for (consumer, most) in [("jobs/delayed", 1), ("jobs/parallel", 4)] {
        let app = start(MemoryBus::new(), &[consumer]).await;
        publish(
            &app,
            "work",
            (0..40).map(|n| Job::new(n).sleeping(10).failing(n % 2)),
        )
        .await;
        app.drain().await;
        let journal = &app.ctx().journal;
        assert_eq!(
            (journal.most_running(), sorted(journal.succeeded())),
            (most, (0..40).collect())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn mirrored_capabilities_bring_the_brokers_boot_errors() {
    let bus = MemoryBus::new().with_capabilities(Capabilities {
        retries: Retries::Immediate,
        patterns: false,
    });
    let error = clove_tests::support::build(bus, &[])
        .start()
        .await
        .unwrap_err();
    assert_contains!(
        error,
        "`jobs/delayed` asks for a backoff",
        "`jobs/hash` subscribes to the pattern"
    );
}

#[tokio::test(start_paused = true)]
async fn a_publisher_waits_for_room_up_to_a_deadline() {
    let app = start(
        MemoryBus::new().capacity(2),
        &["jobs/email", "jobs/billing"],
    )
    .await;
    let (ctx, began) = (app.ctx(), Instant::now());
    ctx.journal.pause(true);
    publish(&app, "orders.created", (0..3).map(Job::new)).await;
    let error = ctx
        .bus
        .events
        .publish("orders.created", &Job::new(3))
        .await
        .unwrap_err();
    assert_contains!(error, "was not published", "stayed full for 5s");
    assert_eq!(began.elapsed(), ms(5000));

    let resume = async {
        sleep(ms(1000)).await;
        ctx.journal.pause(false);
    };
    tokio::join!(publish(&app, "orders.created", [Job::new(4)]), resume);
    app.drain().await;
    assert_eq!(sorted(ctx.journal.succeeded()), [0, 0, 1, 1, 2, 2, 4, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_can_publish_to_its_own_full_queue() {
    let app = start(MemoryBus::new().capacity(8), &["jobs/tree"]).await;
    app.ctx().journal.pause(true);
    publish(&app, "tree", [Job::new(0)]).await;
    app.ctx().journal.wait_for_runs(1).await;
    publish(&app, "tree", (0..8).map(|_| Job::new(1))).await;
    app.ctx().journal.pause(false);
    app.drain().await;
    assert_eq!(
        (
            app.ctx().journal.succeeded().len(),
            app.dead("events").unwrap().len()
        ),
        (25, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_floods_its_own_queue_fails_and_does_not_hang() {
    let app = start(MemoryBus::new().capacity(2), &["jobs/tree"]).await;
    publish(&app, "tree", [Job::new(6)]).await;
    app.drain().await;
    assert_contains!(app.dead("events").unwrap()[0].reason, "stayed full");
}

#[tokio::test(start_paused = true)]
async fn records_are_bounded_in_number_and_in_size() {
    let app = start(MemoryBus::new(), &["jobs/email"]).await;
    publish(
        &app,
        "orders.created",
        (0..100_050).map(|n| Job::new(n).rejecting()),
    )
    .await;
    app.drain().await;
    let (published, dead) = (
        app.published("events").unwrap(),
        app.dead("events").unwrap(),
    );
    assert_eq!(
        (published.len(), dead.len(), &dead[0].payload["n"]),
        (10_000, 100_000, &50.into())
    );
    for _ in 0..10 {
        app.ctx()
            .bus
            .events
            .publish_raw("big", vec![0; 4_000_000])
            .await
            .unwrap();
    }
    assert_eq!(app.published("events").unwrap().len(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_long_delivery_is_logged_and_shown_until_it_ends() {
    let (logs, app) = (
        Logs::capture(),
        start(MemoryBus::new(), &["jobs/email"]).await,
    );
    app.ctx()
        .bus
        .events
        .publish("orders.created", &Job::new(1).sleeping(80_000))
        .id("slow-one")
        .await
        .unwrap();
    wait_for_detail(&app, "slow-one").await;
    app.drain().await;
    assert_eq!(
        (
            logs.lines_with("has been running").len(),
            &app.health()[0].detail
        ),
        (1, &None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_errors_ends_with_the_count_of_lines_left_out() {
    let logs = Logs::capture();
    let app = start(MemoryBus::new(), &["jobs/email"]).await;
    publish(
        &app,
        "orders.created",
        (0..200).map(|n| Job::new(n).failing(1)),
    )
    .await;
    app.drain().await;
    sleep(ms(3000)).await;
    assert_eq!(logs.lines_with("rejected: boom").len(), 20);
    assert_eq!(
        logs.lines_with("180 more line(s)").len(),
        1,
        "{}",
        logs.text()
    );
}

/// On a paused clock, each timer costs real time. A drain that polled would set millions here.
#[tokio::test(start_paused = true)]
async fn a_drain_sleeps_through_a_long_backoff() {
    let app = start(MemoryBus::new(), &["jobs/patient"]).await;
    publish(&app, "work", [Job::new(1).failing(1)]).await;
    let mut drain = std::pin::pin!(app.drain());
    let mut polls = 0;
    std::future::poll_fn(|context| {
        polls += 1;
        drain.as_mut().poll(context)
    })
    .await;
    assert_eq!(app.ctx().journal.succeeded(), [1]);
    assert!(polls < 500, "the drain woke {polls} times");
}
