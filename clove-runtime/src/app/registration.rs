//! What generated code tells the runtime of an application, and the handlers that it becomes.

use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::boot::Boot;
use crate::codec::Format;
use crate::context::{Context, Lifetime};
use crate::delivery::{BatchPolicy, BreakerPolicy, Handler, Input, RatePolicy};
use crate::retry::RetryPolicy;
use crate::{Error, Hooks, Result, Trigger};

/// Implemented by the generated `Ctx`.
#[allow(missing_docs)]
pub trait Application: Context {
    type Overrides: Default + Send;
    /// The crate's name and version.
    const PACKAGE: (&str, &str);
    const HAS_REQUEST_VALUES: bool;
    /// The file of each module under `consumers`, by its path without the crate's name.
    const CONSUMER_FILES: &[(&str, &str)];

    fn registrations() -> Vec<&'static Registration<Self>>;
    /// `None` if a factory failed, which `boot` has then recorded.
    fn boot(
        overrides: Self::Overrides,
        boot: &mut Boot,
    ) -> impl Future<Output = Option<Self>> + Send;
}

/// What a consumer adds to the AsyncAPI document.
#[cfg(feature = "asyncapi")]
pub struct Description {
    /// The handler's doc comment.
    pub docs: &'static str,
    /// The payload's schema, if it has one.
    pub schema: fn(&mut schemars::SchemaGenerator) -> Option<schemars::Schema>,
}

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
    pub ordered: bool,
    pub breaker: Option<BreakerPolicy>,
    pub rate: Option<RatePolicy>,
    /// Why the consumer can never work, such as a schema that does not compile.
    pub flaw: fn() -> Option<String>,
    #[cfg(feature = "asyncapi")]
    pub description: Description,
    #[cfg(not(feature = "asyncapi"))]
    pub description: (),
    /// Decodes, validates and calls the function.
    pub run: for<'a> fn(&'a C, Input<'a>, &'a Format) -> BoxFuture<'a, Result<()>>,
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
        let Some((trigger, hooks)) = scope else {
            return run(&self.ctx, input, &self.format);
        };
        let ctx = self
            .ctx
            .with_scopes(self.ctx.scopes().open(Lifetime::Request, trigger, hooks));
        Box::pin(async move {
            ctx.make_eager(Lifetime::Request).await?;
            run(&ctx, input, &self.format).await
        })
    }
}
