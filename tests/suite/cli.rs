//! The command line, as a process.

use std::process::Command;

use clove_tests::support::*;
use clove_tests::{Job, assert_contains};
use serde_json::Value;

/// The exit code, stdout and stderr. With no `url`, the bus is in memory.
fn run(url: Option<&str>, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_worker"));
    let output = command
        .args(arguments.split(' '))
        .envs(url.map(|url| ("CLOVE_TEST_BUS", url)))
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// The `check` command fails, naming the consumer's file and `cause`.
pub fn check_finds(url: &str, consumer: &str, cause: &str) {
    let (code, _, stderr) = run(Some(url), &format!("check --only {consumer}"));
    assert_eq!(code, 1, "{stderr}");
    assert_contains!(stderr, "src/consumers/jobs.rs", cause);
}

pub fn check_passes(url: &str, consumer: &str) {
    let (code, _, stderr) = run(Some(url), &format!("check --only {consumer}"));
    assert_eq!((code, stderr.as_str()), (0, ""));
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn consumers_and_asyncapi_connect_to_nothing() {
    let broken = Some("not a URL");
    let (code, table, _) = run(broken, "consumers");
    assert!(code == 0 && table.starts_with("CONSUMER "));
    let rows = json_lines(&run(broken, "consumers --json").1);
    assert!(
        rows.len() + 1 == table.lines().count()
            && rows
                .iter()
                .any(|row| row["consumer"] == "jobs/billing" && row["attempts"] == 3)
    );
    assert_eq!(
        serde_json::from_str::<Value>(&run(broken, "asyncapi").1).unwrap(),
        clove_tests::app().asyncapi()
    );
}

#[test]
fn exit_codes_tell_success_failure_and_misuse_apart() {
    let cases = [
        (
            None,
            "check --only jobs/email,jobs/billing",
            0,
            "2 consumer(s)",
        ),
        (
            None,
            "publish events a {\"n\":1} --id m --header a=b",
            1,
            "reaches no other process",
        ),
        (Some("not a URL"), "check", 1, "src/bus/events.rs"),
        (None, "--only nobody", 1, "`nobody`"),
        (None, "run --except nobody", 1, "`nobody`"),
        (None, "publish events a {oops", 1, "not JSON"),
        (None, "publish evnets a 1", 1, "no bus `evnets`"),
        (None, "dead purge", 2, "--all"),
        (None, "dead redrive --dry-run", 2, "--all"),
        (None, "dead purge --reason=", 2, "--reason"),
        (None, "dead list --since yesterday", 2, "an age such as 2h"),
        (None, "dead show nothing", 3, "nothing"),
    ];
    for (url, arguments, expected, text) in cases {
        let (code, stdout, stderr) = run(url, arguments);
        assert_eq!(
            (code, stdout.is_empty()),
            (expected, expected != 0),
            "{arguments}: {stderr}"
        );
        assert_contains!(stdout + &stderr, text);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a broker: run tests/run"]
async fn an_operator_finds_and_redrives_dead_letters() {
    let nats = Nats::with_config("").await;
    let url = &nats.url();
    let app = start(
        Tuning::patient().connect(url).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    let ok = |arguments| {
        let (code, stdout, stderr) = run(Some(url), arguments);
        assert_eq!((code, stderr.as_str()), (0, ""), "{arguments}");
        stdout
    };
    ok(
        "publish events orders.created {\"rejects\":true,\"padding\":\"\\u001b[2J\\u009b\"} --id m1 --header note=\u{1b}[31m",
    );
    app.ctx()
        .bus
        .events
        .publish_raw("orders.created", &b"\x1b\xff"[..])
        .id("m2\u{1b}")
        .await
        .unwrap();
    publish(&app, "orders.created", [Job::new(3).failing(1)]).await;
    wait_for_dead(&app, 3).await;

    let letters = json_lines(&ok("dead list --json --since 1h"));
    assert_eq!(
        (
            &letters[0]["reason"],
            &letters[0]["message_id"],
            &letters[1]["body_base64"]
        ),
        (&"unknown tenant".into(), &"m1".into(), &"G/8=".into())
    );
    assert_eq!(ok("dead list --limit 2").lines().count(), 3);
    for arguments in [
        "dead list",
        "dead list --json",
        "dead show m1 m2\u{1b}",
        "status",
    ] {
        assert!(
            !ok(arguments).contains(|c: char| c.is_control() && c != '\n'),
            "{arguments}"
        );
    }
    assert!(
        json_lines(&ok("status --json"))
            .iter()
            .any(|row| row["consumer"] == "jobs/email" && row["dead"] == 3 && row["backlog"] == 0)
    );

    assert_eq!(
        ok("dead purge --all --dry-run"),
        "Would purge 3 dead letters\n"
    );
    assert_eq!(ok("dead redrive --reason boom"), "Redrove 1 dead letter\n");
    assert_eq!(app.ctx().journal.wait_for_runs(3).await[2].n, 3);
    let purge = format!("dead purge {}", letters[0]["id"].as_str().unwrap());
    assert_eq!(
        (ok(&purge).as_str(), run(Some(url), &purge).0),
        ("Purged 1 dead letter\n", 3)
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a broker: run tests/run"]
async fn output_is_exact_or_marked_and_surprises_are_named() {
    let nats = Nats::with_config("").await;
    let url = Some(&*nats.url().leak());
    let (code, _, warning) = run(url, "publish events orders-craeted 1");
    assert_eq!(code, 0);
    assert_contains!(warning, "no consumer of this application reads");

    let bus = Tuning::patient().connect(&nats.url()).await.unwrap();
    let app = start(bus, &["payloads/wrapped"]).await;
    let events = &app.ctx().bus.events;
    events
        .publish("wrapped", &"long ".repeat(100))
        .await
        .unwrap();
    events
        .publish("wrapped", &[u128::MAX])
        .id("big")
        .await
        .unwrap();
    wait_for_dead(&app, 2).await;
    assert_contains!(run(url, "dead list").1, "long long…");
    assert_contains!(
        run(url, "dead list --json").1,
        &format!("\"payload\":[{}]", u128::MAX)
    );
    assert_contains!(run(url, "dead show big").1, &format!("[{}]", u128::MAX));
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_second_signal_ends_the_process_at_once() {
    let nats = Nats::with_config("").await;
    let workers = Workers::new(
        env!("CARGO_BIN_EXE_worker"),
        Tuning::patient(),
        &["jobs/email"],
    );
    let mut worker = workers.start(&nats.url()).await;
    let app = producer(
        Tuning::patient().connect(&nats.url()).await.unwrap(),
        &["jobs/email"],
    )
    .await;
    publish(&app, "orders.created", [Job::new(1).sleeping(600_000)]).await;
    eventually("the job to start", async || workers.starts_of(1) == 1).await;
    worker.terminate();
    eventually("the drain to begin", async || {
        workers.log().contains("shutting down")
    })
    .await;
    worker.terminate();
    assert_eq!(worker.wait().await.code(), Some(130));
}
