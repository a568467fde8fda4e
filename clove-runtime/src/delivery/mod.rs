//! One delivery, from its scope to its verdict.

mod batch;
mod limits;

use std::sync::Arc;
use std::time::Duration;

use batch::Batch;
pub use batch::{BatchError, BatchPolicy};
use futures_util::future::BoxFuture;
pub(crate) use limits::CallResult;
pub use limits::{BreakerPolicy, RatePolicy};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::context::Teardown;
use crate::error::{Request, catching};
use crate::health::{Fatal, Status};
use crate::log_limit::LogLimit;
use crate::retry::{Retries, RetryPolicy};
use crate::telemetry::{self, ConsumerMeters, Labels};
use crate::{Error, Hooks, Message, Outcome, Result, Trigger, text};

/// What a handler runs on: a batch if it has the `batch` option, and otherwise one message.
#[allow(missing_docs)]
pub enum Input<'a> {
    One(&'a Message),
    Batch(&'a mut Batch),
}

/// A handler, with the application's context type hidden.
pub(crate) trait Handler: Send + Sync {
    /// `scope` is there when the application has request values.
    fn call<'a>(
        &'a self,
        input: Input<'a>,
        scope: Option<(Trigger, Hooks)>,
    ) -> BoxFuture<'a, Result<()>>;
}

/// A handler and the rules that it runs under.
pub(crate) struct Consumer {
    pub(crate) labels: Labels,
    /// What the bus can do.
    pub(crate) retries: Retries,
    pub(crate) retry: RetryPolicy,
    pub(crate) timeout: Option<Duration>,
    pub(crate) batch: Option<BatchPolicy>,
    pub(crate) breaker: Option<BreakerPolicy>,
    pub(crate) rate: Option<RatePolicy>,
    pub(crate) handler: Box<dyn Handler>,
    /// Where the teardown of an abandoned delivery runs. `None` if deliveries need no scope.
    pub(crate) teardowns: Option<TaskTracker>,
    /// Held while quarantined messages run, so that two subscriptions cannot blame each other.
    pub(crate) isolation: Arc<tokio::sync::Mutex<()>>,
    pub(crate) fatal: Fatal,
    pub(crate) status: Arc<Status>,
    pub(crate) meters: ConsumerMeters,
    pub(crate) log_limit: LogLimit,
}

impl Consumer {
    /// With one attempt, no timeout and no scope.
    pub(crate) fn new(labels: Labels, retries: Retries, handler: impl Handler + 'static) -> Self {
        Self {
            labels,
            retries,
            retry: RetryPolicy::ONCE,
            timeout: None,
            batch: None,
            breaker: None,
            rate: None,
            handler: Box::new(handler),
            teardowns: None,
            isolation: Arc::default(),
            fatal: Fatal::default(),
            status: Status::new(labels.bus, labels.name, &labels.subscription),
            meters: ConsumerMeters::new(labels.bus, labels.name),
            log_limit: LogLimit::for_consumer(labels.name),
        }
    }

    /// Records that one of the engine's tasks has died. The log comes last, since it may be the cause.
    pub(crate) fn fail(&self, error: &Error) {
        let name = self.labels.name;
        self.status
            .stop(&format!("one of Clove's own tasks {error}"));
        self.fatal.set(format!(
            "The consumer `{name}` stopped: one of Clove's own tasks {error}"
        ));
        tracing::error!(consumer = name, "stopped: one of Clove's own tasks {error}");
    }

    /// `is_excused` is told how the call ended, and says whether a failure spends no attempt.
    pub(crate) async fn deliver(
        &self,
        message: &Message,
        is_excused: impl FnOnce(CallResult) -> bool,
    ) -> Outcome {
        let delivering = async {
            let error = self
                .run(Input::One(message), self.trigger(message))
                .await
                .err();
            let is_excused = is_excused(CallResult::of(&[error.as_ref()]));
            self.judge(message, error.as_ref(), is_excused)
        };
        let span = telemetry::delivery_span(&self.labels, std::slice::from_ref(message), false);
        delivering.instrument(span).await
    }

