//! Connecting, and staying connected.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_nats::rustls::crypto::CryptoProvider;
use clove_runtime::{BrokerError, BrokerErrorKind, Tls};
use futures_util::future::join_all;
use tokio::time::Instant;

use super::*;

fn kind(error: &clove_runtime::Error) -> BrokerErrorKind {
    error.find::<BrokerError>().unwrap().kind()
}

#[tokio::test]
async fn a_failed_connect_says_how_far_it_got() {
    let closed = format!("amqp://127.0.0.1:{}", free_port());
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let silent = format!("amqp://{}", silent.local_addr().unwrap());
    for (builder, url, expected) in [
        (RabbitMq::builder(), "not a URL", BrokerErrorKind::Invalid),
        (
            RabbitMq::builder().max_deliveries(0),
            &closed,
            BrokerErrorKind::Invalid,
        ),
        (
            RabbitMq::builder().tls(Tls::default()),
            &closed,
            BrokerErrorKind::Invalid,
        ),
        (RabbitMq::builder(), &closed, BrokerErrorKind::NotSent),
        (
            RabbitMq::builder().command_timeout(ms(300)),
            &silent,
            BrokerErrorKind::Unknown,
        ),
    ] {
        let error = builder.connect(url).await.unwrap_err();
        assert_eq!(kind(&error), expected, "{error}");
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn heartbeats_go_on_while_the_applications_runtime_is_blocked() {
    let rabbit = Rabbit::with_config("").await;
    let url = format!("{}/?heartbeat=2", rabbit.url());
    let app = start(
        Tuning::patient().rabbit().connect(url).await.unwrap(),
        &["jobs/parallel"],
    )
    .await;
    let has_two = async || {
        rabbit
            .ctl(&["list_connections", "name"])
            .await
            .lines()
            .count()
            == 2
    };
    works(&app, "work", 0).await;
    eventually("the third connection to close", has_two).await;
    let before = rabbit.ctl(&["list_connections", "name"]).await;

    std::thread::sleep(ms(10_000));
    publish(&app, "work", [Job::new(50)]).await;
    app.ctx().journal.wait_for_success(50).await;
    let after = rabbit.ctl(&["list_connections", "name"]).await;
    assert_eq!(
        after.lines().filter(|name| before.contains(name)).count(),
        2,
        "{before}{after}"
    );
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn tls_installs_no_provider_and_credentials_and_own_connections_work() {
    // Another test in the same process could install a provider.
    const ALONE: &str = "CLOVE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let test = std::thread::current().name().unwrap().to_owned();
        assert!(
            test.starts_with("rabbit::"),
            "the thread {test:?} is not named after its test"
        );
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command
            .args([&test, "--exact", "--include-ignored", "--quiet"])
            .env(ALONE, "yes");
        assert!(Process::spawn(command).wait().await.success());
        return;
    }
    let (certificates, port) = (Certificates::new(), free_port());
    let [ca, certificate, key] = certificates.paths();
    let config = format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = {ca}\nssl_options.certfile = {certificate}\n\
         ssl_options.keyfile = {key}\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
         default_user = app\ndefault_pass = p@ss"
    );
    let mut rabbit = Rabbit::with_config(&config).await;
    rabbit.process.wait_for_port(port).await;
    let tls = Tls::default()
        .root_certificate(&*certificates.ca)
        .client_certificate(&*certificates.certificate, &*certificates.key);
    let url = format!("amqps://app:p%40ss@localhost:{port}/");
    let app = start(
        RabbitMq::builder()
            .tls(tls.clone())
            .connect(&url)
            .await
            .unwrap(),
        &["jobs/parallel"],
    )
    .await;
    works(&app, "work", 0).await;
    app.shutdown().await;
    RabbitMq::connect(&url).await.unwrap_err();
    let refused = RabbitMq::builder()
        .tls(tls)
        .connect(url.replace("p%40ss", "hunter2"))
        .await
        .unwrap_err();
    assert_eq!(kind(&refused), BrokerErrorKind::Refused);
    let refused = format!("{refused} {refused:?}");
    assert!(
        refused.contains("REFUSED") && !refused.contains("hunter2"),
        "{refused}"
    );
    assert!(CryptoProvider::get_default().is_none());

    let url: &str = rabbit.url().replace("://", "://app:p%40ss@").leak();
    let own = RabbitMq::builder()
        .exchange("amq.topic")
        .connect_with(move || Connection::connect(url, ConnectionProperties::default()));
    works(
        &start(own.await.unwrap(), &["jobs/parallel"]).await,
        "work",
        0,
    )
    .await;
}

#[tokio::test]
async fn certificates_are_refused_with_the_applications_own_connection() {
    let url: &str = format!("amqp://127.0.0.1:{}", free_port()).leak();
    let refused = RabbitMq::builder()
        .tls(Tls::default())
        .connect_with(move || Connection::connect(url, ConnectionProperties::default()));
    assert_contains!(refused.await.unwrap_err(), "`tls(..)` has no effect");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_refused_login_is_not_repeated_for_each_subscription() {
    let rabbit = Rabbit::with_config("").await;
    let dials = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&dials);
    let url: &str = rabbit.url().leak();
    let bus = Tuning::patient().rabbit().connect_with(move || {
        counter.fetch_add(1, SeqCst);
        Connection::connect(url, ConnectionProperties::default())
    });
    let consumers = [
        "jobs/parallel",
        "jobs/wide",
        "jobs/delayed",
        "jobs/email",
        "jobs/billing",
    ];
    let app = start(bus.await.unwrap(), &consumers).await;

    rabbit.ctl(&["change_password", "guest", "another"]).await;
    let began = Instant::now();
    let before = dials.load(SeqCst);
    rabbit.ctl(&["close_all_connections", "a test"]).await;
    wait_for_detail(&app, "REFUSED").await;
    // The client logs several lines for each dial.
    eventually("more dials", async || dials.load(SeqCst) >= before + 4).await;
    assert!(
        began.elapsed() > ms(6000),
        "four dials in {:?}",
        began.elapsed()
    );

    rabbit.ctl(&["change_password", "guest", "guest"]).await;
    wait_for_state(&app, State::Consuming).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn large_messages_after_small_ones_do_not_fill_the_memory() {
    let rabbit = Rabbit::with_config("").await;
    let workers = Workers::new(
        env!("CARGO_BIN_EXE_worker"),
        Tuning::patient(),
        &["jobs/parallel"],
    );
    let mut worker = workers.start(&rabbit.url()).await;
    worker.terminate();
    worker.wait().await;

    let app = producer(patient(&rabbit).await, &["jobs/parallel"]).await;
    for first in (0..3000).step_by(100) {
        join_all((first..first + 100).map(|n| publish(&app, "work", [Job::new(n)]))).await;
    }
    // The handlers stop at the first four of these, so the rest of the window piles up.
    let large = |n| Job {
        padding: "x".repeat(20_000),
        ..Job::new(n).sleeping(3_600_000)
    };
    publish(&app, "work", (3000..3400).map(large)).await;

    let _worker = workers.start(&rabbit.url()).await;
    let plain = plain_client(&rabbit).await;
    let mut fewest_left = 400;
    eventually("the window to fill and be released", async || {
        let left = length(&plain, "clove:parallel:work").await;
        // A busy queue answers zero.
        if left > 0 {
            fewest_left = fewest_left.min(left);
        }
        let released = length(&plain, "clove:parallel:work:retry.2").await;
        workers.starts_of(3003) > 0 && left + released == 396
    })
    .await;
    assert!(
        (250..396).contains(&fewest_left),
        "{fewest_left} were left with the broker"
    );
}
