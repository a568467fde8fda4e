//! What an operator can see and change on a bus.

use futures_util::future::BoxFuture;
use serde::Serialize;

use crate::subscription::Subscription;
use crate::{BrokerError, DeadLetter, Result};

/// A bus's counts and dead letters. None of it may disturb consuming, or create a subscription.
pub trait Admin: Send + Sync {
    /// What the broker holds for a subscription. Its cost must not grow with the counts.
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>>;

    /// Cursors that together cover the letters of these subscriptions that are dead now. Clove uses
    /// one at a time, and may not get to all of them.
    fn dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
    ) -> BoxFuture<'a, Result<Vec<Box<dyn Cursor + 'a>>>>;

    /// With [`Features::pause`](super::Features::pause): stores whether the subscription is paused, for
    /// each of its sources to [report](super::Inbox::set_paused). The subscription may not exist yet.
    fn set_paused<'a>(
        &'a self,
        _subscription: &'a Subscription,
        _is_paused: bool,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Err(BrokerError::invalid("the adapter has no `set_paused`").into()) })
    }

    /// Fails as subscribing would over what the broker has or lacks, and changes nothing. The `check`
    /// command calls it.
    fn inspect<'a>(&'a self, _subscription: &'a Subscription) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

/// One pass over dead letters, oldest first if the broker keeps an order. Dropping it loses none.
pub trait Cursor: Send {
    /// Up to `limit` more letters, each with its subscription. Empty only at the end.
    fn next_page(&mut self, limit: usize)
    -> BoxFuture<'_, Result<Vec<(Subscription, DeadLetter)>>>;

    /// Delivers the letters at these positions of the last page, each to its own subscription alone,
    /// with no failures and all else unchanged. A letter is removed only once that is safe.
    fn redrive<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>>;

    /// Removes the letters at these positions of the last page.
    fn purge<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>>;

    /// Ends the pass, for a broker that hides the letters that it has shown until then.
    fn close(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

/// How many messages one subscription has in each state. `None` where the broker cannot tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// The broker has no such subscription: no consumer has started yet, or it was deleted.
    pub absent: bool,
    /// Waiting on the broker for a consumer.
    pub backlog: Option<u64>,
    /// Delivered, and not yet settled.
    pub pending: Option<u64>,
    /// Retries that are not yet due.
    pub delayed: Option<u64>,
    /// Dead letters.
    pub dead: Option<u64>,
}

impl Counts {
    /// For a subscription that the broker does not have.
    pub fn absent() -> Self {
        Self {
            absent: true,
            ..Self::default()
        }
    }
}
