//! Compile errors and build errors, on real crates. In a fixture, `//~ text` marks a line that must get
//! a message with that text. No other line may get one.

use clove_tests::assert_contains;
use clove_tests::support::Fixture;

fn fixture(name: &str, text: &str) -> Fixture {
    Fixture::new(env!("CARGO_TARGET_TMPDIR"), name, text)
}

fn assert_marked_lines_fail(name: &str, text: &str) -> String {
    let output = fixture(name, text).check();
    let mut unexplained: Vec<_> = output
        .lines()
        .filter(|line| !line.contains("could not compile") && !line.contains("generated 1 warning"))
        .collect();
    for file in text.split("//- ").skip(1) {
        let path = file.lines().next().unwrap();
        for (number, line) in file.lines().enumerate() {
            let Some((_, wanted)) = line.split_once("//~ ") else {
                continue;
            };
            let found = unexplained
                .iter()
                .position(|it| it.starts_with(&format!("{path}:{number}:")) && it.contains(wanted));
            unexplained
                .remove(found.unwrap_or_else(|| {
                    panic!("{path}:{number} did not get {wanted:?}:\n{output}")
                }));
        }
    }
    unexplained.join("\n")
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn mistakes_in_attributes() {
    assert_eq!(
        assert_marked_lines_fail("attributes", include_str!("../fixtures/attributes.txt")),
        ""
    );
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn mistakes_in_types() {
    assert_eq!(
        assert_marked_lines_fail("types", include_str!("../fixtures/types.txt")),
        ""
    );
    let forgetful = "clove_runtime::app!();\nmod bus { mod events {\n#[clove_runtime::bus]\n\
        fn events() -> clove_runtime::MemoryBus { Default::default() } } }\n\
        pub fn forget(ctx: &Ctx) { ctx.bus.events.publish(\"a\", &1).id(\"1\"); }";
    let warnings = fixture("unawaited", &format!("//- src/lib.rs\n{forgetful}")).check();
    assert_contains!(
        warnings,
        "src/lib.rs:5:",
        "warning: unused `Publish` that must be used"
    );
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn a_syntax_error_comes_first_and_causes_no_false_errors() {
    let text = include_str!("../fixtures/syntax.txt");
    assert!(
        fixture("syntax", text)
            .check()
            .starts_with("src/services/config.rs:4:")
    );
    let rest = assert_marked_lines_fail("syntax", text);
    assert!(
        rest.lines().count() == 1
            && rest.contains("until this syntax error is fixed: src/services/config.rs:4"),
        "{rest}"
    );
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn the_build_lists_every_problem_with_its_files() {
    let output = fixture("layout", include_str!("../fixtures/layout.txt")).check();
    let report: Vec<_> = output
        .lines()
        .filter_map(|line| line.strip_prefix("error: layout@0.0.0: "))
        .collect();
    assert_eq!(
        report.join("\n") + "\n",
        include_str!("../fixtures/layout_report.txt"),
        "{output}"
    );
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn each_half_of_the_setup_asks_for_the_other() {
    let no_script = "//- build.rs\nfn main() {}\n//- src/lib.rs\nclove_runtime::app!();";
    assert_contains!(
        fixture("no-script", no_script).check(),
        "clove_build::generate()"
    );
    assert_contains!(
        fixture("no-app", "//- src/lib.rs\n").check(),
        "add `clove_runtime::app!();`"
    );
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn an_application_grows_from_nothing_without_warnings_or_needless_rebuilds() {
    let app = fixture(
        "growing",
        "//- src/lib.rs\n#![deny(missing_docs, unreachable_pub)]\n//! Empty.\nclove_runtime::app!();",
    );
    assert_eq!(app.check(), "");
    assert!(
        !String::from_utf8(app.cargo("check").stderr)
            .unwrap()
            .contains("growing")
    );
    app.write("//- src/consumers/new.rs\n");
    assert_contains!(
        app.check(),
        "add `mod consumers { mod new; }` to src/lib.rs"
    );
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn a_consumer_outside_an_application_does_not_compile() {
    let library = "//- build.rs\nfn main() {}\n//- src/lib.rs\n\
        #[clove_runtime::consumer(bus = \"nowhere\", channel = \"a\", subscription = \"s\")]\n\
        pub async fn handle(_: u32) -> clove_runtime::Result<()> { Ok(()) }";
    assert_contains!(
        fixture("library", library).check(),
        "src/lib.rs:1:",
        "To share a handler"
    );
}
