//! Trims the channels that this process publishes to or consumes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::builder::Options;
use super::keys;
use crate::BrokerError;
use crate::adapter::LogLimit;
use crate::buses::redis::error::ErrorCode;
use crate::buses::redis::link::Link;
use crate::buses::redis::script::{Script, script};

static TRIM: Script = script!("scripts/common.lua", "scripts/trim.lua");
/// See `trim.lua`.
type TrimReply = (u64, u64, u64, bool, Option<Vec<u8>>);

const DEFAULT_MAX_LEN: u64 = 100_000;
const DEFAULT_MAX_BYTES: u64 = 128 * 1024 * 1024;
/// After a group vanishes, its consumers get this long to make it again before its entries can go.
const GROUP_GRACE: Duration = Duration::from_secs(30);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// What a channel keeps of the entries that no group needs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Retention {
    /// A bounded length and size if Clove created the stream, and otherwise all.
    Default,
    MaxLen(u64),
    All,
}

pub(super) struct Trimmer {
    work: Arc<Work>,
    _task: AbortOnDropHandle<()>,
}

struct Work {
    link: Arc<Link>,
    max_len: u64,
    /// Set only for [`Retention::Default`].
    max_bytes: Option<u64>,
    /// Never trimmed, though a consumer may read it.
    dead: Option<String>,
    /// How many groups each stream had at its last trim, and when.
    groups: Mutex<HashMap<String, (u64, Instant)>>,
    scheduled: Mutex<HashSet<String>>,
    has_work: Notify,
    /// The streams that were named in a warning since that instant.
    warned: Mutex<(Instant, HashSet<String>)>,
    log: LogLimit,
}

impl Trimmer {
    /// `None` if the options keep everything.
    pub(super) fn start(link: Arc<Link>, options: &Options) -> Option<Self> {
        let (max_len, max_bytes) = match options.retention {
            Retention::Default => (DEFAULT_MAX_LEN, Some(DEFAULT_MAX_BYTES)),
            Retention::MaxLen(max_len) => (max_len, None),
            Retention::All => return None,
        };
        let work = Arc::new(Work {
            link,
            max_len,
            max_bytes,
            dead: options.dead_stream().map(String::from),
            groups: Mutex::default(),
            scheduled: Mutex::default(),
            has_work: Notify::new(),
            warned: Mutex::new((Instant::now(), HashSet::new())),
            log: LogLimit::default(),
        });
        let background = Arc::clone(&work);
        let interval = options.scan_interval();
        let task = tokio::spawn(async move {
            loop {
                background.has_work.notified().await;
                sleep(interval).await;
                background.trim_scheduled().await;
            }
        });
        Some(Self {
            work,
            _task: AbortOnDropHandle::new(task),
        })
    }

    pub(super) fn schedule(&self, stream: &str) {
        let mut scheduled = self.work.scheduled.lock();
        if !scheduled.contains(stream) && self.work.dead.as_deref() != Some(stream) {
            scheduled.insert(stream.to_owned());
            self.work.has_work.notify_one();
        }
    }

    /// A short-lived publisher trims too, if Redis is quick about it.
    pub(super) async fn finish(&self) {
        let _ = timeout(Duration::from_millis(100), self.work.trim_scheduled()).await;
    }
}

impl Work {
    async fn trim_scheduled(&self) {
        let streams = std::mem::take(&mut *self.scheduled.lock());
        self.groups
            .lock()
            .retain(|_, (_, seen)| seen.elapsed() < GROUP_GRACE);
        for stream in streams {
            // A Redis that is away is reported by whoever publishes or reads.
            if let Err(error) = self.trim(&stream).await
                && error.code().is_some()
                && let Some(suppressed) = self.log.admit()
            {
                tracing::warn!(
                    stream,
                    suppressed,
                    "the stream could not be trimmed: {error}"
                );
            }
        }
    }

    async fn trim(&self, stream: &str) -> Result<(), BrokerError> {
        let mark = keys::mark(stream);
        loop {
            let known = self
                .groups
                .lock()
                .get(stream)
                .map_or(0, |(count, _)| *count);
            let arguments = (known, self.max_len, self.max_bytes);
            let (groups, removed, length, is_over, slowest): TrimReply =
                self.link.run(&TRIM, &[stream, &mark], arguments).await?;
            if groups >= known {
                self.groups
                    .lock()
                    .insert(stream.to_owned(), (groups, Instant::now()));
            }
            if removed > 0 && groups == 0 && self.max_bytes.is_some() && self.may_warn(stream) {
                tracing::warn!(
                    "the stream {stream:?} has no subscription, and keeps only its newest {length} \
                     messages. Start its consumers, or set `keep_all()` on the bus"
                );
            }
            if !is_over {
                return Ok(());
            }
            if removed == 0 {
                if let Some(group) = slowest {
                    self.warn_pinned(stream, &String::from_utf8_lossy(&group), length);
                }
                return Ok(());
            }
        }
    }

    fn warn_pinned(&self, stream: &str, group: &str, length: u64) {
        let limit = match self.max_bytes {
            Some(bytes) => format!("limit of {} or {} MiB", self.max_len, bytes >> 20),
            None => format!("`max_len` of {}", self.max_len),
        };
        if self.may_warn(stream) {
            tracing::warn!(
                "the stream {stream:?} has {length} entries, over its {limit}, because the group {group:?} \
                 has not acked them. If nothing uses that group, remove it with XGROUP DESTROY"
            );
        }
    }

    fn may_warn(&self, stream: &str) -> bool {
        let mut warned = self.warned.lock();
        if warned.0.elapsed() > WARN_EVERY {
            *warned = (Instant::now(), HashSet::new());
        }
        warned.1.insert(stream.to_owned()) && self.log.admit().is_some()
    }
}
