//! Counts what each subscription has on its broker.

use serde::Serialize;

use super::{App, Member};
use crate::Result;
use crate::adapter::Counts;
use crate::telemetry::Labels;

/// One subscription's row in [`App::status`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SubscriptionStatus {
    /// The bus's name.
    pub bus: &'static str,
    /// The consumer's display name.
    pub consumer: &'static str,
    /// The channel or pattern.
    pub channel: &'static str,
    /// The subscription's name.
    pub subscription: &'static str,
    /// What the broker holds for it, across all replicas.
    #[serde(flatten)]
    pub counts: Counts,
}

impl<C> App<C> {
    /// Asks the brokers what each subscription has.
    pub async fn status(&self) -> Result<Vec<SubscriptionStatus>> {
        let mut rows = Vec::new();
        for Member { consumer, bus, .. } in &self.shared.members {
            let Labels {
                name, subscription, ..
            } = consumer.labels;
            let counts = match &bus.features.admin {
                Some(admin) => admin.counts(&subscription).await?,
                None => Counts::default(),
            };
            rows.push(SubscriptionStatus {
                bus: consumer.labels.bus,
                consumer: name,
                channel: subscription.channel,
                subscription: subscription.name,
                counts,
            });
        }
        Ok(rows)
    }
}
