//! One delivery, from its scope to its verdict.

mod batch;

use std::sync::Arc;
use std::time::Duration;

use batch::Batch;
pub use batch::{BatchError, BatchPolicy};
use futures_util::future::BoxFuture;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::context::Teardown;
use crate::error::catching;
use crate::health::{Fatal, Status};
use crate::log_limit::LogLimit;
use crate::retry::RetryPolicy;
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
    /// Whether the bus can wait out a delay itself.
    pub(crate) bus_delays: bool,
    pub(crate) retry: RetryPolicy,
    pub(crate) timeout: Option<Duration>,
    pub(crate) batch: Option<BatchPolicy>,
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
    pub(crate) fn new(labels: Labels, bus_delays: bool, handler: impl Handler + 'static) -> Self {
        Self {
            labels,
            bus_delays,
            retry: RetryPolicy { attempts: 1, backoff: None },
            timeout: None,
            batch: None,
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
        self.status.stop(&format!("one of Clove's own tasks {error}"));
        self.fatal.set(format!("The consumer `{name}` stopped: one of Clove's own tasks {error}"));
        tracing::error!(consumer = name, "stopped: one of Clove's own tasks {error}");
    }

    pub(crate) async fn deliver(&self, message: &Message) -> Outcome {
        let delivering = async {
            let error = self.run(Input::One(message), self.trigger(message)).await.err();
            self.judge(message, error.as_ref())
        };
        delivering
            .instrument(telemetry::delivery_span(
                &self.labels,
                std::slice::from_ref(message),
                false,
            ))
            .await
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
        delivering.instrument(telemetry::delivery_span(&self.labels, &messages, true)).await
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
            bus: self.labels.bus,
            channel: message.channel().to_owned(),
            subscription: self.labels.subscription.name,
            consumer: self.labels.name,
        })
    }

    fn judge(&self, message: &Message, error: Option<&Error>) -> Outcome {
        let outcome = error.map_or(Outcome::Ack, |error| {
            self.retry.judge(self.labels.subscription.name, message, error)
        });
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
        let consumer = is_bare.then_some(self.labels.name);
        let id = message.id().filter(|_| is_bare);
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
