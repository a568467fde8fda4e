//! What the engine has to tell the broker about the messages that it holds.

use std::slice;
use std::time::Duration;

use super::delivery::Delivery;
use crate::Headers;

/// A request that is repeated until the broker accepts it.
#[derive(Debug)]
pub(super) enum Write<R> {
    /// Acks that have failed once. They are repeated apart, so that later acks go on.
    Ack(Vec<R>),
    Retry {
        delivery: Delivery<R>,
        delay: Duration,
        headers: Box<Headers>,
    },
    Reject {
        delivery: Delivery<R>,
        reason: String,
        failures: u32,
    },
    Release(Vec<Delivery<R>>),
    Quarantine(Vec<Delivery<R>>),
}

impl<R> Write<R> {
    /// Whether it moves messages that no handler has run. Reading waits for those, to keep order.
    pub(super) fn is_move(&self) -> bool {
        matches!(self, Self::Release(_) | Self::Quarantine(_))
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &R> {
        let bare = if let Self::Ack(receipts) = self {
            &receipts[..]
        } else {
            &[]
        };
        bare.iter()
            .chain(self.deliveries().iter().map(|delivery| &delivery.receipt))
    }

    pub(super) fn bytes(&self) -> usize {
        self.deliveries()
            .iter()
            .map(|delivery| delivery.message.size())
            .sum()
    }

    fn deliveries(&self) -> &[Delivery<R>] {
        match self {
            Self::Ack(_) => &[],
            Self::Retry { delivery, .. } | Self::Reject { delivery, .. } => {
                slice::from_ref(delivery)
            }
            Self::Release(deliveries) | Self::Quarantine(deliveries) => deliveries,
        }
    }
}
