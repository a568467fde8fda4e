use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{Process, Tuning, eventually};

/// Starts `worker` processes, and reads the journal that they share.
pub struct Workers {
    program: PathBuf,
    tuning: Tuning,
    consumers: Vec<&'static str>,
    directory: TempDir,
}

/// A line of the journal.
#[derive(Debug)]
pub struct Event {
    pub succeeded: bool,
    pub subscription: String,
    pub n: u32,
    pub attempt: u32,
    pub unix_ms: u64,
}

impl Workers {
    pub fn new(program: impl Into<PathBuf>, tuning: Tuning, consumers: &[&'static str]) -> Self {
        let workers = Self {
            program: program.into(),
            tuning,
            consumers: consumers.into(),
            directory: TempDir::new().unwrap(),
        };
        File::create(workers.journal()).unwrap();
        workers
    }

    pub fn journal(&self) -> PathBuf {
        self.directory.path().join("journal")
    }

    /// Runs the program's command line on the broker at `url`.
    pub fn command(&self, url: &str) -> Command {
        let mut command = Command::new(&self.program);
        command
            .env("CLOVE_TEST_BUS", url)
            .env("CLOVE_TEST_JOURNAL", self.journal());
        command.env(
            "CLOVE_TEST_TUNING",
            serde_json::to_string(&self.tuning).unwrap(),
        );
        command.env("TOKIO_WORKER_THREADS", "2");
        command
    }

    pub fn spawn(&self, url: &str) -> Process {
        let log = File::options()
            .append(true)
            .create(true)
            .open(self.directory.path().join("log"))
            .unwrap();
        let mut command = self.command(url);
        command
            .args(["run", "--only", &self.consumers.join(",")])
            .stderr(log);
        Process::spawn(command)
    }

    /// Like `spawn`, and waits until it has subscribed.
    pub async fn start(&self, url: &str) -> Process {
        let subscribed = || self.log().matches("consuming").count();
        let wanted = subscribed() + self.consumers.len();
        let process = self.spawn(url);
        eventually("a worker to subscribe", async || subscribed() >= wanted).await;
        process
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    pub fn events(&self) -> impl Iterator<Item = Event> + use<> {
        BufReader::new(File::open(self.journal()).unwrap())
            .lines()
            .filter_map(|line| Event::parse(&line.ok()?))
    }

    pub fn succeeded(&self) -> Vec<u32> {
        self.events()
            .filter(|event| event.succeeded)
            .map(|event| event.n)
            .collect()
    }

    pub fn starts_of(&self, n: u32) -> usize {
        self.events()
            .filter(|event| !event.succeeded && event.n == n)
            .count()
    }
}

impl Event {
    pub fn parse(line: &str) -> Option<Self> {
        let [kind, subscription, n, attempt, unix_ms] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (n, attempt, unix_ms) = (
            n.parse().ok()?,
            attempt.parse().ok()?,
            unix_ms.parse().ok()?,
        );
        Some(Self {
            succeeded: kind == "ok",
            subscription: subscription.to_owned(),
            n,
            attempt,
            unix_ms,
        })
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the workers logged:\n{}", self.log());
        }
    }
}
