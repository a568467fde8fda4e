//! The quickstart, as its readers run it.

use std::process::{Command, Output};

use clove_test_support::{Broker, Kind, assert_contains};

fn run(url: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_quickstart"))
        .env("BUS_URL", url)
        .output()
        .unwrap()
}

fn shows_a_retry_and_a_dead_letter(url: &str) {
    let output = run(url);
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    assert_contains!(
        printed,
        "invoiced o1",
        "confirmed o2 on attempt 2",
        "counted o3",
        "rejected: negative total"
    );
}

#[test]
fn in_memory() {
    shows_a_retry_and_a_dead_letter("");
}

#[tokio::test]
#[ignore = "needs the brokers: run tests/run"]
async fn on_each_broker() {
    for (kind, is_built) in [
        (Kind::Redis, true),
        (Kind::Rabbit, cfg!(feature = "amqp")),
        (Kind::Nats, cfg!(feature = "nats")),
    ] {
        let broker = Broker::start(kind).await;
        match is_built {
            true => shows_a_retry_and_a_dead_letter(&broker.url()),
            false => assert!(
                String::from_utf8(run(&broker.url()).stderr)
                    .unwrap()
                    .contains("--features")
            ),
        }
    }
}
