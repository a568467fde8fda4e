//! Removes the oldest messages from the channels' streams, once no consumer needs them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::api::Api;
use super::consumers::ConsumerInfo;
use super::streams::StreamInfo;
use super::{settings, store};
use crate::Result;
use crate::adapter::LogLimit;

const DEFAULT_MESSAGES: u64 = 100_000;
const DEFAULT_BYTES: u64 = 128 * 1024 * 1024;
const INTERVAL: Duration = Duration::from_secs(1);
/// After a consumer vanishes, its processes get this long to make it again before its messages can go.
const CONSUMER_GRACE: Duration = Duration::from_secs(30);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// What a stream keeps, beyond what its consumers need.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Retention {
    /// A bounded history, in the streams that have Clove's mark.
    Default,
    /// So many messages, in any stream.
    MaxLen(u64),
    All,
}

pub(super) struct Trimmer {
    api: Api,
    retention: Retention,
    streams: Mutex<HashMap<String, Watched>>,
    is_due: AtomicBool,
    log: LogLimit,
}

#[derive(Default)]
struct Watched {
    /// The most consumers that it has had lately, and when it last had so many.
    consumers: Option<(usize, Instant)>,
    warned_at: Option<Instant>,
}

impl Trimmer {
    /// Trims in the background until the result is dropped.
    pub(super) fn spawn(api: Api, retention: Retention) -> Arc<Self> {
        let trimmer = Arc::new(Self {
            api,
            retention,
            streams: Mutex::default(),
            is_due: AtomicBool::default(),
            log: LogLimit::default(),
        });
        let weak = Arc::downgrade(&trimmer);
        tokio::spawn(async move {
            loop {
                sleep(INTERVAL).await;
                let Some(trimmer) = weak.upgrade() else {
                    return;
                };
                trimmer.trim_if_due().await;
            }
        });
        trimmer
    }

    pub(super) fn include(&self, stream: &StreamInfo) {
        if excess(stream, self.retention).is_some() {
            self.streams
                .lock()
                .entry(stream.name().to_owned())
                .or_default();
        }
    }

    /// Says that the streams may have grown.
    pub(super) fn wake(&self) {
        self.is_due.store(true, Relaxed);
    }

    fn has_lost_a_consumer(&self, stream: &StreamInfo) -> bool {
        let mut streams = self.streams.lock();
        let known = &mut streams
            .entry(stream.name().to_owned())
            .or_default()
            .consumers;
        let count = stream.state.consumer_count;
        if known.is_some_and(|(most, at)| count < most && at.elapsed() < CONSUMER_GRACE) {
            return true;
        }
        *known = Some((count, Instant::now()));
        false
    }

    fn warn_held_back(&self, stream: &StreamInfo, consumer: &str) {
        let mut streams = self.streams.lock();
        let warned_at = &mut streams
            .entry(stream.name().to_owned())
            .or_default()
            .warned_at;
        if warned_at.is_none_or(|at| at.elapsed() > WARN_EVERY) {
            *warned_at = Some(Instant::now());
            tracing::warn!(
                stream = stream.name(),
                "the stream keeps {} messages because the consumer {consumer:?} is behind. If nothing \
                 uses that consumer, delete it",
                stream.state.messages
            );
        }
    }

    pub(super) async fn trim_if_due(&self) {
        if self.api.check_connected().is_err() || !self.is_due.swap(false, Relaxed) {
            return;
        }
        let streams: Vec<_> = self.streams.lock().keys().cloned().collect();
        for stream in streams {
            if let Err(error) = self.trim(&stream).await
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

    async fn trim(&self, name: &str) -> Result<()> {
        let Some(stream) = StreamInfo::fetch(&self.api, name).await? else {
            return Ok(());
        };
        let excess = excess(&stream, self.retention).unwrap_or(0);
        let has_lost_a_consumer = self.has_lost_a_consumer(&stream);
        if excess == 0 {
            return Ok(());
        }
        if has_lost_a_consumer {
            self.wake();
            return Ok(());
        }
        let keep_from = self
            .first_needed(&stream, stream.state.first_seq + excess)
            .await?;
        // A purge from sequence 1 would empty the stream.
        if keep_from > stream.state.first_seq.max(1) {
            let request = json!({ "seq": keep_from });
            self.api
                .command(&format!("STREAM.PURGE.{name}"), request)
                .await?;
            // The excess was worked out from the average size, so there may be more.
            self.wake();
        }
        Ok(())
    }

    /// The first sequence that a consumer needs, or `limit` if that is lower.
    async fn first_needed(&self, stream: &StreamInfo, limit: u64) -> Result<u64> {
        let consumers = ConsumerInfo::list(&self.api, stream.name()).await?;
        // One has just been deleted, or a cluster has left it out.
        if consumers.len() < stream.state.consumer_count {
            return Ok(0);
        }
        let mut first = limit;
        let mut slowest = None;
        for consumer in consumers {
            for filter in consumer.filters() {
                // Early releases of NATS 2.9 make such a consumer forget what it has not acked.
                if filter == ">"
                    && consumer.num_ack_pending > 0
                    && !self.api.client().is_server_compatible(2, 10, 0)
                {
                    return Ok(0);
                }
                // A consumer's position stays behind while only other subjects get messages.
                let from = consumer.finished() + 1;
                if from < first
                    && let Some(needed) =
                        store::get(&self.api, stream.name(), from, Some(&filter)).await?
                    && needed.sequence < first
                {
                    first = needed.sequence;
                    slowest = Some(consumer.name.clone());
                }
            }
        }
        if let Some(consumer) = slowest {
            self.warn_held_back(stream, &consumer);
        }
        Ok(first)
    }
}

/// How many messages the stream has too many. `None` if it is not to be trimmed.
fn excess(stream: &StreamInfo, retention: Retention) -> Option<u64> {
    let state = &stream.state;
    let keep = match retention {
        _ if stream.config["retention"] != "limits" => return None,
        Retention::MaxLen(messages) => messages,
        Retention::Default if stream.is_marked() => {
            // History must not fill a stream that has limits, which would then refuse publishes.
            let half_of =
                |name: &str| settings::limit(&stream.config[name]).map_or(u64::MAX, |it| it / 2);
            let bytes = DEFAULT_BYTES.min(half_of("max_bytes"));
            let average_size = state.bytes.div_ceil(state.messages.max(1)).max(1);
            DEFAULT_MESSAGES
                .min(half_of("max_msgs"))
                .min(bytes / average_size)
        }
        Retention::Default | Retention::All => return None,
    };
    Some(state.messages.saturating_sub(keep))
}
