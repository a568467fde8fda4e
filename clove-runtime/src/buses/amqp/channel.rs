//! A channel that receives from one queue, and its unacked deliveries.
//!
//! Each receipt keeps its channel open. When the last goes, the channel closes, and the broker takes
//! back anything that was sent on it and never seen.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::try_join_all;
use lapin::options::{
    BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicGetOptions, BasicNackOptions,
    BasicQosOptions,
};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Consumer};
use parking_lot::Mutex;
use tokio::sync::MutexGuard;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::delay;
use super::link::Link;
use crate::Result;

/// A quorum queue shuffles more than this many messages if they come back together.
const ORDERED_REQUEUES: usize = 32;

#[derive(Clone)]
pub(super) struct Receipt {
    pub(super) channel: Arc<QueueChannel>,
    pub(super) tag: u64,
    pub(super) received_at: Instant,
    pub(super) properties: Arc<BasicProperties>,
}

/// Opens [`QueueChannel`]s, and knows when they have all closed.
pub(super) struct Channels {
    link: Link,
    open: TaskTracker,
    reserved: Mutex<Vec<Channel>>,
}

impl Channels {
    pub(super) fn new(link: &Link) -> Self {
        let open = TaskTracker::new();
        // A tracker can be waited for only once it is closed. It still counts what is added later.
        open.close();
        Self {
            link: link.clone(),
            open,
            reserved: Mutex::default(),
        }
    }

    /// Opens channels ahead of their use, so that it is the boot that finds a limit on them.
    pub(super) async fn reserve(&self, count: usize) -> Result<()> {
        let channels = try_join_all((0..count).map(|_| self.link.channel())).await?;
        *self.reserved.lock() = channels;
        Ok(())
    }

    pub(super) async fn open(&self, queue: &str) -> Result<Arc<QueueChannel>> {
        let reserved = self.reserved.lock().pop();
        let channel = match reserved {
            Some(channel) if channel.status().connected() => channel,
            _ => self.link.channel().await?,
        };
        Ok(Arc::new(QueueChannel {
            link: self.link.clone(),
            channel,
            queue: queue.to_owned(),
            unacked: Mutex::default(),
            sending: tokio::sync::Mutex::default(),
            has_settled: AtomicBool::new(false),
            kept_consumer: Mutex::default(),
            token: self.open.token(),
        }))
    }

    pub(super) async fn all_closed(&self) {
        self.open.wait().await;
    }
}

pub(super) struct QueueChannel {
    link: Link,
    channel: Channel,
    queue: String,
    unacked: Mutex<BTreeSet<u64>>,
    /// Settling a tag that a wider ack has covered closes the channel, so they go out in turn.
    sending: tokio::sync::Mutex<()>,
    has_settled: AtomicBool,
    kept_consumer: Mutex<Option<Consumer>>,
    token: TaskTrackerToken,
}

#[derive(Clone, Copy)]
enum Settle {
    Ack,
    Requeue,
}

impl QueueChannel {
    /// Deliveries must get their receipts in the order that they came.
    pub(super) fn receipt(self: &Arc<Self>, tag: u64, properties: BasicProperties) -> Receipt {
        self.unacked.lock().insert(tag);
        Receipt {
            channel: Arc::clone(self),
            tag,
            received_at: Instant::now(),
            properties: Arc::new(properties),
        }
    }

    /// If not, the broker has taken its messages back, and there is nothing to settle.
    pub(super) fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    pub(super) fn unacked(&self) -> Vec<u64> {
        self.unacked.lock().iter().copied().collect()
    }

    pub(super) fn queue(&self) -> &str {
        &self.queue
    }

    /// For requests about other things than its deliveries.
    pub(super) fn raw(&self) -> &Channel {
        &self.channel
    }

    pub(super) async fn length(&self) -> Result<u32> {
        self.link.length(&self.channel, &self.queue).await
    }

    /// The length, once the queue has applied what it has been sent so far.
    pub(super) async fn catch_up(&self) -> Result<u32> {
        catch_up(&self.link, &self.channel, &self.queue).await
    }

    pub(super) async fn get(&self) -> Result<Option<lapin::message::Delivery>> {
        let get = self
            .channel
            .basic_get(self.queue.as_str().into(), BasicGetOptions::default());
        Ok(self.link.request(get).await?.map(|got| got.delivery))
    }

    /// Starts a consumer that is sent at most `prefetch` unacked messages.
    pub(super) async fn consume(&self, prefetch: u16) -> Result<Consumer> {
        self.link
            .request(self.channel.basic_qos(prefetch, BasicQosOptions::default()))
            .await?;
        let queue = self.queue.as_str().into();
        let options = BasicConsumeOptions::default();
        let consume = self
            .channel
            .basic_consume(queue, "".into(), options, FieldTable::default());
        self.link.request(consume).await
    }

    /// Keeps the consumer until the channel has closed. Dropping it sooner would cancel it, and what
    /// was under way would then go back to the queue ahead of the earlier messages that are held.
    pub(super) fn keep_until_closed(&self, consumer: &Consumer) {
        *self.kept_consumer.lock() = Some(consumer.clone());
    }