    /// One verdict for each message. There must be at least one.
    pub(crate) async fn deliver_batch(
        &self,
        messages: &[Message],
        is_excused: impl FnOnce(CallResult) -> bool,
    ) -> Vec<Outcome> {
        let delivering = async {
            let mut batch = Batch::new(messages.to_vec());
            let error = self
                .run(Input::Batch(&mut batch), self.trigger(&messages[0]))
                .await
                .err();
            let errors: Vec<_> = batch.errors(error.as_ref()).collect();
            let is_excused = is_excused(CallResult::of(&errors));
            let judge = |(message, error)| self.judge(message, error, is_excused);
            messages.iter().zip(errors).map(judge).collect()
        };
        delivering
            .instrument(telemetry::delivery_span(&self.labels, messages, true))
            .await
    }

    async fn run(&self, input: Input<'_>, trigger: Option<Trigger>) -> Result<()> {
        let _running = self.meters.start();
        let teardown = self.teardowns.as_ref().map(Teardown::new);
        let handling = self.handler.call(
            input,
            trigger.zip(teardown.as_ref().map(|it| it.hooks.clone())),
        );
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
            bus: self.labels.bus,
            channel: message.channel().to_owned(),
            subscription: self.labels.subscription.name,
            consumer: self.labels.name,
        })
    }

    fn judge(&self, message: &Message, error: Option<&Error>, is_excused: bool) -> Outcome {
        let Some(error) = error else {
            self.meters.count(&Outcome::Ack);
            return Outcome::Ack;
        };
        let mut outcome = self.retry.judge(message, error, is_excused);
        if let (Some(Request::Defer(_)), Outcome::Retry { .. }) = (error.request(), &outcome) {
            if self.retries != Retries::None {
                self.meters.deferred();
                return outcome;
            }
            let reason = "Deferred on a bus that never redelivers".to_owned();
            outcome = Outcome::Reject {
                reason,
                failures: message.failures(),
            };
        }
        self.record(
            message,
            &outcome,
            Some(error).filter(|error| error.is_failure()),
        );
        outcome
    }

    /// Counts and logs a verdict other than an ack. `failure` is the handler's error, unless
    /// the verdict was reached on purpose.
    pub(crate) fn record(&self, message: &Message, outcome: &Outcome, failure: Option<&Error>) {
        self.meters.count(outcome);
        telemetry::mark_failed(outcome.label());
        let Some(suppressed) = self.log_limit.admit() else {
            return;
        };
        // The delivery's span has these, unless the log level hides it.
        let is_bare = self.batch.is_some() || tracing::Span::current().is_disabled();
        let consumer = is_bare.then_some(self.labels.name);
        let id = message.id().filter(|_| is_bare);
        match (outcome, failure) {
            (
                Outcome::Retry {
                    delay, failures, ..
                },
                Some(error),
            ) => {
                let error = text::printable(&text::bounded(&error.to_string()));
                let next = if *failures == message.failures() {
                    "to be tried again once the breaker closes".to_owned()
                } else {
                    format!("retrying in {delay:.0?}")
                };
                tracing::warn!(consumer, id, suppressed, "failed, {next}: {error}");
            }
            (Outcome::Reject { reason, .. }, Some(_)) => {
                tracing::error!(
                    consumer,
                    id,
                    suppressed,
                    "rejected: {}",
                    text::printable(reason)
                );
            }
            (Outcome::Reject { reason, .. }, None) => {
                tracing::warn!(
                    consumer,
                    id,
                    suppressed,
                    "rejected: {}",
                    text::printable(reason)
                );
            }
            _ => {}
        }
    }
}

async fn with_timeout(limit: Duration, handling: impl Future<Output = Result<()>>) -> Result<()> {
    let timed_out = |_| {
        format!(
            "the handler timed out after {}",
            humantime::format_duration(limit)
        )
    };
    tokio::time::timeout(limit, handling)
        .await
        .map_err(timed_out)?
}
