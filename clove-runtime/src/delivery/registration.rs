//! What `#[consumer]` records, and the handler that it becomes.

use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::{Batch, BatchPolicy};
use crate::codec::Format;
use crate::context::{Application, Lifetime};
use crate::retry::RetryPolicy;
use crate::{Error, Hooks, Message, Result, Trigger};

/// One annotated function.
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
    pub batch: Option<BatchPolicy>,
    /// Why the consumer can never work, such as a schema that does not compile.
    pub flaw: fn() -> Option<String>,
    #[cfg(feature = "asyncapi")]
    pub description: crate::asyncapi::Description,
    #[cfg(not(feature = "asyncapi"))]
    pub description: (),
    /// Decodes, validates and calls the function.
    pub run: for<'a> fn(&'a C, Input<'a>, &'a Format) -> BoxFuture<'a, Result<()>>,
}

/// What a handler runs on: a batch if it has the `batch` option, and otherwise one message.
#[allow(missing_docs)]
pub enum Input<'a> {
    One(&'a Message),
    Batch(&'a mut Batch),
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
        input: Input<'a>,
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
        input: Input<'a>,
        scope: Option<(Trigger, Hooks)>,
    ) -> BoxFuture<'a, Result<()>> {
        let run = self.registration.run;
        let Some((trigger, hooks)) = scope else { return run(&self.ctx, input, &self.format) };
        let ctx = self.ctx.with_scopes(self.ctx.scopes().open(Lifetime::Request, trigger, hooks));
        Box::pin(async move {
            ctx.make_eager(Lifetime::Request).await?;
            run(&ctx, input, &self.format).await
        })
    }
}
