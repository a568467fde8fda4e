//! The shop as a process.

use std::process::{Command, Stdio};

use clove_test_support::*;
use futures_util::StreamExt;

fn replica(port: u16, variables: &[(&str, &str)], directory: &std::path::Path) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shop"));
    command
        .env_remove("BUS_URL")
        .env_remove("DATABASE_URL")
        .envs(variables.iter().copied());
    command
        .env("ADDRESS", format!("127.0.0.1:{port}"))
        .env("RUST_LOG", "error")
        .current_dir(directory)
        .stdout(Stdio::null());
    Process::spawn(command)
}

fn order(n: u32) -> String {
    format!(
        r#"{{"id":"o{n}","customer":"c{}","total_cents":{}}}"#,
        n % 7,
        n + 1
    )
}

#[tokio::test]
async fn it_works_with_nothing_installed() {
    let (port, directory) = (free_port(), tempfile::tempdir().unwrap());
    let mut shop = replica(port, &[], directory.path());
    shop.wait_for_port(port).await;
    let shows = async |path: &str, text: &str| {
        eventually(text, async || {
            http(port, &format!("GET {path}"), "")
                .await
                .unwrap()
                .1
                .contains(text)
        })
        .await;
    };
    let cases = [
        (order(1), 201, "o1"),
        (order(1), 200, "o1"),
        (order(1).replace("c1", "c2"), 409, "another order"),
        (order(2).replace(":3", ":0"), 422, "total_cents"),
        (order(2).replace("c2", "\\u0000"), 422, "customer"),
        (r#"{"id":"o2"}"#.to_owned(), 422, "missing field `customer`"),
        ("{".to_owned(), 400, "EOF"),
    ];
    for (body, status, text) in cases {
        let response = http(port, "POST /orders", &body).await.unwrap();
        assert!(
            response.0 == status && response.1.contains(text),
            "{body}: {response:?}"
        );
    }
    assert_eq!(
        http(port, "POST /online", r#"{"customer":"c9"}"#)
            .await
            .unwrap()
            .0,
        202
    );
    shows("/orders/o1", r#""invoiced":true"#).await;
    shows("/online", "c9").await;
    shows("/readyz", "consuming").await;
    for consumer in ["billing", "email", "analytics"] {
        shows(
            "/metrics",
            &format!(
                r#"clove_deliveries_total{{bus="events",consumer="{consumer}",outcome="ack"}} 1"#
            ),
        )
        .await;
    }
    shop.terminate();
    assert!(shop.wait().await.success());
}

#[tokio::test]
#[ignore = "needs PostgreSQL and Redis: run tests/run"]
async fn every_accepted_order_gets_exactly_one_invoice_through_kills_and_outages() {
    const ORDERS: u32 = 2000;
    let (postgres, redis, directory) = (
        Postgres::start().await,
        Redis::start().await,
        tempfile::tempdir().unwrap(),
    );
    let (proxy, ports) = (Proxy::to(redis.port).await, [free_port(), free_port()]);
    let variables = [
        ("DATABASE_URL", &*postgres.url()),
        ("BUS_URL", &*format!("redis://127.0.0.1:{}", proxy.port)),
    ];
    let mut replicas = ports.map(|port| replica(port, &variables, directory.path()));
    let accepted = std::cell::Cell::new(0);

    // A client that got no answer sends its order again, to either replica.
    let place = async |n| {
        let is_accepted = async || {
            matches!(
                http(ports[fastrand::usize(..2)], "POST /orders", &order(n)).await,
                Ok((200 | 201, _))
            )
        };
        eventually("an order to be accepted", is_accepted).await;
        accepted.set(accepted.get() + 1);
    };
    let faults = async {
        for step in 1..=9 {
            eventually("progress", async || accepted.get() >= step * ORDERS / 10).await;
            match step {
                3 => proxy.set(Link::Cut),
                7 => proxy.set(Link::NoReplies),
                4 | 8 => proxy.set(Link::Open),
                _ => {
                    replicas[step as usize % 2].restart();
                    replicas[step as usize % 2]
                        .wait_for_port(ports[step as usize % 2])
                        .await;
                }
            }
        }
    };
    tokio::join!(
        futures_util::stream::iter(0..ORDERS).for_each_concurrent(8, place),
        faults
    );

    sqlx::any::install_default_drivers();
    let db = sqlx::AnyPool::connect(&postgres.url()).await.unwrap();
    let count = async |query: &'static str| {
        sqlx::query_scalar::<_, i64>(query)
            .fetch_one(&db)
            .await
            .unwrap()
    };
    eventually("the outbox and the streams to empty", async || {
        let groups: Vec<std::collections::HashMap<String, redis::Value>> =
            redis.call("XINFO GROUPS orders.created").await;
        count("SELECT COUNT(*) FROM handled").await == i64::from(2 * ORDERS)
            && count("SELECT COUNT(*) FROM outbox").await == 0
            && groups
                .iter()
                .all(|group| group["pending"] == redis::Value::Int(0))
    })
    .await;
    let totals = [
        count("SELECT COUNT(*) FROM orders").await,
        count("SELECT COUNT(*) FROM invoices").await,
        count("SELECT COUNT(DISTINCT order_id) FROM invoices").await,
        count("SELECT CAST(SUM(orders) AS BIGINT) FROM sales").await,
    ];
    assert_eq!(
        (totals, redis.len("clove.dead").await),
        ([i64::from(ORDERS); 4], 0)
    );
}
