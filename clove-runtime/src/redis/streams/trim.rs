//! `max_len`: trims the channels that this process has published to or acked on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::adapter::LogLimit;
use crate::redis::fault::Fault;
use crate::redis::link::{Link, Script, script};

static TRIM: Script = script!("scripts/trim.lua");

/// Redis trims whole nodes, of up to 100 entries by default.
const SLACK: u64 = 200;
/// After a group vanishes, its consumers get this long to make it again before its entries can go.
const GROUP_GRACE: Duration = Duration::from_secs(30);
const WARN_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Trimmer {
    work: Arc<Work>,
    _task: AbortOnDropHandle<()>,
}

struct Work {
    link: Arc<Link>,
    max_len: u64,
    /// Never trimmed, though a consumer may read it.
    dead: Option<String>,
    /// How many groups each stream had at its last trim, and when.
    groups: Mutex<HashMap<String, (u64, Instant)>>,
    marked: Mutex<HashSet<String>>,
    has_marks: Notify,
    /// The streams that were named in a warning since that instant.
    warned: Mutex<(Instant, HashSet<String>)>,
    log: LogLimit,
}

impl Trimmer {
    pub(super) fn new(
        link: Arc<Link>,
        max_len: u64,
        dead: Option<String>,
        interval: Duration,
    ) -> Self {
        let (groups, marked, has_marks, log) = Default::default();
        let warned = Mutex::new((Instant::now(), HashSet::new()));
        let work = Arc::new(Work { link, max_len, dead, groups, marked, has_marks, warned, log });
        let background = Arc::clone(&work);
        let task = tokio::spawn(async move {
            loop {
                background.has_marks.notified().await;
                sleep(interval).await;
                background.trim_marked().await;
            }
        });
        Self { work, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn mark(&self, stream: &str) {
        let mut marked = self.work.marked.lock();
        if !marked.contains(stream) && self.work.dead.as_deref() != Some(stream) {
            marked.insert(stream.to_owned());
            self.work.has_marks.notify_one();
        }
    }

    /// A short-lived publisher trims too, if Redis is quick about it.
    pub(super) async fn finish(&self) {
        let _ = timeout(Duration::from_millis(100), self.work.trim_marked()).await;
    }
}

impl Work {
    async fn trim_marked(&self) {
        let marked = std::mem::take(&mut *self.marked.lock());
        self.groups.lock().retain(|_, (_, seen)| seen.elapsed() < GROUP_GRACE);
        for stream in marked {
            if let Err(fault) = self.trim(&stream).await
                && let Some(suppressed) = self.log.admit()
            {
                tracing::warn!(stream, suppressed, "the stream could not be trimmed: {fault}");
            }
        }
    }

    async fn trim(&self, stream: &str) -> Result<(), Fault> {
        loop {
            let known = self.groups.lock().get(stream).map_or(0, |(count, _)| *count);
            let (removed, length, slowest, groups): (u64, u64, Option<Vec<u8>>, u64) = self
                .link
                .run(&TRIM, 1, |command| command.arg(stream).arg(self.max_len).arg(known))
                .await?;
            if groups >= known {
                self.groups.lock().insert(stream.to_owned(), (groups, Instant::now()));
            }
            if length <= self.max_len.saturating_add(SLACK) {
                return Ok(());
            }
            // A run that removed much may only have reached the script's own limit.
            if removed < 10_000 {
                slowest.inspect(|group| {
                    self.warn_pinned(stream, &String::from_utf8_lossy(group), length)
                });
                return Ok(());
            }
        }
    }

    fn warn_pinned(&self, stream: &str, group: &str, length: u64) {
        let mut warned = self.warned.lock();
        if warned.0.elapsed() > WARN_EVERY {
            *warned = (Instant::now(), HashSet::new());
        }
        if warned.1.insert(stream.to_owned()) && self.log.admit().is_some() {
            tracing::warn!(
                "the stream {stream:?} has {length} entries, over its `max_len` of {}, because the group {group:?} \
                 has not acked them. If nothing uses that group, remove it with XGROUP DESTROY",
                self.max_len
            );
        }
    }
}
