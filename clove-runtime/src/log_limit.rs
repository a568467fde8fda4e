//! Keeps a storm of failures from becoming a storm of log lines.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

const BURST: u32 = 20;
const REFILL: Duration = Duration::from_secs(1);

/// Admits a burst of 20 log lines, then one a second. It logs how many it left out when they stop.
#[derive(Debug, Default)]
pub struct LogLimit(Arc<Mutex<Bucket>>);

#[derive(Debug, Default)]
struct Bucket {
    consumer: Option<String>,
    /// When every line admitted so far is paid for.
    paid_at: Option<Instant>,
    suppressed: u64,
}

impl LogLimit {
    /// A limit on the lines about this consumer.
    pub fn for_consumer(name: &str) -> Self {
        let limit = Self::default();
        limit.0.lock().consumer = Some(name.to_owned());
        limit
    }

    /// `None` if this line should be dropped. Otherwise how many were dropped since the last one,
    /// if any were, ready to be a `tracing` field.
    pub fn admit(&self) -> Option<Option<u64>> {
        let mut bucket = self.0.lock();
        let now = Instant::now();
        let paid_at = bucket.paid_at.map_or(now, |paid_at| paid_at.max(now)) + REFILL;
        if paid_at > now + REFILL * BURST {
            bucket.suppressed += 1;
            if bucket.suppressed == 1 {
                tokio::spawn(report_if_last(Arc::downgrade(&self.0), bucket.paid_at));
            }
            return None;
        }
        bucket.paid_at = Some(paid_at);
        Some(Some(std::mem::take(&mut bucket.suppressed)).filter(|&count| count > 0))
    }
}

/// While lines keep coming, the next one that is admitted carries the count.
async fn report_if_last(bucket: Weak<Mutex<Bucket>>, paid_at: Option<Instant>) {
    sleep(2 * REFILL).await;
    if let Some(bucket) = bucket.upgrade() {
        let mut bucket = bucket.lock();
        if bucket.paid_at == paid_at {
            bucket.report();
        }
    }
}

impl Bucket {
    fn report(&mut self) {
        let count = std::mem::take(&mut self.suppressed);
        if count > 0 {
            let consumer = self.consumer.as_deref();
            tracing::warn!(
                consumer,
                "{count} more line(s) like the last were left out of the log"
            );
        }
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        self.report();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn admits_a_burst_then_a_trickle_and_counts_the_rest() {
        let limit = LogLimit::default();
        assert_eq!((0..100).filter_map(|_| limit.admit()).count(), 20);
        tokio::time::advance(REFILL).await;
        assert_eq!([limit.admit(), limit.admit()], [Some(Some(80)), None]);
        tokio::time::advance(REFILL * 1000).await;
        assert_eq!((0..100).filter_map(|_| limit.admit()).count(), 20);
    }
}
