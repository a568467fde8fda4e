//! The ways to depend on Clove.

use std::path::Path;
use std::process::Command;

use clove_tests::assert_contains;
use clove_tests::support::{Fixture, repository};

use crate::docs::{bundle, files};

const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
const CRATES: [&str; 3] = ["clove-build", "clove-macros", "clove-runtime"];

fn run(program: &str, arguments: &str, directory: &Path) -> String {
    let output = Command::new(program)
        .args(arguments.split(' '))
        .current_dir(directory)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{program} {arguments}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The application of getting started, changed by `edit`, passes its test and runs.
fn getting_started_works(name: &str, edit: impl FnOnce(String) -> String) {
    let app = Fixture::new(
        SCRATCH,
        name,
        &edit(bundle(&files(include_str!(
            "../../docs/getting-started.md"
        )))),
    );
    for (command, expected) in [
        ("test --quiet", "1 passed"),
        ("run --quiet -- check", "1 consumer(s)"),
    ] {
        let output = app.cargo(command);
        assert_contains!(
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()),
            expected
        );
    }
}

#[test]
#[ignore = "compiles crates: run tests/run"]
fn from_a_git_url_and_from_packages_under_another_name() {
    // A repository of the working tree, so that changes count before they are committed.
    let copy = tempfile::tempdir().unwrap();
    for file in run(
        "git",
        "ls-files --cached --others --exclude-standard",
        repository(),
    )
    .lines()
    {
        std::fs::create_dir_all(copy.path().join(file).parent().unwrap()).unwrap();
        let _ = std::fs::copy(repository().join(file), copy.path().join(file));
    }
    for arguments in [
        "init --quiet",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit --quiet --message=copy",
    ] {
        run("git", arguments, copy.path());
    }
    let url = format!("git = \"file://{}\"", copy.path().display());
    getting_started_works("from-git", |text| {
        CRATES.iter().fold(text, |text, name| {
            text.replace(&format!("path = \"$CLOVE/{name}\""), &url)
        })
    });

    run(
        env!("CARGO"),
        &format!(
            "package --no-verify --target-dir target -p {}",
            CRATES.join(" -p ")
        ),
        copy.path(),
    );
    let (packages, version) = (copy.path().join("target/package"), "0.1.0");
    for name in CRATES {
        assert_contains!(
            run("tar", &format!("xvf {name}-{version}.crate"), &packages),
            "README.md",
            "LICENSE-MIT",
            "LICENSE-APACHE"
        );
    }
    let patches = CRATES
        .map(|name| {
            format!(
                "{name} = {{ path = \"{}/{name}-{version}\" }}\n",
                packages.display()
            )
        })
        .concat();
    getting_started_works("from-packages", |text| {
        text.replace(
            "clove-runtime = { path = \"$CLOVE/clove-runtime\"",
            "bus_kit = { package = \"clove-runtime\", version = \"0.1\"",
        )
        .replace("path = \"$CLOVE/clove-build\"", "version = \"0.1\"")
        .replace(
            "[workspace]",
            &format!("[workspace]\n[patch.crates-io]\n{patches}"),
        )
        .replace("clove_runtime", "bus_kit")
    });
}
