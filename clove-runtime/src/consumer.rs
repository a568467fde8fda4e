//! One delivery, from its scope to its verdict.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::adapter::{LogLimit, Subscription};
use crate::codec::Format;
use crate::context::{Application, Lifetime, Teardown};
use crate::error::catching;
use crate::health::Status;
use crate::retry::RetryPolicy;
use crate::{Error, Hooks, Message, Outcome, Result, Trigger, text};

/// What `#[consumer]` records about a function.
#[allow(missing_docs)]
pub struct Registration<C> {
    pub module: &'static str,
    pub function: &'static str,
    pub line: u32,
    /// The display name, worked out at the first boot.
    pub name: &'static OnceLock<String>,
    pub bus: &'static str,
    pub channel: &'static str,
    pub pattern: bool,
    pub subscription: &'static str,
    pub max_in_flight: usize,
    pub retry: RetryPolicy,
    pub timeout: Option<Duration>,
    /// Why the consumer can never work, such as a schema that does not compile.
    pub flaw: fn() -> Option<String>,
    /// Decodes, validates and calls the function.
    pub run: for<'a> fn(&'a C, &'a Message, &'a Format) -> BoxFuture<'a, Result<()>>,
}

/// What a handler may return.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    note = "return `Result<(), E>`, where `E` is `clove_runtime::Error`, a standard error or a string"
)]
pub trait HandlerResult {
    /// The same result, with Clove's error.
    fn into_result(self) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<E: Into<Error>> HandlerResult for Result<(), E> {
    fn into_result(self) -> Result<()> {
        self.map_err(Into::into)
    }
}

/// A handler, with the application's context type hidden.
pub(crate) trait Handler: Send + Sync {
    /// `scope` is there when the application has request values.
    fn call<'a>(
        &'a self,
        message: &'a Message,
        scope: Option<(Trigger, Hooks)>,
    ) -> BoxFuture<'a, Result<()>>;
}

pub(crate) struct Registered<C: 'static> {
    pub(crate) registration: &'static Registration<C>,
    pub(crate) ctx: C,
    pub(crate) format: Format,
}

impl<C: Application> Handler for Registered<C> {
    fn call<'a>(
        &'a self,
        message: &'a Message,
        scope: Option<(Trigger, Hooks)>,
    ) -> BoxFuture<'a, Result<()>> {
        let run = self.registration.run;
        let Some((trigger, hooks)) = scope else { return run(&self.ctx, message, &self.format) };
        let ctx = self.ctx.with_scopes(self.ctx.scopes().open(Lifetime::Request, trigger, hooks));
        Box::pin(async move {
            ctx.make_eager(Lifetime::Request).await?;
            run(&ctx, message, &self.format).await
        })
    }
}

/// A handler and the rules that it runs under.
pub(crate) struct Consumer {
    pub(crate) name: &'static str,
    pub(crate) bus: &'static str,
    pub(crate) subscription: Subscription,
    pub(crate) retry: RetryPolicy,
    pub(crate) timeout: Option<Duration>,
    pub(crate) handler: Box<dyn Handler>,
    /// Where the teardown of an abandoned delivery runs. `None` if deliveries need no scope.
    pub(crate) teardowns: Option<TaskTracker>,
    /// Held while a suspect runs, so that two in one application cannot blame each other.
    pub(crate) isolation: Arc<tokio::sync::Mutex<()>>,
    pub(crate) status: Arc<Status>,
    pub(crate) log_limit: LogLimit,
}

impl Consumer {
    pub(crate) async fn deliver(&self, message: &Message) -> Outcome {
        let span = tracing::info_span!(
            "delivery",
            consumer = self.name,
            bus = self.bus,
            channel = message.channel(),
            subscription = self.subscription.name,
            id = message.id(),
            attempt = message.attempt(),
        );
        self.run(message).instrument(span).await
    }

    async fn run(&self, message: &Message) -> Outcome {
        let teardown = self.teardowns.as_ref().map(Teardown::new);
        let scope =
            teardown.as_ref().map(|teardown| (self.trigger(message), teardown.hooks.clone()));
        let handling = catching(self.handler.call(message, scope));
        let result = match self.timeout {
            None => handling.await,
            Some(limit) => tokio::time::timeout(limit, handling).await.unwrap_or_else(|_| {
                Err(format!("the handler timed out after {}", humantime::format_duration(limit))
                    .into())
            }),
        };
        let outcome = result.map_or_else(|error| self.judge(message, &error), |()| Outcome::Ack);
        if let Some(teardown) = teardown {
            teardown.hooks.run(self.timeout).await;
        }
        outcome
    }

    fn trigger(&self, message: &Message) -> Trigger {
        Trigger::Delivery {
            bus: self.bus,
            channel: message.channel().to_owned(),
            subscription: self.subscription.name,
            consumer: self.name,
        }
    }

    fn judge(&self, message: &Message, error: &Error) -> Outcome {
        let outcome = self.retry.judge(self.subscription.name, message, error);
        self.log(message, &outcome, error.reject_reason().is_none().then_some(error));
        outcome
    }

    /// `failure` is the handler's error, unless the verdict was reached on purpose.
    pub(crate) fn log(&self, message: &Message, outcome: &Outcome, failure: Option<&Error>) {
        let Some(suppressed) = self.log_limit.admit() else { return };
        // The delivery's span has these, unless the log level hides it.
        let is_bare = tracing::Span::current().is_disabled();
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
