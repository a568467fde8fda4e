//! The error that handlers and factories return.

mod request;

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
pub(crate) use request::Request;
pub use request::{Defer, Reject, RetryAfter, defer, reject, retry_after};

use crate::text;

pub(crate) type BoxError = Box<dyn StdError + Send + Sync>;

/// A `Result` whose error is Clove's [`Error`] unless stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error. `?` makes one from a standard error or a string.
///
/// It displays as the whole chain of causes, with the passwords in URLs hidden.
pub struct Error(BoxError);

impl Error {
    /// The error inside, for code that needs a standard error. A [`reject`] stays one.
    pub fn into_boxed(self) -> Box<dyn StdError + Send + Sync> {
        self.0
    }

    /// The first error of type `E` in the chain of causes.
    pub fn find<E: StdError + 'static>(&self) -> Option<&E> {
        self.chain().find_map(|cause| cause.downcast_ref())
    }

    /// Puts what was being done in front. The error stays in the chain of causes.
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Context {
            doing: doing.to_string(),
            source: self.0,
        }
        .into()
    }

    /// What the handler asked for, if it did more than fail.
    pub(crate) fn request(&self) -> Option<&Request> {
        self.find()
    }

    /// Whether the handler failed, and did not choose a verdict.
    pub(crate) fn is_failure(&self) -> bool {
        matches!(self.request(), None | Some(Request::RetryAfter(_)))
    }

    fn chain(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        // The limit ends a chain that loops.
        std::iter::successors(Some(&*self.0 as &dyn StdError), |cause| (*cause).source()).take(32)
    }

    fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let literal = panic.downcast_ref::<&str>().copied();
        let message = literal.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        format!("panicked: {}", message.unwrap_or("no message")).into()
    }
}

impl<E: Into<BoxError>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut causes = String::new();
        for cause in self.chain().filter(|cause| !cause.is::<Request>()) {
            // A worker must outlive a `Display` that panics.
            let cause = catching_now(|| Ok(cause.to_string()))
                .unwrap_or_else(|_| "an unprintable error".to_owned());
            // Many errors print their source as well as returning it.
            if !causes.contains(&cause) {
                causes += if causes.is_empty() { "" } else { ": " };
                causes += &cause;
            }
        }
        f.write_str(&text::redact(&causes))
    }
}

// `main` prints an error with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Debug)]
struct Context {
    doing: String,
    source: BoxError,
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.doing)
    }
}

impl StdError for Context {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.source)
    }
}

/// Turns a panic in `work` into an error.
pub(crate) fn catching<T>(
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .map(|caught| caught.unwrap_or_else(|panic| Err(Error::from_panic(panic))))
}

/// [`catching`], for work that does not wait.
pub(crate) fn catching_now<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::from_panic(panic)))
}
