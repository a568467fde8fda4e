//! JetStream's error codes, and what the adapter asks about an error.

use std::fmt;

use serde::Deserialize;

use crate::{BrokerError, BrokerErrorKind, Error};

pub(super) const NO_PEERS: u16 = 10005;
pub(super) const NO_LEADER: u16 = 10008;
pub(super) const NO_RESOURCES: u16 = 10023;
pub(super) const MAX_CONSUMERS: u16 = 10026;
pub(super) const MAX_STREAMS: u16 = 10027;
pub(super) const WRONG_LAST_SEQUENCE: u16 = 10071;
pub(super) const NOT_CLUSTERED: u16 = 10074;
pub(super) const FILTER_NOT_IN_STREAM: u16 = 10093;
pub(super) const WORK_QUEUE_TAKEN: u16 = 10100;
pub(super) const MAX_BYTES_REQUIRED: u16 = 10113;
pub(super) const NO_TIER: u16 = 10120;
pub(super) const ID_IN_PROCESS: u16 = 10158;
pub(super) const SUBJECT_IN_PROCESS: u16 = 10163;
pub(super) const WRONG_LAST_SEQUENCE_IN_PROCESS: u16 = 10164;

/// The `error` in one of JetStream's replies.
#[derive(Debug, Deserialize)]
pub(super) struct Refusal {
    /// As in HTTP.
    pub(super) code: u16,
    #[serde(default)]
    pub(super) err_code: u16,
    #[serde(default)]
    pub(super) description: String,
}

impl Refusal {
    pub(super) fn into_error(self) -> Error {
        BrokerError::refused("JetStream refused")
            .with_source(self)
            .into()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl std::error::Error for Refusal {}

/// One of the constants above, or another `err_code`, if JetStream refused.
pub(super) fn code(error: &Error) -> Option<u16> {
    error.find::<Refusal>().map(|refusal| refusal.err_code)
}

pub(super) fn kind(error: &Error) -> BrokerErrorKind {
    error
        .find()
        .map_or(BrokerErrorKind::Unknown, BrokerError::kind)
}

/// Whether the request had no effect, and may work in a moment.
pub(super) fn is_transient(error: &Error) -> bool {
    kind(error) == BrokerErrorKind::NotSent
        || matches!(code(error), Some(NO_LEADER | FILTER_NOT_IN_STREAM))
}

/// Adds the fix to an error's text.
pub(super) fn with_fix(error: Error, fix: &str) -> Error {
    BrokerError::new(kind(&error), format_args!("{error}. {fix}"))
        .with_source(error)
        .into()
}

pub(super) fn to_broker_error(error: Error) -> BrokerError {
    BrokerError::new(kind(&error), &error).with_source(error)
}

/// For a name, an option or a setting on the server that has to be changed.
pub(super) fn invalid(text: impl fmt::Display) -> Error {
    BrokerError::invalid(text).into()
}

/// For a stream or consumer that has just gone, or has no leader.
pub(super) fn unavailable(text: impl fmt::Display) -> Error {
    BrokerError::not_sent(text).into()
}

/// For a command that the client did not take.
pub(super) fn client_closed(cause: impl Into<Error>) -> Error {
    BrokerError::not_sent("the connection to NATS is closed")
        .with_source(cause)
        .into()
}
