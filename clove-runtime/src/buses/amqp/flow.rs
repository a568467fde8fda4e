//! One channel's unsettled deliveries from one queue.
//!
//! Each receipt keeps its flow alive. When the last goes, the channel closes, and the broker takes back
//! anything that was sent on it and never seen.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicGetOptions, BasicNackOptions, BasicQosOptions,
};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::declare::length;
use super::delay;
use super::topology::Lane;
use crate::Result;

const CLOSE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Receipt {
    pub(super) flow: Arc<Flow>,
    pub(super) tag: u64,
    pub(super) properties: Arc<BasicProperties>,
}

pub(super) struct Flow {
    pub(super) channel: Channel,
    pub(super) lane: Lane,
    pub(super) queue: String,
    unsettled: Mutex<BTreeSet<u64>>,
    /// Settling a tag that a wider ack has covered closes the channel, so they go out in turn.
    pub(super) sending: tokio::sync::Mutex<()>,
    has_settled: AtomicBool,
    token: TaskTrackerToken,
}

/// Counts flows. Closing it only lets it be waited for.
pub(super) fn tracker() -> TaskTracker {
    let flows = TaskTracker::new();
    flows.close();
    flows
}

impl Flow {
    /// `flows` counts it until its channel has closed.
    pub(super) fn new(channel: Channel, lane: Lane, queue: &str, flows: &TaskTracker) -> Arc<Self> {
        let (unsettled, sending, has_settled) = Default::default();
        Arc::new(Self {
            channel,
            lane,
            queue: queue.to_owned(),
            unsettled,
            sending,
            has_settled,
            token: flows.token(),
        })
    }

    /// Deliveries must be noted in the order that they came.
    pub(super) fn receipt(self: &Arc<Self>, tag: u64, properties: BasicProperties) -> Receipt {
        self.unsettled.lock().insert(tag);
        Receipt { flow: Arc::clone(self), tag, properties: Arc::new(properties) }
    }

    /// Starts a consumer that is sent at most `prefetch` unsettled messages.
    pub(super) async fn consume(&self, prefetch: u16) -> lapin::Result<lapin::Consumer> {
        self.channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
        let queue = self.queue.as_str().into();
        let options = BasicConsumeOptions::default();
        self.channel.basic_consume(queue, "".into(), options, FieldTable::default()).await
    }

    pub(super) fn unsettled_tags(&self) -> Vec<u64> {
        self.unsettled.lock().iter().copied().collect()
    }

    pub(super) fn unsettled(&self) -> usize {
        self.unsettled.lock().len()
    }

    /// If not, the broker has taken its messages back, and there is nothing to settle.
    pub(super) fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    /// Acks the tags, or with `requeue` hands them back. One frame covers all that precede every
    /// unsettled one.
    pub(super) async fn settle(&self, mut tags: Vec<u64>, requeue: bool) -> lapin::Result<()> {
        let _turn = self.sending.lock().await;
        self.has_settled.store(true, Relaxed);
        tags.sort_unstable();
        let first_left = {
            let mut unsettled = self.unsettled.lock();
            tags.retain(|tag| unsettled.remove(tag));
            unsettled.first().copied().unwrap_or(u64::MAX)
        };
        let (leading, scattered) = tags.split_at(tags.partition_point(|tag| *tag < first_left));
        let frames = leading
            .last()
            .map(|tag| (*tag, true))
            .into_iter()
            .chain(scattered.iter().map(|tag| (*tag, false)));
        let send = async |(tag, multiple)| match requeue {
            true => self.channel.basic_nack(tag, BasicNackOptions { multiple, requeue }).await,
            false => self.channel.basic_ack(tag, BasicAckOptions { multiple }).await,
        };
        match try_join_all(frames.map(send).collect::<Vec<_>>()).await {
            Err(error) if self.is_open() => Err(error),
            _ => Ok(()),
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (channel, has_settled) = (self.channel.clone(), *self.has_settled.get_mut());
        let queue = std::mem::take(&mut self.queue);
        let closing = async move {
            if has_settled {
                flush_acks(&channel, &queue).await?;
            }
            Result::<()>::Ok(channel.close(200, "done".into()).await?)
        };
        self.token.task_tracker().spawn_on(timeout(CLOSE_LIMIT, closing), &runtime);
    }
}

/// Acks get no answer, and a channel whose quorum queue is busy holds them back and forgets them when it
/// closes. Asking the queue its length waits for it to catch up with what it was sent. A `get` waits for
/// the log that all quorum queues share to be written.
async fn flush_acks(channel: &Channel, queue: &str) -> Result<()> {
    length(channel, queue).await?;
    for _ in 0..2 {
        channel.basic_get(delay::quietest_queue().into(), BasicGetOptions::default()).await?;
        length(channel, queue).await?;
    }
    Ok(())
}
