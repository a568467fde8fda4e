//! The optional part of the contract: what an operator can see and change.

use serde::Serialize;

use super::Subscription;
use crate::DeadLetter;

/// Decides the fate of each letter in [`Bus::visit_dead_letters`](super::Bus::visit_dead_letters).
pub type Decide<'a> = &'a mut (dyn FnMut(&Subscription, DeadLetter) -> Fate + Send);

/// What an adapter does with a dead letter that it has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Leave it.
    Keep,
    /// Deliver it to its own subscription alone, with no failures and all else unchanged. Remove the
    /// letter only once that is safe.
    Redrive,
    /// Remove it.
    Purge,
    /// Leave it, and show no more.
    Stop,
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
    /// Dead letters. If an adapter leaves this out, Clove visits them to count them.
    pub dead: Option<u64>,
}

impl Counts {
    /// For a subscription that the broker does not have.
    pub fn absent() -> Self {
        Self { absent: true, ..Self::default() }
    }
}

/// How many letters to fetch next, after a page of `previous` whose largest had `largest` bytes. Pages
/// start small and grow to 500 letters or about 4 MiB.
pub fn next_page_size(previous: usize, largest: usize) -> usize {
    (4 * 1024 * 1024 / largest.max(1)).min(previous.max(2) * 4).clamp(1, 500)
}
