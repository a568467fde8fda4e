//! Moves a message that has not started, so that its count of deliveries stays true.

use std::time::Duration;

use futures_util::future::join_all;

use super::Policy;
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
    let copy = async |delivery: &Delivery<_>| {
        let headers = Policy::headers_for_release(&delivery.message);
        if delivery.message.is_quarantined() {
            source.quarantine(delivery, &headers).await
        } else {
            source.retry(delivery, Duration::ZERO, &headers).await
        }
    };
    let left = deliveries.iter().map(async |delivery| {
        // A broker that is full still takes a release, which beats keeping the message here.
        let is_copied =
            policy.releases_by_copy(&delivery.message) && catching(copy(delivery)).await.is_ok();
        (!is_copied).then(|| delivery.clone())
    });
    join_all(left).await.into_iter().flatten().collect()
}

pub(in crate::engine) async fn to_quarantine<S: Source>(
    source: &S,
    policy: &Policy,
    suspect: &Delivery<S::Receipt>,
) -> Result<()> {
    source.quarantine(suspect, &policy.headers_for_quarantine(&suspect.message)).await
}
