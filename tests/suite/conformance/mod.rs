//! The conformance suite passes sound adapters, and fails each that is broken on purpose.

mod partitioned;
mod toy;

use std::future::ready;

use clove_runtime::conformance::{Failures, Report, Suite};
use clove_runtime::{Capabilities, MemoryBus, Retries};
use clove_tests::assert_contains;
use clove_tests::support::ms;
use partitioned::Partitioned;
use toy::Flaw;
pub use toy::Toy;

async fn run_on_toy(flaw: Option<Flaw>) -> Result<Report, Failures> {
    let bus = Toy::with_flaw(flaw);
    let suite = Suite::new(|| ready(Ok(bus.clone()))).patience(ms(5000));
    suite.interrupt(|| async { bus.interrupt() }).run().await
}

#[tokio::test(start_paused = true)]
async fn the_memory_bus_passes_what_it_declares_and_skips_the_rest() {
    for (retries, patterns, passed) in [
        (Retries::Delayed, true, 26),
        (Retries::Immediate, false, 21),
        (Retries::None, true, 11),
    ] {
        let bus = MemoryBus::new().with_capabilities(Capabilities { retries, patterns });
        let report = Suite::new(|| ready(Ok(bus.clone()))).run().await.unwrap();
        assert_eq!(report.passed.len(), passed, "{report}");
        assert_contains!(
            report,
            "skipped a_dead_replicas_message_comes_back",
            "skipped consuming_resumes_after_an_interruption: `Suite::interrupt` was not given"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_adapter_that_declares_everything_skips_nothing() {
    assert_eq!(run_on_toy(None).await.unwrap().skipped, []);
}

#[tokio::test(start_paused = true)]
async fn each_flaw_fails_its_check() {
    let expected = [
        (Flaw::NeverAcks, "messages_arrive_whole"),
        (Flaw::DeliversNewestFirst, "messages_arrive_in_order"),
        (
            Flaw::RetriesToTheChannel,
            "a_retry_reaches_only_its_subscription",
        ),
        (
            Flaw::DropsTheCounter,
            "a_retry_carries_the_counter_and_the_message",
        ),
        (
            Flaw::IgnoresTheDelay,
            "a_delay_is_waited_out_and_holds_up_nothing",
        ),
        (Flaw::NeverRenews, "a_slow_handler_keeps_its_message"),
        (
            Flaw::AcksBeforeTheHandler,
            "a_dead_replicas_message_comes_back",
        ),
        (
            Flaw::IgnoresSiblings,
            "early_messages_wait_for_the_first_subscriptions",
        ),
        (
            Flaw::NeverReconnects,
            "consuming_resumes_after_an_interruption",
        ),
        (
            Flaw::CountsAFreeRelease,
            "a_release_loses_nothing_and_counts_as_declared",
        ),
        (
            Flaw::ReleasesLate,
            "released_messages_come_back_at_once_and_in_order",
        ),
        (
            Flaw::ReleasesToTheBack,
            "released_messages_come_back_at_once_and_in_order",
        ),
        (
            Flaw::EndsTheReadAtAPause,
            "a_pause_keeps_the_read_alive_and_loses_nothing",
        ),
        (Flaw::HidesDeliveryCounts, "a_crash_counts_as_a_delivery"),
        (
            Flaw::QuarantinesWithoutHeaders,
            "the_quarantine_keeps_messages_whole",
        ),
        (
            Flaw::NeverReportsTheQuarantine,
            "a_poison_message_is_dead_lettered",
        ),
        (
            Flaw::DiscardsDeadLetters,
            "dead_letters_are_listed_redriven_and_purged",
        ),
        (Flaw::NeverSaysAbsent, "counts_tell_an_absent_subscription"),
        (
            Flaw::NeverRenewsTheLock,
            "one_replica_holds_the_lock_at_a_time",
        ),
        (Flaw::NeverLetsTheLockLapse, "a_dead_replicas_lock_is_freed"),
        (Flaw::SharesTheLock, "order_holds_over_replicas_and_retries"),
        (
            Flaw::ReleasesToTheBack,
            "order_holds_through_a_clean_handover",
        ),
        (Flaw::TakesOverLate, "order_holds_through_a_crash"),
        (
            Flaw::EmptiesTheQueueForOrder,
            "turning_order_on_and_off_loses_nothing",
        ),
        (
            Flaw::ReportsThePauseOnce,
            "a_pause_and_a_resume_reach_a_running_replica",
        ),
        (Flaw::FetchesBeforeThePause, "a_new_replica_starts_paused"),
        (Flaw::PublishesEarly, "a_delayed_publish_is_never_early"),
        (
            Flaw::DelaysInOneLine,
            "a_long_delay_holds_up_no_shorter_one",
        ),
    ];
    for (flaw, check) in expected {
        let Err(failures) = run_on_toy(Some(flaw)).await else {
            panic!("{flaw:?} passed")
        };
        assert!(failures.checks().contains(&check), "{flaw:?}: {failures}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_with_partitions_fits_the_contract() {
    let bus = Partitioned::default();
    let report = Suite::new(|| ready(Ok(bus.clone()))).run().await.unwrap();
    assert!(
        report
            .passed
            .contains(&"a_replica_that_joins_repeats_nothing"),
        "{report}"
    );
    assert_contains!(
        report,
        "skipped messages_arrive_in_order: the bus declares `Features::fifo(false)`",
        "skipped dead_letters_are_listed_redriven_and_purged: the bus declares no `Features::admin`"
    );
}

#[tokio::test(start_paused = true)]
async fn a_rebalance_that_revokes_nothing_fails() {
    let bus = Partitioned::that_never_revokes();
    let failures = Suite::new(|| ready(Ok(bus.clone())))
        .run()
        .await
        .unwrap_err();
    assert!(
        failures
            .checks()
            .contains(&"a_replica_that_joins_repeats_nothing"),
        "{failures}"
    );
}
