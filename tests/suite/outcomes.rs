//! How a handler's ending becomes a verdict.

use clove_runtime::{App, Capabilities, MemoryBus, Outcome, Retries};
use clove_tests::support::{Logs, build, ms, publish, start};
use clove_tests::{Ctx, Job, assert_contains};

async fn idle() -> App<Ctx> {
    clove_tests::app()
        .start_consumers(false)
        .start()
        .await
        .unwrap()
}

async fn verdict(channel: &str, subscription: &str, job: Job, failures: u32) -> Outcome {
    idle()
        .await
        .dispatch(channel, &job)
        .subscription(subscription)
        .failures(failures)
        .await
        .unwrap()
}

fn rejected(reason: &str, failures: u32) -> Outcome {
    Outcome::Reject {
        reason: reason.to_owned(),
        failures,
    }
}

#[tokio::test]
async fn returning_acks() {
    assert_eq!(
        verdict("orders.created", "billing", Job::new(1), 0).await,
        Outcome::Ack
    );
}

#[tokio::test]
async fn failing_asks_for_a_retry_to_this_subscription_with_the_counter_stamped() {
    let (app, job) = (idle().await, Job::new(1).failing(9));
    let outcome = app
        .dispatch("orders.created", &job)
        .subscription("billing")
        .header("trace", "abc")
        .await
        .unwrap();
    let Outcome::Retry {
        subscription,
        delay,
        headers,
        failures,
        ..
    } = outcome
    else {
        panic!("{outcome:?}")
    };
    assert_eq!((subscription, delay, failures), ("billing", ms(0), 1));
    assert_eq!(
        serde_json::to_string(&headers).unwrap(),
        r#"{"trace":"abc","x-clove-attempt":"2"}"#
    );
}

#[tokio::test]
async fn the_last_attempt_rejects() {
    let outcome = verdict("orders.created", "billing", Job::new(1).failing(9), 2).await;
    assert_eq!(
        outcome,
        rejected("Retries exhausted after 3 attempt(s): boom", 3)
    );
}

#[tokio::test]
async fn without_a_retry_option_there_is_one_attempt() {
    assert_eq!(
        verdict("orders.created", "email", Job::new(1).failing(9), 0).await,
        rejected("boom", 1)
    );
}

#[tokio::test]
async fn reject_skips_the_remaining_attempts() {
    assert_eq!(
        verdict("orders.created", "billing", Job::new(1).rejecting(), 1).await,
        rejected("unknown tenant", 1)
    );
}

