//! What a message's delivery count means.

use std::time::Duration;

use crate::engine::terms::{Release, Terms};
use crate::{Headers, Message};

/// One crash or deploy is ordinary, so a second delivery is too.
const ORDINARY_DELIVERIES: u32 = 2;
/// How long a message may wait for a handler here before another replica gets the chance.
const PATIENCE: Duration = Duration::from_secs(1);
/// The same, when releasing the message could make it a suspect.
const LONG_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(in crate::engine) struct Policy {
    max_deliveries: Option<u32>,
    release: Release,
    order: Order,
    slots: usize,
}

/// The order in which a consumer promises to start messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Order {
    Any,
    /// The broker's, for first deliveries to a lone consumer with one handler.
    Arrival,
    /// Each key's, always.
    ByKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    Retries,
    Quarantine,
}

impl Policy {
    pub(in crate::engine) fn new(terms: &Terms, order: Order, slots: usize) -> Self {
        Self {
            max_deliveries: terms.max_deliveries,
            release: terms.release,
            order,
            slots,
        }
    }

    pub(in crate::engine) fn slots(&self) -> usize {
        self.slots
    }

    pub(in crate::engine) fn is_ordered(&self) -> bool {
        self.order == Order::ByKey
    }

    pub(in crate::engine) fn can_release(&self) -> bool {
        self.release != Release::Never
    }

    pub(in crate::engine) fn is_suspect(&self, message: &Message) -> bool {
        self.has_quarantine() && message.deliveries() > self.ordinary_deliveries()
    }

    /// How long `message` may wait for a handler before it is released.
    pub(in crate::engine) fn patience(&self, message: &Message) -> Duration {
        if self.counts_only_crashes() || message.deliveries() == 1 {
            PATIENCE
        } else {
            LONG_PATIENCE
        }
    }

    pub(in crate::engine) fn has_quarantine(&self) -> bool {
        self.max_deliveries.is_some()
    }

    pub(super) fn keeps_order(&self) -> bool {
        self.order != Order::Any
    }

    /// How many suspects may be written side by side. One at a time keeps their order, which matters
    /// for those that were only released too often.
    pub(in crate::engine) fn suspects_at_once(&self) -> usize {
        if self.order == Order::Arrival && self.slots == 1 {
            1
        } else {
            usize::MAX
        }
    }

    /// Where a release puts a copy of `message`, if it does not leave the message in its place.
    pub(super) fn copy_for_release(&self, message: &Message) -> Option<Queue> {
        let is_counted = self.release == Release::Counted;
        if !self.has_quarantine() {
            None
        } else if self.is_ordered() && message.is_retried_in_place() {
            // The copy keeps its attempts and its due time, and the next replica reads it first.
            Some(Queue::Quarantine)
        } else if is_counted && message.is_quarantined() {
            Some(Queue::Quarantine)
        } else {
            // The copy carries the true count, but goes to the back.
            (is_counted && !self.keeps_order()).then_some(Queue::Retries)
        }
    }

    pub(super) fn is_last_delivery(&self, message: &Message) -> bool {
        message.deliveries() >= self.max()
    }

    /// Whether there has really been a crash while this message from the quarantine was held.
    pub(super) fn has_seen_a_crash(&self, message: &Message) -> bool {
        self.counts_only_crashes() || message.deliveries() > self.ordinary_deliveries() + 1
    }

    /// For a copy of a message that did not start on this delivery.
    pub(super) fn headers_for_release(message: &Message) -> Headers {
        message.headers_for_copy(message.failures(), Some(message.deliveries() - 1))
    }

    /// For a suspect's copy. It always leaves one delivery, so that the suspect gets to run alone.
    pub(super) fn headers_for_quarantine(&self, message: &Message) -> Headers {
        let earlier = if self.counts_only_crashes() || message.is_quarantined() {
            (message.deliveries() - 1).min(self.max() - 1)
        } else {
            self.ordinary_deliveries()
        };
        message.headers_for_copy(message.failures(), Some(earlier))
    }

    /// Format 1 stored no count in the quarantine, where every message had had the ordinary ones.
    pub(super) fn mark_quarantined(&self, message: &mut Message) {
        message.mark_quarantined(self.ordinary_deliveries());
    }

    /// How many messages may run together on this message's delivery from the quarantine, itself
    /// included. Zero if it has had its last.
    ///
    /// The size halves with each delivery, or shrinks faster if it would not reach one in time.
    pub(super) fn group_size(&self, message: &Message) -> usize {
        let ordinary = self.ordinary_deliveries();
        let step = message.deliveries().saturating_sub(ordinary).max(1);
        let steps = self.max() - ordinary;
        if step >= steps {
            return usize::from(step == steps);
        }
        let slots = self.slots as f64;
        let factor = slots.powf(1.0 / f64::from(steps)).max(2.0);
        (slots / factor.powf(f64::from(step))).ceil().max(1.0) as usize
    }

    /// Whether a count is one of crashes that the message can have caused. An ordered consumer holds
    /// messages for long behind others, so theirs says little.
    fn counts_only_crashes(&self) -> bool {
        !self.is_ordered() && (self.release != Release::Counted || !self.keeps_order())
    }

    /// How many deliveries a message has before it is a suspect.
    fn ordinary_deliveries(&self) -> u32 {
        ORDINARY_DELIVERIES.min(self.max() - 1)
    }

    fn max(&self) -> u32 {
        self.max_deliveries.unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::subscription::Subscription;

    fn policy(max_deliveries: u32, slots: usize) -> Policy {
        Policy {
            max_deliveries: Some(max_deliveries),
            release: Release::Counted,
            order: Order::Any,
            slots,
        }
    }

    fn delivered(count: u32, headers: Headers) -> Message {
        let message = Message::new(&Subscription::new("c", "s"), "");
        message.with_headers(headers).with_delivery_count(count)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_poison_message_runs_exactly_max_deliveries_times_and_last_alone(
            max in 1_u32..40,
            slots in 1_usize..65_536,
        ) {
            let policy = policy(max, slots);
            let first = |count: &u32| policy.is_suspect(&delivered(*count, Headers::new()));
            let suspected_at = (1..).find(first).unwrap();
            let headers = policy.headers_for_quarantine(&delivered(suspected_at, Headers::new()));
            let sizes = (1..).map(|count| policy.group_size(&delivered(count, headers.clone())));
            let sizes: Vec<_> = sizes.take_while(|size| *size > 0).collect();

            prop_assert_eq!(suspected_at - 1 + sizes.len() as u32, max);
            prop_assert_eq!(sizes.last(), Some(&1));
            prop_assert!(sizes[0] <= slots.div_ceil(2));
            prop_assert!(sizes.windows(2).all(|pair| pair[1] <= pair[0].div_ceil(2)));
        }

        #[test]
        fn no_number_of_releases_makes_a_suspect(max in 2_u32..40, releases in 1..50) {
            let policy = policy(max, 64);
            let mut message = delivered(1, Headers::new());
            for _ in 0..releases {
                message = delivered(1, Policy::headers_for_release(&message));
            }
            prop_assert!(policy.copy_for_release(&message).is_some() && !policy.is_suspect(&message));
        }
    }
}
