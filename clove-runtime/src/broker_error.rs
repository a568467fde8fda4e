//! Why a broker did not do what it was asked.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use crate::error::Error;
use crate::text;

/// A request to a broker that failed: a connection, a publish, an ack, or an operator's command.
///
/// The functions that return Clove's [`Error`] have one of these in its chain of causes.
///
/// ```
/// use clove_runtime::{BrokerError, BrokerErrorKind, Error};
///
/// fn advice(error: &Error) -> &'static str {
///     match error.find::<BrokerError>().map(BrokerError::kind) {
///         Some(BrokerErrorKind::Invalid) => "check the URL and the options",
///         Some(BrokerErrorKind::Refused) => "check the password and the permissions",
///         _ => "check the network, and try again",
///     }
/// }
/// ```
#[derive(Clone)]
pub struct BrokerError {
    kind: BrokerErrorKind,
    text: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

/// How far a failed request got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BrokerErrorKind {
    /// It can never work as it is: a bad URL, option, name or message.
    Invalid,
    /// It did not reach the broker, as when nothing listens at the address.
    NotSent,
    /// The broker answered no: a wrong password, a missing permission, a limit.
    Refused,
    /// No answer came, by the deadline or before the connection broke. It may have taken effect.
    Unknown,
}

impl BrokerError {
    /// `text` says what failed and, where there is one, the fix.
    pub fn new(kind: BrokerErrorKind, text: impl fmt::Display) -> Self {
        Self {
            kind,
            text: text::bounded(&text.to_string()),
            source: None,
        }
    }

    /// An error of the kind [`Invalid`](BrokerErrorKind::Invalid).
    pub fn invalid(text: impl fmt::Display) -> Self {
        Self::new(BrokerErrorKind::Invalid, text)
    }

    /// An error of the kind [`NotSent`](BrokerErrorKind::NotSent).
    pub fn not_sent(text: impl fmt::Display) -> Self {
        Self::new(BrokerErrorKind::NotSent, text)
    }

    /// An error of the kind [`Refused`](BrokerErrorKind::Refused).
    pub fn refused(text: impl fmt::Display) -> Self {
        Self::new(BrokerErrorKind::Refused, text)
    }

    /// An error of the kind [`Unknown`](BrokerErrorKind::Unknown).
    pub fn unknown(text: impl fmt::Display) -> Self {
        Self::new(BrokerErrorKind::Unknown, text)
    }

    /// Keeps the client's own error as the source, and adds its words to the text. It must not
    /// contain a password.
    pub fn with_source(mut self, source: impl Into<Error>) -> Self {
        let source = source.into();
        let words = source.to_string();
        if !self.text.contains(&words) {
            self.text = text::bounded(&format!("{}: {words}", self.text));
        }
        self.source = Some(source.into_boxed().into());
        self
    }

    /// Puts what was being done in front of the text.
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.text = text::bounded(&format!("{doing}: {}", self.text));
        self
    }

    /// How far the request got.
    pub fn kind(&self) -> BrokerErrorKind {
        self.kind
    }
}

impl fmt::Display for BrokerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for BrokerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.text)
    }
}

impl StdError for BrokerError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// A publish that the broker did not confirm.
#[derive(Clone)]
pub struct PublishError(BrokerError);

impl PublishError {
    /// The publish to `channel` failed with `cause`.
    pub fn new(channel: &str, cause: BrokerError) -> Self {
        let summary = match cause.kind() {
            BrokerErrorKind::Invalid => format!("cannot publish to {channel:?}"),
            BrokerErrorKind::NotSent | BrokerErrorKind::Refused => {
                format!("the message to {channel:?} was not published")
            }
            BrokerErrorKind::Unknown => {
                format!("the outcome of the publish to {channel:?} is unknown")
            }
        };
        Self(cause.context(summary))
    }

    /// The message can never be published as it is.
    pub fn invalid(channel: &str, cause: impl fmt::Display) -> Self {
        Self::new(channel, BrokerError::invalid(cause))
    }

    /// The broker certainly does not have the message.
    pub fn not_stored(channel: &str, cause: impl fmt::Display) -> Self {
        Self::new(channel, BrokerError::not_sent(cause))
    }

    /// The message was sent, and no answer came.
    pub fn unknown(channel: &str, cause: impl fmt::Display) -> Self {
        Self::new(channel, BrokerError::unknown(cause))
    }

    /// How far the message got.
    pub fn kind(&self) -> BrokerErrorKind {
        self.0.kind()
    }

    /// Whether the broker may have the message all the same, so that sending it again may deliver
    /// it twice.
    pub fn is_outcome_unknown(&self) -> bool {
        self.kind() == BrokerErrorKind::Unknown
    }

    /// Whether the fault is in the message, so that sending it again cannot help.
    pub fn is_invalid(&self) -> bool {
        self.kind() == BrokerErrorKind::Invalid
    }
}

impl fmt::Display for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl StdError for PublishError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}
