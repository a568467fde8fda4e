//! Counts what each subscription has on its broker.

use serde::Serialize;

use super::{App, Member};
use crate::adapter::{Counts, Fate, Subscription};
use crate::{Bus, Result};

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
            let Subscription { channel, name: subscription, .. } = consumer.subscription;
            let counts = bus.counts(&consumer.subscription).await?;
            rows.push(SubscriptionStatus {
                bus: consumer.bus,
                consumer: consumer.name,
                channel,
                subscription,
                counts,
            });
        }
        for connected in &self.shared.boot.buses {
            let members = self.shared.members.iter().map(|member| member.consumer.subscription);
            let uncounted = members
                .zip(&mut rows)
                .filter(|(_, row)| row.bus == connected.name && row.counts.dead.is_none());
            let (subscriptions, rows): (Vec<_>, Vec<_>) = uncounted.unzip();
            let mut totals = vec![0; rows.len()];
            let mut count = |subscription: &Subscription, _| {
                subscriptions
                    .iter()
                    .position(|it| it == subscription)
                    .inspect(|&index| totals[index] += 1);
                Fate::Keep
            };
            if !rows.is_empty()
                && connected.bus.visit_dead_letters(&subscriptions, &mut count).await?
            {
                rows.into_iter().zip(totals).for_each(|(row, total)| row.counts.dead = Some(total));
            }
        }
        Ok(rows)
    }
}
