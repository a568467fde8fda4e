use std::fs::File;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::SystemTime;

use clove_runtime::prelude::*;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Job;
use crate::support::{eventually, ms};

/// One start of a handler.
#[derive(Clone, Debug)]
pub struct Run {
    pub n: u32,
    pub message: Message,
    pub at: Instant,
}

/// What the handlers did. A worker process writes it to a file, and keeps nothing.
#[derive(Default)]
pub struct Journal {
    runs: Mutex<Vec<Run>>,
    succeeded: Mutex<Vec<u32>>,
    pub batches: Mutex<Vec<Vec<u32>>>,
    running: AtomicUsize,
    most_running: AtomicUsize,
    is_down: AtomicBool,
    paused: watch::Sender<bool>,
    file: Option<File>,
}

#[service]
fn journal() -> Result<Journal> {
    let open = |path| File::options().append(true).create(true).open(path);
    Ok(Journal {
        file: std::env::var_os("CLOVE_TEST_JOURNAL")
            .map(open)
            .transpose()?,
        ..Journal::default()
    })
}

impl Journal {
    pub async fn run(&self, job: Job, message: &Message) -> Result<()> {
        if !self.write("start", job.n, message) {
            self.runs.lock().unwrap().push(Run {
                n: job.n,
                message: message.clone(),
                at: Instant::now(),
            });
        }
        self.most_running
            .fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        self.paused.subscribe().wait_for(|paused| !paused).await?;
        let starts = || self.started().iter().filter(|n| **n == job.n).count();
        let result = match job.defer_ms {
            _ if self.is_down.load(SeqCst) => Err("the database is down".into()),
            Some(delay) if starts() == 1 => Err(defer(ms(delay))),
            _ => job.perform(message).await,
        };
        self.running.fetch_sub(1, SeqCst);
        if result.is_ok() && !self.write("ok", job.n, message) {
            self.succeeded.lock().unwrap().push(job.n);
        }
        result
    }

    /// Each line is one write, so a killed process leaves whole lines.
    fn write(&self, event: &str, n: u32, message: &Message) -> bool {
        let Some(mut file) = self.file.as_ref() else {
            return false;
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
        let line = format!(
            "{event} {} {n} {} {now}\n",
            message.subscription(),
            message.attempt()
        );
        file.write_all(line.as_bytes()).unwrap();
        true
    }

    /// While paused, handlers start and then wait.
    pub fn pause(&self, paused: bool) {
        self.paused.send_replace(paused);
    }

    /// While it is down, every handler fails.
    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, SeqCst);
    }

    pub fn runs(&self) -> Vec<Run> {
        self.runs.lock().unwrap().clone()
    }

    pub fn started(&self) -> Vec<u32> {
        self.runs.lock().unwrap().iter().map(|run| run.n).collect()
    }

    pub fn succeeded(&self) -> Vec<u32> {
        self.succeeded.lock().unwrap().clone()
    }

    pub fn most_running(&self) -> usize {
        self.most_running.load(SeqCst)
    }

    pub async fn wait_for_runs(&self, count: usize) -> Vec<Run> {
        eventually(&format!("{count} runs"), async || {
            self.runs.lock().unwrap().len() >= count
        })
        .await;
        self.runs()
    }

    pub async fn wait_for_success(&self, n: u32) {
        eventually(&format!("job {n} to succeed"), async || {
            self.succeeded.lock().unwrap().contains(&n)
        })
        .await;
    }
}
