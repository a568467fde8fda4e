//! The test suite that every adapter passes. It runs the checks that the adapter's capabilities call
//! for, on channels with fresh random names.
//!
//! ```
//! use clove_runtime::{MemoryBus, conformance::Suite};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(async {
//! let bus = MemoryBus::new();
//! Suite::new(|| std::future::ready(Ok(bus.clone()))).run().await.unwrap();
//! # });
//! ```

mod dead_letters;
mod delivery;
mod durability;
mod probe;
mod retries;

use std::time::Duration;
use std::{error, fmt};

use futures_util::future::{BoxFuture, join_all};
use probe::Bench;

use crate::error::catching;
use crate::{BoxBus, Bus, Capabilities, Result, Retries};

type Connect<'a> = dyn Fn() -> BoxFuture<'a, Result<BoxBus>> + Send + Sync + 'a;
type Check = for<'a, 'b> fn(&'a Bench<'b>) -> BoxFuture<'a, Result<()>>;

/// The suite, for one adapter.
#[must_use]
pub struct Suite<'a> {
    connect: Box<Connect<'a>>,
    patience: Duration,
    carries_metadata: bool,
}

macro_rules! checks {
    ($($module:ident::$check:ident if $condition:expr,)*) => {
        [$((stringify!($check), $condition, (|bench| Box::pin($module::$check(bench))) as Check)),*]
    };
}

impl<'a> Suite<'a> {
    /// Each call of `connect` gives a new bus on the same broker, as another replica would have. Give
    /// it a lease of a second or so: one check waits for a dead replica's message to come back.
    pub fn new<B: Bus, F>(connect: impl Fn() -> F + Send + Sync + 'a) -> Self
    where
        F: Future<Output = Result<B>> + Send + 'a,
    {
        let connect = move || {
            let connecting = connect();
            Box::pin(async { Ok(connecting.await?.boxed()) }) as BoxFuture<'a, _>
        };
        Self {
            connect: Box::new(connect),
            patience: Duration::from_secs(20),
            carries_metadata: true,
        }
    }

    /// How long to wait for anything that should happen. The default is 20 seconds.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// For a broker with no place for a message's id and key.
    pub fn without_id_and_key(mut self) -> Self {
        self.carries_metadata = false;
        self
    }

    /// Runs the checks side by side, and returns the names of those that ran.
    pub async fn run(self) -> Result<Vec<&'static str>, Failures> {
        let bus = (self.connect)()
            .await
            .map_err(|error| Failures(vec![("connect", error.to_string())]))?;
        let Capabilities { retries, patterns } = bus.capabilities();
        let redelivers = retries != Retries::None;
        let checks = checks![
            delivery::messages_arrive_whole_and_in_order if true,
            delivery::headers_arrive_or_are_refused if true,
            delivery::every_subscription_gets_every_message if true,
            delivery::a_later_subscription_starts_at_new_messages if true,
            delivery::max_in_flight_is_reached_and_kept if true,
            delivery::a_rejected_message_is_gone if true,
            delivery::patterns_report_the_concrete_channel if patterns,
            retries::a_retry_reaches_only_its_subscription if redelivers,
            retries::a_retry_carries_the_counter_and_the_message if redelivers,
            retries::a_retry_keeps_its_concrete_channel if redelivers && patterns,
            retries::a_delay_is_waited_out_and_holds_up_nothing if retries == Retries::Delayed,
            durability::replicas_share_a_subscription if redelivers,
            durability::a_slow_handler_keeps_its_message if redelivers,
            durability::a_restart_loses_and_repeats_nothing if redelivers,
            durability::a_dead_replicas_message_comes_back if redelivers,
            dead_letters::dead_letters_are_listed_redriven_and_purged if redelivers,
        ];
        let (patience, carries_metadata, bus) = (self.patience, self.carries_metadata, &bus);
        let connect = &|| -> BoxFuture<'_, _> { (self.connect)() };
        let running = checks.into_iter().filter(|(_, applies, _)| *applies).map(
            |(name, _, check)| async move {
                (name, catching(check(&Bench::new(connect, bus, patience, carries_metadata))).await)
            },
        );
        let results = join_all(running).await;
        bus.close().await;

        let failed = results
            .iter()
            .filter_map(|(name, result)| Some((*name, result.as_ref().err()?.to_string())));
        match failed.collect::<Vec<_>>() {
            failures if failures.is_empty() => {
                Ok(results.into_iter().map(|(name, _)| name).collect())
            }
            failures => Err(Failures(failures)),
        }
    }
}

/// The checks that an adapter failed. It prints as a report.
pub struct Failures(Vec<(&'static str, String)>);

impl Failures {
    /// Their names.
    pub fn checks(&self) -> Vec<&'static str> {
        self.0.iter().map(|(name, _)| *name).collect()
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the adapter failed {} check(s):", self.0.len())?;
        self.0.iter().try_for_each(|(name, cause)| write!(f, "\n  {name}: {cause}"))
    }
}

impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl error::Error for Failures {}
