//! Keeps a storm of failures from becoming a storm of log lines.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const BURST: u32 = 20;
const REFILL: Duration = Duration::from_secs(1);

/// Admits a burst of 20 log lines, then one a second.
#[derive(Debug, Default)]
pub struct LogLimit(Mutex<Bucket>);

#[derive(Debug, Default)]
struct Bucket {
    /// When every line admitted so far is paid for.
    paid_at: Option<Instant>,
    suppressed: u64,
}

impl LogLimit {
    /// `None` if this line should be dropped. Otherwise how many were dropped since the last one,
    /// if any were, ready to be a `tracing` field.
    pub fn admit(&self) -> Option<Option<u64>> {
        let (mut bucket, now) = (self.0.lock(), Instant::now());
        let paid_at = bucket.paid_at.map_or(now, |paid_at| paid_at.max(now)) + REFILL;
        if paid_at > now + REFILL * BURST {
            bucket.suppressed += 1;
            return None;
        }
        bucket.paid_at = Some(paid_at);
        Some(Some(std::mem::take(&mut bucket.suppressed)).filter(|&count| count > 0))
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
