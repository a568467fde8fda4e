//! Today's code takes over from release 0.1.0, which `tests/run` builds from the history.

use clove_tests::support::*;
use clove_tests::{Job, on_every_broker};

on_every_broker! {
    everything_stored_in_format_1_is_finished,
    old_and_new_replicas_side_by_side_lose_nothing,
}

const WORKER: &str = env!("CARGO_BIN_EXE_worker");
const TUNING: Tuning = Tuning {
    lease_ms: 1500,
    timeout_ms: 10_000,
    max_deliveries: 5,
};

fn released(consumers: &[&'static str]) -> Workers {
    let program = std::env::var("CLOVE_RELEASED_WORKER").expect("`tests/run` sets this variable");
    Workers::new(program, TUNING, consumers)
}

/// Publishes through the command line of the workers' own version, with the id `job-<n>`.
async fn publish_as(workers: &Workers, url: &str, channel: &str, job: Job) {
    let mut command = tokio::process::Command::from(workers.command(url));
    command.args([
        "publish",
        "events",
        channel,
        &serde_json::to_string(&job).unwrap(),
    ]);
    command.args([
        "--id",
        &format!("job-{}", job.n),
        "--key",
        "k",
        "--header",
        "tenant=acme",
    ]);
    let output = command.output().await.unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Leaves job 0 on `tree`, after it has killed three workers.
async fn store_a_poison_message(url: &str) {
    let old = released(&["jobs/tree"]);
    let mut worker = old.start(url).await;
    publish_as(
        &old,
        url,
        "tree",
        Job {
            kills_process: true,
            ..Job::new(0)
        },
    )
    .await;
    worker.wait().await;
    while old.starts_of(0) < 3 {
        worker.restart();
        worker.wait().await;
    }
}

/// Leaves job 1 pending on `work`, and job 2 in its backlog.
async fn store_a_pending_message_and_a_backlog(url: &str) {
    let old = released(&["jobs/parallel"]);
    let mut worker = old.start(url).await;
    publish_as(&old, url, "work", Job::new(1).sleeping(5000)).await;
    eventually("the job to start", async || old.starts_of(1) == 1).await;
    worker.kill();
    publish_as(&old, url, "work", Job::new(2)).await;
    assert_eq!(old.succeeded(), [0_u32; 0]);
}

/// Leaves job 3 dead on `orders.created`, and job 4 waiting for a retry. Returns when that is due.
async fn store_a_dead_letter_and_a_retry(url: &str) -> u64 {
    let old = released(&["jobs/billing"]);
    let mut worker = old.start(url).await;
    publish_as(&old, url, "orders.created", Job::new(3).rejecting()).await;
    let waiting = Job {
        retry_after: Some(6),
        ..Job::new(4).failing(1)
    };
    publish_as(&old, url, "orders.created", waiting).await;
    eventually("both jobs to start", async || old.events().count() == 2).await;
    worker.terminate();
    assert!(worker.wait().await.success());
    old.events().find(|event| event.n == 4).unwrap().unix_ms + 6000
}

async fn everything_stored_in_format_1_is_finished(broker: Broker) {
    let url = &broker.url();
    store_a_poison_message(url).await;
    store_a_pending_message_and_a_backlog(url).await;
    let retry_due = store_a_dead_letter_and_a_retry(url).await;

    let consumers = ["jobs/tree", "jobs/parallel", "jobs/billing"];
    let app = producer(TUNING.connect(url).await.unwrap(), &consumers).await;
    let letters = app.dead_letters().list().await.unwrap();
    let [letter] = &letters[..] else {
        panic!("before any new worker has run: {letters:?}")
    };
    assert_eq!(
        (letter.reason.as_str(), &letter.payload["n"]),
        ("unknown tenant", &3.into())
    );
    assert_eq!(
        (letter.message_id.as_deref(), letter.key.as_deref()),
        (Some("job-3"), Some("k"))
    );
    assert_eq!(letter.headers["tenant"], "acme");

    let new = Workers::new(WORKER, TUNING, &consumers[1..]);
    let _worker = new.start(url).await;
    eventually("the three jobs", async || new.succeeded().len() == 3).await;
    assert_eq!(sorted(new.succeeded()), [1, 2, 4]);
    let retry = new.events().find(|event| event.n == 4).unwrap();
    assert!(
        retry.attempt == 2 && retry.unix_ms >= retry_due,
        "{retry:?}"
    );

    assert_eq!(
        app.dead_letters().ids(["job-3"]).redrive().await.unwrap(),
        1
    );
    eventually("the redriven job", async || new.starts_of(3) == 1).await;

    let poisoned = Workers::new(WORKER, TUNING, &consumers[..1]);
    let mut worker = poisoned.spawn(url);
    eventually("the poison message to be dead-lettered", async || {
        if worker.exited().is_some() {
            worker.restart();
        }
        app.dead_letters().ids(["job-0"]).count().await.unwrap() == 1
    })
    .await;
    assert_eq!(
        poisoned.starts_of(0),
        2,
        "the old release's three deliveries count too"
    );
    wait_until_settled(&app).await;
}

async fn old_and_new_replicas_side_by_side_lose_nothing(broker: Broker) {
    let url = &broker.url();
    let old = released(&["jobs/parallel"]);
    let new = Workers::new(WORKER, TUNING, &["jobs/parallel"]);
    let job = |n| match n % 10 {
        0 => Job::new(n).rejecting(),
        1 | 2 => Job::new(n).failing(2),
        _ => Job::new(n).sleeping(20),
    };
    let mut first_old = old.start(url).await;
    let _new = new.start(url).await;
    let app = producer(TUNING.connect(url).await.unwrap(), &["jobs/parallel"]).await;

    // A deploy stops old replicas one by one, and one that restarts meanwhile still runs old code.
    publish(&app, "work", (0..150).map(job)).await;
    let mut second_old = old.start(url).await;
    first_old.terminate();
    for n in 150..153 {
        publish_as(&old, url, "work", job(n)).await;
    }
    publish(&app, "work", (153..300).map(job)).await;
    eventually("an old replica to fail a job", async || {
        old.events()
            .any(|event| !event.succeeded && event.n % 10 <= 2)
    })
    .await;
    second_old.terminate();
    assert!(first_old.wait().await.success() && second_old.wait().await.success());

    let handled = || distinct([old.succeeded(), new.succeeded()].concat());
    eventually("every job", async || handled().len() == 270).await;
    let dead = wait_for_dead(&app, 30).await;
    let dead = dead
        .iter()
        .map(|letter| letter.payload["n"].as_u64().unwrap() as u32);
    assert_eq!(
        distinct(dead.collect()),
        Vec::from_iter((0..300).step_by(10))
    );
    wait_until_settled(&app).await;
}
