//! Every check, with what it needs. A new check is one function and one line here.

use futures_util::future::BoxFuture;

use super::bench::Bench;
use super::{admin, delays, delivery, durability, lock, order, pause, poison, release, retries};
use crate::adapter::{Features, Release, Terms};
use crate::{Capabilities, Result, Retries};

macro_rules! checks {
    ($($module:ident::$check:ident: [$($need:ident),*],)*) => {
        &[$(Check {
            name: stringify!($check),
            needs: &[$(Need::$need),*],
            run: |bench| Box::pin($module::$check(bench)),
        }),*]
    };
}

pub(super) const CHECKS: &[Check] = checks![
    delivery::messages_arrive_whole: [],
    delivery::messages_arrive_in_order: [Fifo],
    delivery::headers_arrive_or_are_refused: [],
    delivery::every_subscription_gets_every_message: [],
    delivery::a_later_subscription_starts_at_new_messages: [],
    delivery::max_in_flight_is_reached_and_kept: [],
    delivery::a_rejected_message_is_gone: [],
    delivery::patterns_report_the_concrete_channel: [Patterns],
    retries::a_retry_reaches_only_its_subscription: [Retries],
    retries::a_retry_carries_the_counter_and_the_message: [Retries],
    retries::a_retry_keeps_its_concrete_channel: [Retries, Patterns],
    retries::a_delay_is_waited_out_and_holds_up_nothing: [DelayedRetries],
    durability::replicas_share_a_subscription: [Retries],
    durability::a_slow_handler_keeps_its_message: [Retries],
    durability::a_restart_loses_and_repeats_nothing: [Retries, Broker],
    durability::a_dead_replicas_message_comes_back: [Retries, Broker],
    durability::early_messages_wait_for_the_first_subscriptions: [Durable],
    durability::consuming_resumes_after_an_interruption: [Interrupt],
    release::a_release_loses_nothing_and_counts_as_declared: [Release, Broker],
    release::released_messages_come_back_at_once_and_in_order: [Release, Broker, Fifo],
    release::a_pause_keeps_the_read_alive_and_loses_nothing: [Release],
    release::a_replica_that_joins_repeats_nothing: [Release],
    poison::a_crash_counts_as_a_delivery: [Quarantine, Broker],
    poison::the_quarantine_keeps_messages_whole: [Quarantine],
    poison::a_poison_message_is_dead_lettered: [Quarantine, Broker, Admin],
    admin::dead_letters_are_listed_redriven_and_purged: [Retries, Admin],
    admin::counts_tell_an_absent_subscription: [Admin],
    lock::one_replica_holds_the_lock_at_a_time: [Lock],
    lock::a_dead_replicas_lock_is_freed: [Lock, Broker],
    order::order_holds_over_replicas_and_retries: [Ordering, Lock],
    order::order_holds_through_a_clean_handover: [Ordering, Lock],
    order::order_holds_through_a_crash: [Ordering, Lock, Broker],
    order::turning_order_on_and_off_loses_nothing: [Ordering, Lock],
    pause::a_pause_and_a_resume_reach_a_running_replica: [Pause, Admin],
    pause::a_new_replica_starts_paused: [Pause, Admin],
    delays::a_delayed_publish_is_never_early: [Delays],
    delays::a_long_delay_holds_up_no_shorter_one: [Delays],
];

pub(super) struct Check {
    pub(super) name: &'static str,
    needs: &'static [Need],
    pub(super) run: for<'a> fn(&'a Bench<'a, '_>) -> BoxFuture<'a, Result<()>>,
}

impl Check {
    pub(super) fn reason_to_skip(&self, declared: &Declared) -> Option<&'static str> {
        self.needs.iter().find_map(|need| declared.lack_of(*need))
    }

    /// Whether it would break the connections of any check beside it.
    pub(super) fn interrupts(&self) -> bool {
        self.needs.contains(&Need::Interrupt)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Admin,
    /// Messages are kept outside the consumer's process.
    Broker,
    DelayedRetries,
    Delays,
    Durable,
    Fifo,
    Interrupt,
    Lock,
    Ordering,
    Patterns,
    Pause,
    Quarantine,
    Release,
    Retries,
}

/// What the adapter and its author say that it can do.
pub(super) struct Declared {
    pub(super) capabilities: Capabilities,
    pub(super) features: Features,
    pub(super) terms: Terms,
    pub(super) can_interrupt: bool,
}

impl Declared {
    fn lack_of(&self, need: Need) -> Option<&'static str> {
        let Self {
            capabilities,
            features,
            terms,
            can_interrupt,
        } = self;
        let (is_met, reason) = match need {
            Need::Admin => (
                features.admin.is_some(),
                "the bus declares no `Features::admin`",
            ),
            Need::Broker => (!terms.in_process, "the source declares `Terms::in_process`"),
            Need::DelayedRetries => (
                capabilities.retries == Retries::Delayed,
                "the bus does not delay retries",
            ),
            Need::Delays => (
                features.delays,
                "the bus does not declare `Features::delays(true)`",
            ),
            Need::Durable => (
                features.durable,
                "the bus does not declare `Features::durable`",
            ),
            Need::Fifo => (features.fifo, "the bus declares `Features::fifo(false)`"),
            Need::Interrupt => (*can_interrupt, "`Suite::interrupt` was not given"),
            Need::Lock => (
                features.lock,
                "the bus does not declare `Features::lock(true)`",
            ),
            Need::Ordering => (
                features.ordering,
                "the bus does not declare `Features::ordering(true)`",
            ),
            Need::Patterns => (capabilities.patterns, "the bus has no patterns"),
            Need::Pause => (
                features.pause,
                "the bus does not declare `Features::pause(true)`",
            ),
            Need::Quarantine => (
                terms.max_deliveries.is_some(),
                "the source declares no `Terms::max_deliveries`",
            ),
            Need::Release => (
                terms.release != Release::Never,
                "the source declares no `Terms::release`",
            ),
            Need::Retries => (
                capabilities.retries != Retries::None,
                "the bus never retries",
            ),
        };
        (!is_met).then_some(reason)
    }
}