#[tokio::test]
async fn a_panic_is_a_failure_like_any_other() {
    let job = Job {
        panics: true,
        ..Job::new(7)
    };
    assert!(matches!(
        verdict("orders.created", "billing", job.clone(), 0).await,
        Outcome::Retry { .. }
    ));
    assert_eq!(
        verdict("orders.created", "email", job, 0).await,
        rejected("panicked: job 7 panicked", 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_a_failure() {
    assert_eq!(
        verdict("work", "limited", Job::new(1).sleeping(4999), 0).await,
        Outcome::Ack
    );
    let outcome = verdict("work", "limited", Job::new(1).sleeping(5001), 1).await;
    assert_eq!(
        outcome,
        rejected(
            "Retries exhausted after 2 attempt(s): the handler timed out after 5s",
            2
        )
    );
}

#[tokio::test]
async fn the_backoff_grows_to_its_cap_and_jitters_by_default() {
    let delay = async |subscription, failures| match verdict(
        "work",
        subscription,
        Job::new(1).failing(9),
        failures,
    )
    .await
    {
        Outcome::Retry { delay, .. } => delay,
        other => panic!("{other:?}"),
    };
    assert_eq!(
        [
            delay("delayed", 0).await,
            delay("delayed", 1).await,
            delay("delayed", 2).await
        ],
        [250, 500, 600].map(ms)
    );
    let jittered = [delay("patient", 0).await, delay("patient", 0).await];
    assert!(
        jittered[0] != jittered[1]
            && jittered
                .iter()
                .all(|it| (1800..=3600).contains(&it.as_secs()))
    );
}

#[tokio::test]
async fn the_counter_arrives_in_a_header_that_the_handler_does_not_see() {
    let (app, job) = (idle().await, Job::new(1));
    for counter in ["3", "-1", "soon", "99999999999"] {
        let dispatch = app.dispatch("orders.created", &job).subscription("billing");
        dispatch
            .header("x-clove-attempt", counter)
            .header("X-Clove-Other", "x")
            .await
            .unwrap();
    }
    let runs = app.ctx().journal.runs();
    assert_eq!(
        runs.iter()
            .map(|run| run.message.attempt())
            .collect::<Vec<_>>(),
        [3, 1, 1, 1]
    );
    assert!(runs.iter().all(|run| run.message.headers().is_empty()));
}

#[tokio::test]
async fn a_bus_that_never_retries_allows_only_one_attempt() {
    let bus = MemoryBus::new().with_capabilities(Capabilities {
        retries: Retries::None,
        patterns: false,
    });
    let Err(refusal) = build(bus.clone(), &["jobs/billing"]).start().await else {
        panic!("a consumer with three attempts started")
    };
    assert_contains!(refusal, "asks for 3 attempts", "never redelivers");

    let app = start(bus, &["jobs/email"]).await;
    publish(&app, "orders.created", [Job::new(1).failing(1)]).await;
    app.drain().await;
    assert_eq!(app.ctx().journal.started(), [1]);
    assert_eq!(app.dead("events").unwrap().len(), 1);
}

#[tokio::test]
async fn a_reject_survives_other_error_libraries() {
    assert_eq!(
        idle()
            .await
            .dispatch("wrapped", "no such tenant")
            .await
            .unwrap(),
        rejected("no such tenant", 0)
    );
}

#[tokio::test]
async fn a_reason_is_cut_hides_passwords_and_cannot_forge_a_log_line() {
    let (logs, app) = (Logs::capture(), idle().await);
    let text = format!(
        "redis://u:hunter2@host\nERROR forged\x1b[2J{}",
        "é".repeat(100_000)
    );
    let Outcome::Reject { reason, .. } = app.dispatch("wrapped", &text).await.unwrap() else {
        panic!()
    };
    assert!(reason.starts_with("redis://***@host\n") && reason.len() < 4096);
    assert_contains!(
        logs.lines_with("rejected")[0],
        "host\\nERROR forged\\u{1b}[2J"
    );
}

#[tokio::test]
async fn failures_are_logged_in_a_span_at_a_bounded_rate() {
    let logs = Logs::capture();
    let app = build(MemoryBus::new(), &["jobs/email"])
        .start()
        .await
        .unwrap();
    app.ctx()
        .bus
        .events
        .publish("orders.created", &Job::new(0).rejecting())
        .id("m-1")
        .await
        .unwrap();
    publish(
        &app,
        "orders.created",
        (0..1000).map(|n| Job::new(n).failing(1)),
    )
    .await;
    app.drain().await;

    assert_contains!(
        logs.lines_with("unknown tenant")[0],
        "WARN",
        "delivery{",
        "jobs/email",
        "id=\"m-1\"",
        "attempt=1"
    );
    let failures = logs.lines_with("rejected: boom");
    assert!(
        failures[0].contains("ERROR") && failures.len() < 100,
        "{} lines",
        failures.len()
    );
}

#[tokio::test]
async fn retry_after_replaces_the_backoff_and_spends_an_attempt() {
    let asking = |seconds| Job {
        retry_after: Some(seconds),
        ..Job::new(1).failing(9)
    };
    let outcome = verdict("work", "delayed", asking(90), 0).await;
    assert!(
        matches!(outcome, Outcome::Retry { delay, failures: 1, .. } if delay == ms(90_000)),
        "{outcome:?}"
    );
    assert_eq!(
        verdict("work", "delayed", asking(90), 3).await,
        rejected("Retries exhausted after 4 attempt(s): slow down", 4)
    );
    assert_contains!(
        format!(
            "{:?}",
            verdict("work", "delayed", asking(u64::MAX), 0).await
        ),
        "Reject",
        "30 days"
    );
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_kept_even_by_a_bus_that_cannot_delay() {
    for retries in [Retries::Delayed, Retries::Immediate] {
        let app = start(
            MemoryBus::new().with_capabilities(Capabilities {
                retries,
                patterns: false,
            }),
            &["jobs/billing"],
        )
        .await;
        publish(
            &app,
            "orders.created",
            [Job {
                retry_after: Some(7),
                ..Job::new(1).failing(1)
            }],
        )
        .await;
        app.drain().await;
        let runs = app.ctx().journal.runs();
        assert_eq!(runs[1].at - runs[0].at, ms(7000));
    }
}
