//! One delivery, from its scope to its verdict.

mod batch;
mod registration;

use std::sync::Arc;
use std::time::Duration;

use batch::Batch;
pub use batch::{BatchError, BatchPolicy};
pub(crate) use registration::{Handler, Registered};
pub use registration::{HandlerResult, Input, Registration};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::adapter::{LogLimit, Subscription};
use crate::context::Teardown;
use crate::error::catching;
use crate::health::Status;
use crate::retry::RetryPolicy;
use crate::telemetry::{self, ConsumerMeters};
use crate::{BoxBus, Bus, Error, Message, Outcome, Result, Retries, Trigger, text};

/// A handler and the rules that it runs under.
pub(crate) struct Consumer {
    pub(crate) name: &'static str,
    pub(crate) bus: &'static str,
    #[cfg_attr(not(feature = "otel"), expect(dead_code))]
    pub(crate) system: &'static str,
    /// Whether the bus can wait out a delay itself.
    pub(crate) bus_delays: bool,
    pub(crate) subscription: Subscription,
    pub(crate) retry: RetryPolicy,
    pub(crate) timeout: Option<Duration>,
    pub(crate) batch: Option<BatchPolicy>,
    pub(crate) handler: Box<dyn Handler>,
    /// Where the teardown of an abandoned delivery runs. `None` if deliveries need no scope.
    pub(crate) teardowns: Option<TaskTracker>,
    /// Held while a suspect runs, so that two in one application cannot blame each other.
    pub(crate) isolation: Arc<tokio::sync::Mutex<()>>,
    pub(crate) status: Arc<Status>,
    pub(crate) meters: ConsumerMeters,
    pub(crate) log_limit: LogLimit,
}

impl Consumer {
    /// With one attempt, no timeout and no scope.
    pub(crate) fn new(
        name: &'static str,
        (bus, adapter): (&'static str, &BoxBus),
        subscription: Subscription,
        handler: impl Handler + 'static,
    ) -> Self {
        Self {
            name,
            bus,
            system: adapter.system(),
            bus_delays: adapter.capabilities().retries == Retries::Delayed,
            subscription,
            retry: RetryPolicy { attempts: 1, backoff: None },
            timeout: None,
            batch: None,
            handler: Box::new(handler),
            teardowns: None,
            isolation: Arc::default(),
            status: Status::new(bus, name, &subscription),
            meters: ConsumerMeters::new(bus, name),
            log_limit: LogLimit::for_consumer(name),
        }
    }

    pub(crate) async fn deliver(&self, message: &Message) -> Outcome {
        let delivering = async {
            let error = self.run(Input::One(message), self.trigger(message)).await.err();
            self.judge(message, error.as_ref())
        };
        delivering.instrument(telemetry::delivery_span(self, std::slice::from_ref(message))).await
    }

    /// One verdict for each message. There must be at least one.
    pub(crate) async fn deliver_batch(&self, messages: Vec<Message>) -> Vec<Outcome> {
        let delivering = async {
            let mut batch = Batch::new(messages.clone());
            let error = self.run(Input::Batch(&mut batch), self.trigger(&messages[0])).await.err();
            messages
                .iter()
                .zip(batch.errors(error.as_ref()))
                .map(|(message, error)| self.judge(message, error))
                .collect()
        };
        delivering.instrument(telemetry::delivery_span(self, &messages)).await
    }

    async fn run(&self, input: Input<'_>, trigger: Option<Trigger>) -> Result<()> {
        let _running = self.meters.start();
        let teardown = self.teardowns.as_ref().map(Teardown::new);
        let handling =
            self.handler.call(input, trigger.zip(teardown.as_ref().map(|it| it.hooks.clone())));
        let result = match self.timeout {
            None => catching(handling).await,
            // Inside `catching`, because a handler can also panic as it is cancelled.
            Some(limit) => catching(Box::pin(with_timeout(limit, handling))).await,
        };
        if let Some(teardown) = teardown {
            Box::pin(teardown.hooks.run(self.timeout)).await;
        }
        result
    }

    fn trigger(&self, message: &Message) -> Option<Trigger> {
        self.teardowns.is_some().then(|| Trigger::Delivery {
            bus: self.bus,
            channel: message.channel().to_owned(),
            subscription: self.subscription.name,
            consumer: self.name,
        })
    }

    fn judge(&self, message: &Message, error: Option<&Error>) -> Outcome {
        let outcome = error
            .map_or(Outcome::Ack, |error| self.retry.judge(self.subscription.name, message, error));
        self.record(message, &outcome, error.filter(|error| error.reject_reason().is_none()));
        outcome
    }

    /// `failure` is the handler's error, unless the verdict was reached on purpose.
    pub(crate) fn record(&self, message: &Message, outcome: &Outcome, failure: Option<&Error>) {
        self.meters.count(outcome);
        if *outcome == Outcome::Ack {
            return;
        }
        telemetry::mark_failed(outcome.label());
        let Some(suppressed) = self.log_limit.admit() else { return };
        // The delivery's span has these, unless the log level hides it.
        let is_bare = self.batch.is_some() || tracing::Span::current().is_disabled();
        let (consumer, id) = (is_bare.then_some(self.name), message.id().filter(|_| is_bare));
        match (outcome, failure) {
            (Outcome::Retry { delay, .. }, Some(error)) => {
                let error = text::printable(&text::bounded(&error.to_string()));
                tracing::warn!(
                    consumer,
                    id,
                    suppressed,
                    "failed, retrying in {delay:.0?}: {error}"
                );
            }
            (Outcome::Reject { reason, .. }, Some(_)) => {
                tracing::error!(consumer, id, suppressed, "rejected: {}", text::printable(reason));
            }
            (Outcome::Reject { reason, .. }, None) => {
                tracing::warn!(consumer, id, suppressed, "rejected: {}", text::printable(reason));
            }
            _ => {}
        }
    }
}

async fn with_timeout(limit: Duration, handling: impl Future<Output = Result<()>>) -> Result<()> {
    let timed_out =
        |_| format!("the handler timed out after {}", humantime::format_duration(limit));
    tokio::time::timeout(limit, handling).await.map_err(timed_out)?
}