    pub(super) async fn cancel(&self, consumer: &Consumer) -> Result<()> {
        let cancel = self
            .channel
            .basic_cancel(consumer.tag(), BasicCancelOptions::default());
        self.link.request(cancel).await
    }

    /// No ack is sent until the result is dropped.
    pub(super) async fn hold_acks(&self) -> MutexGuard<'_, ()> {
        self.sending.lock().await
    }

    pub(super) async fn ack(&self, tags: Vec<u64>) -> Result<()> {
        self.settle(tags, Settle::Ack).await
    }

    /// Puts the messages back at the front of the queue, in the order of `tags`.
    pub(super) async fn requeue(&self, tags: &[u64]) -> Result<()> {
        for (index, chunk) in tags.chunks(ORDERED_REQUEUES).enumerate() {
            if index > 0 && self.is_open() {
                flush(&self.link, &self.channel, &self.queue).await?;
            }
            self.settle(chunk.to_vec(), Settle::Requeue).await?;
        }
        Ok(())
    }

    async fn settle(&self, mut tags: Vec<u64>, how: Settle) -> Result<()> {
        let _turn = self.sending.lock().await;
        self.has_settled.store(true, Relaxed);
        let frames = frames(&self.unacked.lock(), &mut tags);
        let send = async |(tag, multiple)| match how {
            Settle::Ack => {
                self.channel
                    .basic_ack(tag, BasicAckOptions { multiple })
                    .await
            }
            Settle::Requeue => {
                self.channel
                    .basic_nack(
                        tag,
                        BasicNackOptions {
                            multiple,
                            requeue: true,
                        },
                    )
                    .await
            }
        };
        let sends: Vec<_> = frames.into_iter().map(send).collect();
        let sent = self.link.request(try_join_all(sends)).await;
        if self.is_open() {
            sent?;
        }
        // Only now, so that no later ack can cover a message whose requeue was not sent.
        let mut unacked = self.unacked.lock();
        for tag in &tags {
            unacked.remove(tag);
        }
        Ok(())
    }
}

/// The frames that settle `tags`: each a tag, and whether it covers all earlier ones too. Sorts
/// `tags`. Those that are already settled get no frame.
fn frames(unacked: &BTreeSet<u64>, tags: &mut Vec<u64>) -> Vec<(u64, bool)> {
    tags.sort_unstable();
    tags.dedup();
    let oldest = unacked
        .iter()
        .zip(tags.iter())
        .take_while(|(left, right)| left == right)
        .count();
    let (oldest, scattered) = tags.split_at(oldest);
    let covering = oldest.last().map(|tag| (*tag, true));
    let singles = scattered
        .iter()
        .filter(|tag| unacked.contains(tag))
        .map(|tag| (*tag, false));
    covering.into_iter().chain(singles).collect()
}

impl Drop for QueueChannel {
    fn drop(&mut self) {
        let link = self.link.clone();
        let channel = self.channel.clone();
        let queue = std::mem::take(&mut self.queue);
        let has_settled = *self.has_settled.get_mut();
        let kept_consumer = self.kept_consumer.get_mut().take();
        let close = async move {
            let _kept_consumer = kept_consumer;
            if has_settled {
                flush(&link, &channel, &queue).await?;
            }
            link.request(channel.close(200, "done".into())).await
        };
        self.token
            .task_tracker()
            .spawn_on(close, self.link.runtime());
    }
}

/// Waits for the queue to apply the acks and requeues that were sent, which get no answer.
///
/// A channel whose quorum queue is busy holds them back, merges them, and forgets them if it closes.
/// One round lets the channel send what it held back, and a second sees that applied.
async fn flush(link: &Link, channel: &Channel, queue: &str) -> Result<()> {
    link.length(channel, queue).await?;
    catch_up(link, channel, queue).await?;
    catch_up(link, channel, queue).await.map(drop)
}

/// A `get` on any quorum queue waits for the log that they all share to be written. Asking the length
/// then waits for this queue.
async fn catch_up(link: &Link, channel: &Channel, queue: &str) -> Result<u32> {
    let get = channel.basic_get(delay::quietest_queue().into(), BasicGetOptions::default());
    link.request(get).await?;
    link.length(channel, queue).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_settle_the_given_tags_once_and_no_others() {
        let mut rng = fastrand::Rng::with_seed(22);
        for _ in 0..5000 {
            let unacked: BTreeSet<u64> = (1..9).filter(|_| rng.bool()).collect();
            let mut tags: Vec<u64> = (0..rng.usize(..12)).map(|_| rng.u64(1..9)).collect();
            let expected: BTreeSet<_> = &unacked - &tags.iter().copied().collect();

            let mut left = unacked.clone();
            for (tag, multiple) in frames(&unacked, &mut tags) {
                assert!(left.remove(&tag), "RabbitMQ would close the channel");
                left.retain(|other| !multiple || *other > tag);
            }
            assert_eq!(left, expected);
        }
    }
}
