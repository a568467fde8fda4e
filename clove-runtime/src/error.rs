//! The error that handlers and factories return.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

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

    /// Puts what was being done in front. The error stays in the chain of causes.
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Context { doing: doing.to_string(), source: self.0 }.into()
    }

    pub(crate) fn reject_reason(&self) -> Option<&str> {
        self.find::<Marker>()
            .filter(|marker| marker.delay.is_none())
            .map(|marker| marker.reason.as_str())
    }

    pub(crate) fn requested_delay(&self) -> Option<Duration> {
        self.find::<Marker>()?.delay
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
        for cause in self.chain().filter(|cause| !cause.is::<Marker>()) {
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

/// Gives up on a message now: it is dead-lettered with `reason`, and its remaining attempts are
/// skipped.
pub fn reject(reason: impl fmt::Display) -> Error {
    Reject::new(reason).into()
}

/// [`reject`] as a standard error, for handlers that return `anyhow` or `thiserror` types.
///
/// It takes effect from anywhere in the chain of causes.
#[derive(Debug)]
pub struct Reject(Marker);

impl Reject {
    /// A rejection that dead-letters the message with `reason`.
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(Marker { reason: reason.to_string(), delay: None })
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

/// Fails the attempt, and has the next one wait `delay` in place of the backoff: for a handler that was
/// told to slow down.
///
/// It spends an attempt, so with none left the message is dead-lettered. So is one whose delay is over 30
/// days. On a bus that cannot delay, the wait happens in this process and holds the handler's place.
pub fn retry_after(delay: Duration, reason: impl fmt::Display) -> Error {
    RetryAfter::new(delay, reason).into()
}

/// [`retry_after`] as a standard error, as [`Reject`] is for [`reject`].
#[derive(Debug)]
pub struct RetryAfter(Marker);

impl RetryAfter {
    /// A failure whose retry waits `delay`.
    pub fn new(delay: Duration, reason: impl fmt::Display) -> Self {
        Self(Marker { reason: reason.to_string(), delay: Some(delay) })
    }
}

impl fmt::Display for RetryAfter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.reason)
    }
}

impl StdError for RetryAfter {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}

/// Transparent wrappers hide a `Reject` from a downcast, but they pass its source on.
#[derive(Debug)]
struct Marker {
    reason: String,
    /// `None` rejects.
    delay: Option<Duration>,
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.delay.is_some() {
            "the message is to be retried later"
        } else {
            "the message is rejected"
        })
    }
}

impl StdError for Marker {}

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
