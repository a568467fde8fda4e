//! Accounts, permissions, limits and TLS.

use super::*;

async fn with_account_limits(limits: &str) -> (Nats, String) {
    let users = "users: [{user: app, password: secret}]";
    let nats = Nats::with_config(&format!(
        "accounts {{ A {{ jetstream {{ {limits} }}, {users} }} }}"
    ))
    .await;
    let url = nats.url().replace("//", "//app:secret@");
    (nats, url)
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_documented_permissions_are_enough() {
    let manual = std::fs::read_to_string(repository().join("docs/jetstream.md")).unwrap();
    let (_, rest) = manual.split_once("```text\npermissions").unwrap();
    let (permissions, _) = rest.split_once("```").unwrap();
    let permissions = permissions.replace(r#""orders.>""#, r#""orders.>", "tree""#);
    let user = format!("user: app, password: secret, permissions{permissions}");
    let nats = Nats::with_config(&format!("authorization {{ users: [{{ {user} }}] }}")).await;
    let logs = Logs::capture();
    let login = async_nats::ConnectOptions::with_user_and_password("app".into(), "secret".into());
    let plain = login.connect(nats.url()).await.unwrap();
    let bus = JetStream::builder()
        .max_len(0)
        .connect(nats.url().replace("//", "//app:secret@"))
        .await
        .unwrap();
    let app = start(bus, &["jobs/billing", "jobs/tree"]).await;
    publish(&app, "tree", [Job::new(0)]).await;
    works(&app, "orders.created", 1).await;
    assert_eq!(app.dead_letters().redrive().await.unwrap(), 1);
    eventually("a trim", async || {
        stream_info(&plain, "CLOVE_tree").await["state"]["messages"] == 0
    })
    .await;
    app.shutdown().await;
    assert_eq!(logs.lines_with("Violation"), [""; 0]);
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_limit_that_is_too_low_fails_the_boot_with_the_need() {
    for (limit, need) in [
        ("max_consumers: 2", "`max_consumers`"),
        ("max_streams: 2", "`max_streams`"),
        ("max_bytes_required: true", "`max_bytes(..)`"),
    ] {
        let (_nats, url) = with_account_limits(limit).await;
        assert_contains!(
            boot_error(JetStream::connect(url).await.unwrap(), "jobs/tree").await,
            need
        );
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_connection_with_too_few_subscriptions_fails_the_boot() {
    let nats = Nats::with_config("max_subscriptions: 5").await;
    let connect = async || Tuning::default().nats().connect(nats.url()).await.unwrap();
    let refused = build(connect().await, &["jobs/billing", "jobs/tree"])
        .start()
        .await;
    assert_contains!(
        refused.expect_err("the boot should fail"),
        "`max_subscriptions`"
    );
    works(
        &start(connect().await, &["jobs/billing"]).await,
        "orders.created",
        0,
    )
    .await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn certificates_are_refused_with_the_applications_own_client() {
    let (_nats, own) = server().await;
    let refused = JetStream::builder()
        .tls(Tls::default())
        .connect_with(own)
        .await;
    assert_contains!(refused.unwrap_err(), "connect_with");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn the_systems_roots_serve_a_server_that_demands_tls_whatever_the_scheme() {
    let certificates = Certificates::new();
    let [ca, certificate, key] = certificates.paths();
    let nats = Nats::with_config(&format!(
        "tls {{ cert_file: {certificate:?}, key_file: {key:?} }}"
    ))
    .await;
    for scheme in ["nats", "tls"] {
        let url = format!("{scheme}://localhost:{}", nats.port);
        assert_contains!(JetStream::connect(&url).await.unwrap_err(), "certificate");
        let mut check = std::process::Command::new(env!("CARGO_BIN_EXE_worker"));
        check
            .args(["check", "--only", "jobs/tree"])
            .env("SSL_CERT_FILE", &ca);
        // The worker picks its adapter by the first scheme.
        check.env(
            "CLOVE_TEST_BUS",
            format!("nats://localhost:{},{url}", nats.port),
        );
        let output = check.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_password_that_stops_working_is_tried_with_pauses() {
    let login = |password| format!("authorization {{ user: app, password: {password} }}");
    let first = Nats::with_config(&login("old")).await;
    let second = Nats::with_config(&login("new")).await;
    let url = first.url().replace("//", "//app:old@");
    let _app = start(JetStream::connect(&url).await.unwrap(), &["jobs/tree"]).await;
    let logs = Logs::capture();
    let port = first.port;
    drop(first);
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port))
        .await
        .unwrap();
    let began = std::time::Instant::now();
    // Eight for each of the bus's two connections.
    for _ in 0..16 {
        let (mut client, _) = listener.accept().await.unwrap();
        let mut server = tokio::net::TcpStream::connect(("127.0.0.1", second.port))
            .await
            .unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
    }
    assert!(began.elapsed() > ms(1000));
    assert_contains!(logs.text(), "authorization violation");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_user_may_have_only_the_older_way_to_create_a_consumer() {
    let user = r#"user: app, password: secret, permissions: { publish: { deny: "$JS.API.CONSUMER.CREATE.>" } }"#;
    let nats = Nats::with_config(&format!("authorization {{ users: [{{ {user} }}] }}")).await;
    let bus = Tuning::default()
        .nats()
        .connect(nats.url().replace("//", "//app:secret@"))
        .await
        .unwrap();
    let app = start(bus, &["jobs/tree"]).await;
    publish(&app, "tree", [Job::new(0)]).await;
    app.ctx().journal.wait_for_success(0).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn an_account_may_require_max_bytes() {
    let (_nats, url) = with_account_limits("max_bytes_required: true").await;
    let bus = JetStream::builder()
        .max_bytes(10 << 20)
        .connect(url)
        .await
        .unwrap();
    works(&start(bus, &["jobs/billing"]).await, "orders.created", 0).await;
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_leaf_node_reaches_jetstream_by_its_domain() {
    let leaf_port = free_port();
    let listen = format!("leafnodes {{ listen: \"127.0.0.1:{leaf_port}\" }}");
    let hub = Nats::with_jetstream_config("domain: hub", &listen).await;
    let remote = format!("leafnodes {{ remotes: [{{ url: \"nats://127.0.0.1:{leaf_port}\" }}] }}");
    let leaf = Nats::with_jetstream_config("domain: leaf", &remote).await;
    let connect = async |domain| {
        JetStream::builder()
            .domain(domain)
            .connect(leaf.url())
            .await
    };
    eventually("the leaf to join", async || connect("hub").await.is_ok()).await;
    works(
        &start(connect("hub").await.unwrap(), &["jobs/billing"]).await,
        "orders.created",
        0,
    )
    .await;
    let plain = async_nats::connect(hub.url()).await.unwrap();
    assert_eq!(
        stream_info(&plain, "CLOVE-DEAD").await["state"]["messages"],
        1
    );
    assert_contains!(connect("other").await.unwrap_err(), "`domain(..)`");
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn a_failure_to_connect_says_what_kind_it_is() {
    use BrokerErrorKind::{Invalid, NotSent, Refused, Unknown};
    let nats = Nats::with_config("authorization { user: app, password: secret }").await;
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    for (url, timeout, kind) in [
        ("nats://127.0.0.1:port".to_owned(), 20_000, Invalid),
        (nats.url(), 0, Invalid),
        (format!("nats://127.0.0.1:{}", free_port()), 20_000, NotSent),
        (nats.url().replace("//", "//app:wrong@"), 20_000, Refused),
        (
            format!("nats://{}", silent.local_addr().unwrap()),
            200,
            Unknown,
        ),
    ] {
        let error = JetStream::builder()
            .command_timeout(ms(timeout))
            .connect(url)
            .await
            .unwrap_err();
        assert_eq!(error.find().map(BrokerError::kind), Some(kind), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn only_a_pause_or_a_lock_needs_the_stream_of_states() {
    let user = r#"user: app, password: secret, permissions: { publish: { deny: "$JS.API.STREAM.MSG.GET.CLOVE-STATE" } }"#;
    let nats = Nats::with_config(&format!("authorization {{ users: [{{ {user} }}] }}")).await;
    let url = nats.url().replace("//", "//app:secret@");
    let connect = async |declare| {
        JetStream::builder()
            .declare(declare)
            .connect(&url)
            .await
            .unwrap()
    };
    start(connect(true).await, &["jobs/billing"])
        .await
        .shutdown()
        .await;
    let app = start(connect(false).await, &["jobs/billing"]).await;
    works(&app, "orders.created", 0).await;
    assert_contains!(
        app.pause("jobs/billing").await.unwrap_err(),
        "CLOVE-STATE",
        "declare(true)"
    );
    assert_contains!(
        boot_error(connect(false).await, "jobs/ordered").await,
        "CLOVE-STATE"
    );
}
