//! The error that handlers and factories return.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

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

    pub(crate) fn reject_reason(&self) -> Option<&str> {
        self.find::<RejectMarker>().map(|marker| marker.reason.as_str())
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
        for cause in self.chain().filter(|cause| !cause.is::<RejectMarker>()) {
            let cause = cause.to_string();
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

/// Gives up on a message now: it is dead-lettered with `reason`, and its remaining attempts are
/// skipped.
pub fn reject(reason: impl fmt::Display) -> Error {
    Reject::new(reason).into()
}

/// [`reject`] as a standard error, for handlers that return `anyhow` or `thiserror` types.
///
/// It takes effect from anywhere in the chain of causes.
#[derive(Debug)]
pub struct Reject(RejectMarker);

impl Reject {
    /// A rejection that dead-letters the message with `reason`.
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(RejectMarker { reason: reason.to_string() })
    }
}

impl fmt::Display for Reject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.reason)
    }
}

impl StdError for Reject {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}

/// Transparent wrappers hide a `Reject` from a downcast, but they pass its source on.
#[derive(Debug)]
struct RejectMarker {
    reason: String,
}

impl fmt::Display for RejectMarker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the message is rejected")
    }
}

impl StdError for RejectMarker {}

/// Turns a panic in `work` into an error.
pub(crate) fn catching<T>(
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .map(|caught| caught.unwrap_or_else(|panic| Err(Error::from_panic(panic))))
}
