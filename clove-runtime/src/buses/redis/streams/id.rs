//! Stream entry ids.

use std::fmt;
use std::time::{Duration, SystemTime};

use redis::{FromRedisValue, ParsingError, RedisWrite, ToRedisArgs, Value};

/// `<milliseconds>-<sequence>`, ordered as Redis orders them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct EntryId(u64, u64);

impl EntryId {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (milliseconds, sequence) = text.split_once('-')?;
        Some(Self(milliseconds.parse().ok()?, sequence.parse().ok()?))
    }

    /// The position from which a group reads this entry next.
    pub(super) fn previous(self) -> Self {
        match self {
            Self(0, 0) => self,
            Self(milliseconds, 0) => Self(milliseconds - 1, u64::MAX),
            Self(milliseconds, sequence) => Self(milliseconds, sequence - 1),
        }
    }

    /// Since 1970, by the clock of Redis, unless the producer chose the id.
    pub(super) fn milliseconds(self) -> u64 {
        self.0
    }

    pub(super) fn time(self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.0))
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

impl ToRedisArgs for EntryId {
    // Once for each ack, where `Display` is several times slower.
    fn write_redis_args<W: RedisWrite + ?Sized>(&self, out: &mut W) {
        let mut text = [0; 41];
        let mut length = 0;
        for part in [
            itoa::Buffer::new().format(self.0),
            "-",
            itoa::Buffer::new().format(self.1),
        ] {
            text[length..length + part.len()].copy_from_slice(part.as_bytes());
            length += part.len();
        }
        out.write_arg(&text[..length]);
    }
}

impl FromRedisValue for EntryId {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        Self::parse(&String::from_redis_value(value)?).ok_or_else(|| "not an entry id".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_back_and_steps_back() {
        let mut rng = fastrand::Rng::with_seed(12);
        for _ in 0..2000 {
            let mut part = || [0, 1, u64::MAX, rng.u64(..)][rng.usize(..4)];
            let id = EntryId(part(), part());
            assert_eq!(id.to_redis_args(), [id.to_string().into_bytes()]);
            assert_eq!(EntryId::parse(&id.to_string()), Some(id));
            let number = |id: EntryId| u128::from(id.0) << 64 | u128::from(id.1);
            assert_eq!(number(id.previous()), number(id).saturating_sub(1));
        }
    }
}
