//! Moves a message that has not started, so that its count of deliveries stays true.

use std::time::Duration;

use futures_util::future::join_all;

use super::policy::{Policy, Queue};
use crate::Result;
use crate::engine::delivery::Delivery;
use crate::engine::source::Source;
use crate::error::catching;

/// Releases by copy where the policy says so. Returns the messages that are left to release in place.
pub(in crate::engine) async fn release_by_copy<S: Source>(
    source: &S,
    policy: &Policy,
    deliveries: &[Delivery<S::Receipt>],
) -> Vec<Delivery<S::Receipt>> {
    let copy = async |delivery: &Delivery<_>, queue| {
        let headers = Policy::headers_for_release(&delivery.message);
        match queue {
            Queue::Retries => source.retry(delivery, Duration::ZERO, &headers).await,
            Queue::Quarantine => source.quarantine(delivery, &headers).await,
        }
    };
    let left = deliveries.iter().map(async |delivery| {
        match policy.copy_for_release(&delivery.message) {
            Some(queue) if catching(copy(delivery, queue)).await.is_ok() => None,
            // A broker that is full still takes a release, which beats keeping the message here.
            _ => Some(delivery.clone()),
        }
    });
    join_all(left).await.into_iter().flatten().collect()
}

pub(in crate::engine) async fn to_quarantine<S: Source>(
    source: &S,
    policy: &Policy,
    suspect: &Delivery<S::Receipt>,
) -> Result<()> {
    source
        .quarantine(suspect, &policy.headers_for_quarantine(&suspect.message))
        .await
}
