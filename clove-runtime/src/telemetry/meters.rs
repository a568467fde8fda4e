//! Metrics through the `metrics` facade. Every label comes from the source code, so their number is fixed.

use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};
use tokio::time::Instant;

use crate::{Outcome, PublishError};

pub(crate) struct ConsumerMeters {
    acks: Counter,
    retries: Counter,
    rejects: Counter,
    defers: Counter,
    duration: Histogram,
    in_flight: Gauge,
    reconnects: Counter,
    drops: Counter,
}

impl ConsumerMeters {
    pub(crate) fn new(bus: &'static str, consumer: &'static str) -> Self {
        describe_counter!("clove_deliveries_total", "Messages that reached a verdict");
        describe_histogram!(
            "clove_handler_duration_seconds",
            Unit::Seconds,
            "Time in a handler and its scope"
        );
        describe_gauge!("clove_in_flight", "Handlers running");
        describe_counter!(
            "clove_reconnects_total",
            "Times that a subscription lost its broker"
        );
        describe_counter!(
            "clove_dropped_total",
            "Messages lost by a bus that keeps nothing"
        );
        let labels = &[("bus", bus), ("consumer", consumer)];
        let deliveries = |outcome| counter!("clove_deliveries_total", "bus" => bus, "consumer" => consumer, "outcome" => outcome);
        Self {
            acks: deliveries("ack"),
            retries: deliveries("retry"),
            rejects: deliveries("reject"),
            defers: deliveries("defer"),
            duration: histogram!("clove_handler_duration_seconds", labels),
            in_flight: gauge!("clove_in_flight", labels),
            reconnects: counter!("clove_reconnects_total", labels),
            drops: counter!("clove_dropped_total", labels),
        }
    }

    /// The handler counts as running until the result is dropped.
    pub(crate) fn start(&self) -> InFlight<'_> {
        self.in_flight.increment(1);
        InFlight(self, Instant::now())
    }

    pub(crate) fn count(&self, outcome: &Outcome) {
        match outcome {
            Outcome::Ack => self.acks.increment(1),
            Outcome::Retry { .. } => self.retries.increment(1),
            Outcome::Reject { .. } => self.rejects.increment(1),
        }
    }

    pub(crate) fn deferred(&self) {
        self.defers.increment(1);
    }

    pub(crate) fn reconnecting(&self) {
        self.reconnects.increment(1);
    }

    pub(crate) fn dropped(&self, count: usize) {
        self.drops.increment(count as u64);
    }
}

pub(crate) struct InFlight<'a>(&'a ConsumerMeters, Instant);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.in_flight.decrement(1);
        self.0.duration.record(self.1.elapsed());
    }
}

/// Registered at the first publish, because a service that the bus does not need may install the recorder.
#[derive(Default)]
pub(crate) struct PublishMeters(std::sync::OnceLock<[Counter; 3]>);

impl PublishMeters {
    pub(crate) fn count(&self, bus: &'static str, result: &Result<(), PublishError>) {
        let [confirmed, failed, unknown] = self.0.get_or_init(|| {
            describe_counter!("clove_publishes_total", "Publishes that have ended");
            ["confirmed", "failed", "unknown"].map(
                |outcome| counter!("clove_publishes_total", "bus" => bus, "outcome" => outcome),
            )
        });
        match result {
            Ok(()) => confirmed.increment(1),
            Err(error) if error.is_outcome_unknown() => unknown.increment(1),
            Err(_) => failed.increment(1),
        }
    }
}
