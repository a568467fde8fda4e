//! For brokers with headers: the reserved ones in which a message carries what the broker does not keep.

use std::time::{Duration, SystemTime};

use crate::adapter::ATTEMPT_HEADER;
use crate::{DeadLetter, Headers, Message};

/// The producer's id, or the one that the broker first gave the message.
pub(crate) const ID: &str = "x-clove-id";
/// The partition key.
pub(crate) const KEY: &str = "x-clove-key";
/// When the message was first published, in milliseconds since 1970.
pub(crate) const TIMESTAMP: &str = "x-clove-timestamp";
/// On a copy, the channel that the message was published to.
pub(crate) const CHANNEL: &str = "x-clove-channel";
const LETTER: &str = "x-clove-letter";
const REASON: &str = "x-clove-reason";
const FAILURES: &str = "x-clove-failures";
const DEAD_AT: &str = "x-clove-dead-at";

/// The headers of a copy of `message`: `headers`, and what else the broker would not keep.
pub(crate) fn copy(message: &Message, headers: &Headers) -> Headers {
    let reserved = [
        (CHANNEL, Some(message.channel().to_owned())),
        (ID, message.id().map(str::to_owned)),
        (KEY, message.key().map(str::to_owned)),
        (TIMESTAMP, message.timestamp().map(write_time)),
    ];
    let mut headers = headers.clone();
    headers.extend(
        reserved
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?))),
    );
    headers
}

/// The headers of a dead letter. It gets an id of its own.
pub(crate) fn dead_copy(message: &Message, reason: &str, failures: u32) -> Headers {
    let verdict = [
        (LETTER, format!("{:016x}", fastrand::u64(..))),
        (REASON, reason.to_owned()),
        (FAILURES, failures.to_string()),
        (DEAD_AT, write_time(SystemTime::now())),
    ];
    let mut headers = copy(message, message.headers());
    if message.failures() > 0 {
        headers.insert(ATTEMPT_HEADER.to_owned(), message.attempt().to_string());
    }
    headers.extend(verdict.map(|(name, value)| (name.to_owned(), value)));
    headers
}

/// Gives `message` its headers, and what they carry in place of what the broker said. Only a copy can
/// name its channel.
pub(crate) fn restore(mut message: Message, headers: Headers, is_copy: bool) -> Message {
    if let Some(channel) = headers.get(CHANNEL).filter(|_| is_copy) {
        message = message.with_channel(channel);
    }
    // A copy's own id and time are not the message's, even if it had none.
    let id = headers.get(ID).map(String::as_str);
    if is_copy || id.is_some() {
        message = message.with_id(id);
    }
    let timestamp = read_time(&headers, TIMESTAMP);
    if is_copy || timestamp.is_some() {
        message = message.with_timestamp(timestamp);
    }
    message
        .with_key(headers.get(KEY).map(String::as_str))
        .with_headers(headers)
}

/// Reads what [`dead_copy`] wrote, and returns the restored message too.
pub(crate) fn dead_letter(message: Message, headers: Headers) -> (DeadLetter, Message) {
    let text = |name| headers.get(name).cloned();
    let id = text(LETTER).unwrap_or_default();
    let reason = text(REASON).unwrap_or_else(|| "no reason was stored".into());
    let failures = text(FAILURES)
        .and_then(|count| count.parse().ok())
        .unwrap_or(0);
    let dead_at = read_time(&headers, DEAD_AT).unwrap_or(SystemTime::UNIX_EPOCH);
    let message = restore(message, headers, true);
    (
        DeadLetter::new(id, &message, &reason, failures, dead_at),
        message,
    )
}

/// Drops the producer's largest headers until the rest take `limit` bytes, so that a broker with a limit
/// on headers cannot refuse a copy for ever. `size` gives one header's bytes on the wire.
pub(crate) fn shrink(headers: &mut Headers, limit: usize, size: impl Fn(&str, &str) -> usize) {
    let mut total: usize = headers.iter().map(|(name, value)| size(name, value)).sum();
    if total <= limit {
        return;
    }
    let mut largest_first: Vec<_> = headers
        .iter()
        .map(|(name, value)| (size(name, value), name.clone()))
        .collect();
    largest_first.sort_by_key(|(size, name)| {
        (
            name.starts_with("x-clove-") && *size < limit / 4,
            usize::MAX - size,
        )
    });
    for (size, name) in largest_first {
        if total > limit {
            headers.swap_remove(&name);
            total -= size;
        }
    }
    tracing::warn!("a message's headers do not fit in its copy, so the largest were left out");
}

/// The text of a [`TIMESTAMP`].
pub(crate) fn write_time(time: SystemTime) -> String {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis()
        .to_string()
}

fn read_time(headers: &Headers, name: &str) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(headers.get(name)?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::Subscription;
    use crate::text::noise;

    #[test]
    fn any_message_survives_a_copy() {
        let (mut rng, subscription) = (fastrand::Rng::with_seed(17), Subscription::new("a.*", "s"));
        for _ in 0..1000 {
            let time = rng
                .bool()
                .then(|| SystemTime::UNIX_EPOCH + Duration::from_millis(rng.u64(..1 << 45)));
            let failures = rng.u32(..3);
            let mut text = || noise(&mut rng, "a: \r\né", 0..4);
            let (id, key) = (
                Some(text()).filter(|it| it.len() != 1),
                Some(text()).filter(|it| it.len() != 1),
            );
            let was = Message::new(&subscription, "")
                .with_channel(&text())
                .with_id(id.as_deref())
                .with_key(key.as_deref());
            let was = was
                .with_timestamp(time)
                .with_headers([(text(), text())].into());
            let stored = Message::new(&subscription, "")
                .with_id(Some("new"))
                .with_timestamp(Some(SystemTime::now()));

            let mut headers = was.headers().clone();
            headers.insert(ATTEMPT_HEADER.to_owned(), (failures + 1).to_string());
            let is = restore(stored.clone(), copy(&was, &headers), true);
            assert_eq!(
                (is.channel(), is.id(), is.key(), is.failures()),
                (was.channel(), was.id(), was.key(), failures)
            );
            assert_eq!(
                (is.timestamp(), is.headers()),
                (was.timestamp(), was.headers())
            );
            let (letter, _) = dead_letter(stored, dead_copy(&was, "why", 7));
            assert_eq!(
                (letter.reason.as_str(), letter.failures, &letter.headers),
                ("why", 7, was.headers())
            );
        }
    }

    #[test]
    fn shrinking_keeps_the_small_and_the_reserved() {
        let sizes = [("big", 900), ("small", 10), (REASON, 100), ("medium", 450)];
        let mut headers: Headers = sizes
            .map(|(name, size)| (name.to_owned(), "x".repeat(size)))
            .into();
        shrink(&mut headers, 500, |_, value| value.len());
        assert!(
            headers.len() == 2 && headers.contains_key(REASON) && headers.contains_key("small")
        );
    }
}
