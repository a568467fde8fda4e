//! Turns the client's errors into Clove's, and says what Redis's error codes mean for the caller.

use std::error::Error as _;

use redis::{ErrorKind, FromRedisValue, RedisError, Value};

use crate::{BrokerError, BrokerErrorKind, Error};

/// Questions about a failed command.
pub(super) trait ErrorCode {
    /// The first word of the server's refusal, such as `NOSCRIPT`. `None` if it did not refuse.
    fn code(&self) -> Option<&str>;

    /// Whether the command had no effect, and may well work in a moment.
    fn is_transient(&self) -> bool;

    /// The command's keys are on different shards.
    fn is_cross_slot(&self) -> bool {
        self.code() == Some("CROSSSLOT")
    }

    /// A demoted primary or a cut-off node answers, but a new connection may find a better one.
    fn needs_reconnect(&self) -> bool {
        matches!(
            self.code(),
            None | Some("READONLY" | "MASTERDOWN" | "CLUSTERDOWN" | "NOAUTH")
        )
    }
}

impl ErrorCode for BrokerError {
    fn code(&self) -> Option<&str> {
        if self.kind() != BrokerErrorKind::Refused {
            return None;
        }
        self.source()?.downcast_ref::<RedisError>()?.code()
    }

    fn is_transient(&self) -> bool {
        match self.code() {
            Some("READONLY" | "LOADING" | "MASTERDOWN" | "BUSY") => true,
            Some("CLUSTERDOWN" | "TRYAGAIN" | "MOVED" | "ASK") => true,
            _ => self.kind() == BrokerErrorKind::NotSent,
        }
    }
}

/// For a command that was sent.
pub(super) fn command_failed(error: RedisError) -> BrokerError {
    match error.code() {
        Some(_) => BrokerError::refused("Redis refused").with_source(error),
        None => BrokerError::unknown("the connection to Redis failed").with_source(error),
    }
}

/// The kind of a failure to connect or to log in.
pub(super) fn kind_of(error: &Error) -> BrokerErrorKind {
    if let Some(error) = error.find::<BrokerError>() {
        return error.kind();
    }
    match error.find::<RedisError>() {
        Some(error)
            if error.code().is_some() || error.kind() == ErrorKind::AuthenticationFailed =>
        {
            BrokerErrorKind::Refused
        }
        _ => BrokerErrorKind::NotSent,
    }
}

/// Fails for a reply that is an error.
pub(super) fn check(reply: Value) -> Result<Value, BrokerError> {
    match reply {
        Value::ServerError(error) => Err(command_failed(error.into())),
        reply => Ok(reply),
    }
}

pub(super) fn parse<T: FromRedisValue>(reply: Value) -> Result<T, BrokerError> {
    T::from_redis_value(reply).map_err(|_| unexpected_reply())
}

pub(super) fn unexpected_reply() -> BrokerError {
    BrokerError::unknown("Redis sent a reply of an unexpected shape")
}
