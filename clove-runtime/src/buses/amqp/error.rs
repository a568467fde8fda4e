//! Turns the client's errors into [`BrokerError`]s, and tells RabbitMQ's refusals apart.

use std::fmt;

use lapin::ErrorKind;

use crate::{BrokerError, BrokerErrorKind, Error};

const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
const RESOURCE_LOCKED: u16 = 405;
const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;

/// The refusals that the adapter acts on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Refusal {
    AccessRefused,
    /// A queue or an exchange does not exist.
    Missing,
    /// Another connection has the exclusive queue.
    Locked,
    /// On a declaration, the arguments differ. On a publish, the body is too large.
    PreconditionFailed,
    WrongExchangeType,
    /// On connections, channels or queues.
    LimitReached,
    /// No queue is bound for the message.
    NoRoute,
    /// A queue did not take the message.
    Nack,
}

impl Refusal {
    pub(super) fn of(error: &Error) -> Option<Self> {
        let Some(ErrorKind::ProtocolError(reply)) = error.find().map(lapin::Error::kind) else {
            return error.find().copied();
        };
        // RabbitMQ uses some codes for several causes, and only its reply text tells which. For
        // example, a queue whose node is down is also "not found".
        let says = |words| reply.get_message().as_str().contains(words);
        match reply.get_id() {
            ACCESS_REFUSED => Some(Self::AccessRefused),
            NOT_FOUND if says("- no ") => Some(Self::Missing),
            RESOURCE_LOCKED => Some(Self::Locked),
            PRECONDITION_FAILED if says("arg 'type'") => Some(Self::WrongExchangeType),
            PRECONDITION_FAILED if says("queue limit") => Some(Self::LimitReached),
            PRECONDITION_FAILED => Some(Self::PreconditionFailed),
            NOT_ALLOWED if says("connection limit") || says("number of channels") => {
                Some(Self::LimitReached)
            }
            _ => None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRoute => f.write_str("no queue is bound for it"),
            Self::Missing => f.write_str("its queue may be gone"),
            Self::Nack => f.write_str("the queue is full or unavailable"),
            other => fmt::Debug::fmt(other, f),
        }
    }
}

impl std::error::Error for Refusal {}

/// Whether declaring the queues and exchanges again would help.
pub(super) fn is_missing(error: &Error) -> bool {
    matches!(
        Refusal::of(error),
        Some(Refusal::Missing | Refusal::NoRoute)
    )
}

/// Whether the next message has a routing key or a property that is not UTF-8. `lapin` has then
/// dropped the connection, and the message is back at the head of its queue.
pub(super) fn is_unparsable(error: &Error) -> bool {
    matches!(
        error.find().map(lapin::Error::kind),
        Some(ErrorKind::ParsingError(_))
    )
}

pub(super) fn from_client(error: lapin::Error) -> Error {
    let kind = match error.kind() {
        ErrorKind::ProtocolError(_) | ErrorKind::ChannelsLimitReached => BrokerErrorKind::Refused,
        _ => BrokerErrorKind::Unknown,
    };
    BrokerError::new(kind, &error).with_source(error).into()
}

pub(super) fn kind_of(error: &Error) -> BrokerErrorKind {
    error
        .find()
        .map_or(BrokerErrorKind::Unknown, BrokerError::kind)
}

/// Adds what the user can do about `error`.
pub(super) fn with_fix(error: Error, fix: &str) -> Error {
    BrokerError::new(kind_of(&error), format_args!("{error}. {fix}"))
        .with_source(error)
        .into()
}
