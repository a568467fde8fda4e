use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// The root of the repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
}

/// A crate outside the workspace, written from text in which `//- path` begins each file.
pub struct Fixture {
    pub directory: PathBuf,
    scratch: PathBuf,
}

impl Fixture {
    /// It gets a Cargo.toml and a build.rs unless the text has its own. `$CLOVE` is the repository.
    pub fn new(scratch: &str, name: &str, text: &str) -> Self {
        let scratch = Path::new(scratch).join("fixtures");
        let fixture = Self {
            directory: scratch.join(name),
            scratch,
        };
        let _ = fs::remove_dir_all(&fixture.directory);
        fixture.write(&include_str!("../../fixtures/defaults.txt").replace("$NAME", name));
        fixture.write(
            &fs::read_to_string(repository().join("Cargo.lock"))
                .map(|lock| format!("//- Cargo.lock\n{lock}"))
                .unwrap(),
        );
        fixture.write(text);
        fixture
    }

    pub fn write(&self, text: &str) {
        for file in text
            .replace("$CLOVE", repository().to_str().unwrap())
            .split("//- ")
            .skip(1)
        {
            let (path, content) = file.split_once('\n').unwrap();
            let path = self.directory.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }

    /// Fixtures share one target directory, so Clove is built once.
    pub fn cargo(&self, arguments: &str) -> Output {
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .args(arguments.split(' '))
            .current_dir(&self.directory)
            .env("CARGO_TARGET_DIR", self.scratch.join("target"));
        // Cargo gives this process what its own build script set.
        cargo
            .env_remove("CLOVE_GENERATED")
            .env_remove("CLOVE_BUSES");
        cargo
            .env("CARGO_TERM_COLOR", "never")
            .env_remove("RUSTFLAGS")
            .output()
            .unwrap()
    }

    /// What the compiler says, one line for each error or warning.
    pub fn check(&self) -> String {
        String::from_utf8(self.cargo("check --quiet --message-format=short").stderr).unwrap()
    }

    pub fn run(&self) -> String {
        let output = self.cargo("run --quiet");
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}
