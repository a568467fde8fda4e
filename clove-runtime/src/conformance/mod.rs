//! The test suite that every adapter passes. It runs the checks that the adapter's `Capabilities`,
//! `Features` and `Terms` call for, on channels with fresh random names, and reports the rest as
//! skipped.
//!
//! ```
//! use clove_runtime::{MemoryBus, conformance::Suite};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(async {
//! let bus = MemoryBus::new();
//! let report = Suite::new(|| std::future::ready(Ok(bus.clone()))).run().await.unwrap();
//! println!("{report}");
//! # });
//! ```

mod admin;
mod bench;
mod checks;
mod delays;
mod delivery;
mod durability;
mod lock;
mod order;
mod pause;
mod poison;
mod release;
mod replica;
mod report;
mod retries;

use std::time::Duration;

use bench::Bench;
use checks::{CHECKS, Check, Declared};
use futures_util::future::{BoxFuture, join_all};
pub use report::{Failures, Report, Skipped};

use crate::error::catching;
use crate::{BoxBus, Bus, Result};

type Hook<'a, T> = Box<dyn Fn() -> BoxFuture<'a, T> + Send + Sync + 'a>;

/// The suite, for one adapter.
#[must_use]
pub struct Suite<'a> {
    connect: Hook<'a, Result<BoxBus>>,
    interrupt: Option<Hook<'a, ()>>,
    patience: Duration,
    carries_metadata: bool,
}

impl<'a> Suite<'a> {
    /// Each call of `connect` gives a new bus on the same broker, as another replica would have. Give
    /// it a lease of a second or so: some checks wait for a dead replica's message to come back.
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
            interrupt: None,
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

    /// `interrupt` breaks every connection to the broker, and returns once new ones can be made. The
    /// check on reconnecting is skipped without it.
    pub fn interrupt<F>(mut self, interrupt: impl Fn() -> F + Send + Sync + 'a) -> Self
    where
        F: Future<Output = ()> + Send + 'a,
    {
        self.interrupt = Some(Box::new(move || Box::pin(interrupt())));
        self
    }

    /// Runs the checks side by side, and then those that interrupt the connections.
    pub async fn run(self) -> Result<Report, Failures> {
        let failed_to = |step, error: crate::Error| Failures(vec![(step, error.to_string())]);
        let bus = (self.connect)()
            .await
            .map_err(|error| failed_to("connect", error))?;
        let declared = self
            .declared(&bus)
            .await
            .map_err(|error| failed_to("subscribe", error))?;

        let mut report = Report::default();
        let mut together = Vec::new();
        let mut alone = Vec::new();
        for check in CHECKS {
            match check.reason_to_skip(&declared) {
                Some(reason) => report.skipped.push(Skipped {
                    check: check.name,
                    reason,
                }),
                None if check.interrupts() => alone.push(self.run_check(check, &bus)),
                None => together.push(self.run_check(check, &bus)),
            }
        }
        let mut results = join_all(together).await;
        for check in alone {
            results.push(check.await);
        }
        bus.close().await;

        let mut failures = Vec::new();
        for (name, result) in results {
            match result {
                Ok(()) => report.passed.push(name),
                Err(error) => failures.push((name, error.to_string())),
            }
        }
        if failures.is_empty() {
            Ok(report)
        } else {
            Err(Failures(failures))
        }
    }

    /// Only a source has terms, so this subscribes once.
    async fn declared(&self, bus: &BoxBus) -> Result<Declared> {
        let bench = Bench::new(self, bus);
        let replica = bench.listen(bench.subscription("a", "one")).await?;
        let terms = replica.terms.clone();
        replica.stop().await;
        Ok(Declared {
            capabilities: bus.capabilities(),
            features: bus.features(),
            terms,
            can_interrupt: self.interrupt.is_some(),
        })
    }

    async fn run_check(&self, check: &Check, bus: &BoxBus) -> (&'static str, Result<()>) {
        (
            check.name,
            catching((check.run)(&Bench::new(self, bus))).await,
        )
    }
}
