//! Applications that are written out and compiled: build times, and many consumers.

use std::process::Command;
use std::time::Instant;

use clove_test_support::{Fixture, Redis, repository};

use crate::table::Table;

fn fixture(name: &str, text: &str) -> Fixture {
    Fixture::new(
        repository().join("benches/target").to_str().unwrap(),
        name,
        text,
    )
}

/// The seconds of CPU and of the clock that a cargo command takes.
fn timed(fixture: &Fixture, arguments: &str) -> [f64; 2] {
    // Waited-for children's user and system time, in hundredths of a second.
    let cpu = || {
        std::fs::read_to_string("/proc/self/stat")
            .unwrap()
            .split(' ')
            .skip(15)
            .take(2)
            .map(|it| it.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    let (before, began, output) = (cpu(), Instant::now(), fixture.cargo(arguments));
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    [(cpu() - before) / 100.0, began.elapsed().as_secs_f64()]
}

pub async fn build() {
    let clean_build = async |name, text| {
        let app = fixture(name, text);
        timed(&app, "fetch");
        timed(&app, "clean");
        timed(&app, "build")[0]
    };
    Table::new("Clean debug build of a minimal application, CPU seconds")
        .row("Clove", || {
            clean_build("minimal", include_str!("../../apps/clove.txt"))
        })
        .row("RustStream", || {
            clean_build("peer", include_str!("../../apps/ruststream.txt"))
        })
        .print()
        .await;
}

fn consumer(number: usize, channel: &str) -> String {
    format!(
        "//- src/consumers/c{number}.rs\nuse clove_runtime::prelude::*;\n\
         #[consumer(bus = \"events\", channel = {channel}, subscription = \"s{number}\", retry(attempts = 3))]\n\
         async fn handle(n: u64, ctx: &crate::Ctx) -> Result<()> {{ crate::handle(n, ctx).await }}\n"
    )
}

fn many(count: usize, channel: fn(usize) -> String, has_scoped_value: bool) -> Fixture {
    let modules: String = (0..count)
        .map(|number| format!("mod c{number};\n"))
        .collect();
    let consumers: String = (0..count)
        .map(|number| consumer(number, &channel(number)))
        .collect();
    let scoped = if has_scoped_value {
        "#[clove_runtime::di(lifetime = \"request\", eager)]\nfn work(hooks: &clove_runtime::Hooks) -> u8 { hooks.on_destroy(async || ()); 0 }"
    } else {
        ""
    };
    let files =
        format!("//- src/consumers/mod.rs\n{modules}{consumers}//- src/di/mod.rs\n{scoped}\n");
    fixture(
        "many",
        &(include_str!("../../apps/many.txt").to_owned() + &files),
    )
}

fn run(app: &Fixture, arguments: &[&str]) -> String {
    timed(app, "build --release");
    let output = Command::new(repository().join("benches/target/fixtures/target/release/many"))
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Each figure here is from one run.
pub async fn scale() {
    println!("\nMany consumers");
    for count in [20, 200] {
        let (redis, app) = (
            Redis::start().await,
            many(count, |number| format!("\"c{number}\""), false),
        );
        timed(&app, "build");
        timed(&app, "clean -p many");
        let build = timed(&app, "build")[1];
        app.write(&(consumer(0, "\"edited\"")));
        print!(
            "  {count} on Redis: build {build:.1} s, rebuild after one edit {:.1} s, {}",
            timed(&app, "build")[1],
            run(&app, &[&redis.url()])
        );
    }
    for (count, has_scoped_value) in [(1, false), (1, true), (100, false), (1000, false)] {
        let app = many(
            count,
            |number| format!("pattern(\"t{number}.*.#\")"),
            has_scoped_value,
        );
        print!(
            "  {count} pattern(s) in memory{}: {}",
            if has_scoped_value {
                ", with a request value"
            } else {
                ""
            },
            run(&app, &[])
        );
    }
}
