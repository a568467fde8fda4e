//! The axum layer, and the shop's outbox relay.

use std::process::Command;

use axum::Router;
use axum::extract::Request;
use axum::routing::get;
use clove_runtime::MemoryBus;
use clove_runtime::axum::ScopeLayer;
use clove_test_support::{Postgres, Process, Redis, eventually, free_port, repository};
use tower::Service;

use crate::Ctx;
use crate::table::Table;
use crate::work::{clove, rate};

async fn nanoseconds_a_request(mut router: Router) -> f64 {
    const COUNT: u64 = 500_000;
    let requests = async {
        for _ in 0..COUNT {
            assert!(
                router
                    .call(Request::new(axum::body::Body::empty()))
                    .await
                    .unwrap()
                    .status()
                    .is_success()
            );
        }
    };
    1e6 / rate(COUNT, requests).await
}

pub async fn layer() {
    let ctx = clove(MemoryBus::new(), "plain").await.ctx();
    let scoped = Router::new()
        .route("/", get(async |_: Ctx| ()))
        .layer(ScopeLayer::new(ctx));
    Table::new("An axum request without a socket, ns")
        .row("in a scope, with `Ctx` extracted", || {
            nanoseconds_a_request(scoped.clone())
        })
        .row("plain", || {
            nanoseconds_a_request(Router::new().route("/", get(async || ())))
        })
        .print()
        .await;
}

/// The shop itself, with only its presence consumer running.
pub async fn relay() {
    let built = Command::new("cargo")
        .args(["build", "--quiet", "--release", "-p", "shop"])
        .current_dir(repository())
        .status();
    assert!(built.unwrap().success());
    let (postgres, redis) = (&Postgres::start().await, &Redis::start().await);
    let shop = |arguments: &[&str]| {
        let mut command = Command::new(repository().join("target/release/shop"));
        command
            .args(arguments)
            .env("DATABASE_URL", postgres.url())
            .env("BUS_URL", redis.url())
            .env("RUST_LOG", "error");
        command
            .env("ADDRESS", format!("127.0.0.1:{}", free_port()))
            .stdout(std::process::Stdio::null());
        Process::spawn(command)
    };
    assert!(shop(&["check"]).wait().await.success());
    let relay = async |count: u64| {
        redis.call::<()>("FLUSHALL").await;
        let rows = format!(
            "TRUNCATE outbox; INSERT INTO outbox SELECT n, 'a', repeat('1', 200), n FROM generate_series(1, {count}) n; ANALYZE"
        );
        assert!(
            Command::new("psql")
                .args(["-q", "-c", &rows, &postgres.url()])
                .status()
                .unwrap()
                .success()
        );
        let _shop = shop(&["--only", "presence"]);
        rate(
            count,
            eventually("the relay", async || redis.len("a").await as u64 >= count),
        )
        .await
    };
    Table::new("The shop's relay from PostgreSQL to Redis, k/s")
        .row("20,000 rows", || relay(20_000))
        .row("200,000 rows", || relay(200_000))
        .print()
        .await;
}
