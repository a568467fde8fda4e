//! What can go wrong with a command, sorted by what it means for the caller.

use std::{error, fmt};

use redis::{FromRedisValue, RedisError, Value};

use crate::PublishError;

/// Why a command has no result.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// It was not sent.
    Unreachable(String),
    /// The server said no.
    Refused(RedisError),
    /// It was sent, and may have taken effect.
    NoAnswer(String),
}

impl Fault {
    pub(super) fn code(&self) -> Option<&str> {
        if let Self::Refused(error) = self { error.code() } else { None }
    }

    /// Whether the command had no effect, and may well work in a moment.
    pub(super) fn will_pass(&self) -> bool {
        const PASSING: [&str; 8] = [
            "READONLY",
            "LOADING",
            "MASTERDOWN",
            "CLUSTERDOWN",
            "TRYAGAIN",
            "MOVED",
            "ASK",
            "BUSY",
        ];
        matches!(self, Self::Unreachable(_))
            || self.code().is_some_and(|code| PASSING.contains(&code))
    }

    /// The command's keys are on different shards.
    pub(super) fn is_cross_slot(&self) -> bool {
        self.code() == Some("CROSSSLOT")
    }

    pub(super) fn into_publish_error(self, channel: &str) -> PublishError {
        match self {
            Self::NoAnswer(_) => PublishError::unknown(channel, self),
            Self::Unreachable(_) | Self::Refused(_) => PublishError::not_stored(channel, self),
        }
    }

    /// A demoted primary or a cut-off node answers, but a new connection may find a better one.
    pub(super) fn spoils_connection(&self) -> bool {
        self.code()
            .is_none_or(|code| matches!(code, "READONLY" | "MASTERDOWN" | "CLUSTERDOWN" | "NOAUTH"))
    }
}

/// Turns a reply that is an error into a fault.
pub(super) fn check(reply: Value) -> Result<Value, Fault> {
    match reply {
        Value::ServerError(error) => Err(RedisError::from(error).into()),
        reply => Ok(reply),
    }
}

pub(super) fn parse<T: FromRedisValue>(reply: Value) -> Result<T, Fault> {
    T::from_redis_value(reply).map_err(|_| unexpected_reply())
}

pub(super) fn unexpected_reply() -> Fault {
    Fault::NoAnswer("Redis sent a reply of an unexpected shape".to_owned())
}

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Self {
        match error.code() {
            Some(_) => Self::Refused(error),
            None => Self::NoAnswer(format!("the connection to Redis failed: {error}")),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable(text) | Self::NoAnswer(text) => f.write_str(text),
            Self::Refused(error) => {
                write!(
                    f,
                    "Redis refused: {} {}",
                    error.code().unwrap_or_default(),
                    error.detail().unwrap_or_default()
                )
            }
        }
    }
}

impl error::Error for Fault {}
