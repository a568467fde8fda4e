//! The stored format: how headers become a NATS header block, and back.

use std::time::{Duration, SystemTime};

use async_nats::{HeaderMap, HeaderName, StatusCode};

use crate::adapter::Outgoing;
use crate::buses::shared::envelope;
use crate::{Headers, Result};

/// The headers that a NATS header block cannot hold as they are, as one JSON object.
const ESCAPED: &str = "x-clove-headers";
/// On a delayed publish, or a copy that waits: for how many milliseconds after the server stored it.
pub(super) const DELAY: &str = "x-clove-delay";
/// On a delayed publish's copy, where it overrules [`DELAY`]: when it is due by the server's clock, in
/// milliseconds since 1970.
pub(super) const DUE: &str = "x-clove-due";
const MAX_DELAY: Duration = Duration::from_secs(366 * 24 * 3600);
/// On a copy that had no room for its body: the body's sequence in the stream of bodies.
pub(super) const BODY_AT: &str = "x-clove-body-at";
pub(super) const DEDUPLICATION_ID: &str = "Nats-Msg-Id";

/// JetStream refuses a block over 64 KiB.
const MAX_HEADER_BYTES: usize = 60 * 1024;
const BLOCK_OVERHEAD: usize = 128;

pub(super) fn outgoing(message: &Outgoing) -> Option<HeaderMap> {
    // The id does not go in `Nats-Msg-Id`: a stream drops a repeat of that even on another subject.
    let delay = message.delay().map(write_millis);
    let reserved = [
        (envelope::ID, message.id()),
        (envelope::KEY, message.key()),
        (DELAY, delay.as_deref()),
    ];
    let own = message
        .headers()
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()));
    let mut headers = own
        .chain(
            reserved
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?))),
        )
        .peekable();
    headers.peek().is_some().then(|| encode(headers))
}

/// `id` makes the stream drop a repeat of this copy, as after a lost reply.
pub(super) fn copy(mut headers: Headers, id: Option<&str>, max_payload: usize) -> HeaderMap {
    // The block must fit in a message too, with its id.
    let limit =
        MAX_HEADER_BYTES.min(max_payload.saturating_sub(id.map_or(0, str::len) + BLOCK_OVERHEAD));
    envelope::shrink(&mut headers, limit, |name, value| {
        serde_json::json!([name, value]).to_string().len()
    });
    let mut block = encode(
        headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str())),
    );
    if let Some(id) = id {
        block.insert(DEDUPLICATION_ID, id);
    }
    block
}

fn encode<'a>(headers: impl Iterator<Item = (&'a str, &'a str)>) -> HeaderMap {
    let mut block = HeaderMap::new();
    let mut escaped = indexmap::IndexMap::new();
    for (name, value) in headers {
        // The server acts on `Nats-` headers, and clients trim values.
        let is_plain = !name.is_empty()
            && !name.to_lowercase().starts_with("nats-")
            && value.trim() == value
            && !value.contains(['\r', '\n']);
        match name.parse::<HeaderName>() {
            Ok(name) if is_plain => block.insert(name, value),
            _ => drop(escaped.insert(name, value)),
        }
    }
    if !escaped.is_empty() {
        block.insert(
            ESCAPED,
            serde_json::to_string(&escaped).expect("a map of strings is JSON"),
        );
    }
    block
}

pub(super) fn decode(block: Option<&HeaderMap>) -> Headers {
    let lines = block.into_iter().flat_map(HeaderMap::iter);
    to_headers(lines.flat_map(|(name, values)| {
        values
            .iter()
            .map(move |value| (name.as_ref(), value.as_str()))
    }))
}

/// Rounds up, so that nothing is early.
pub(super) fn write_millis(duration: Duration) -> String {
    duration.as_nanos().div_ceil(1_000_000).to_string()
}

/// A delay that Clove cannot have written is none.
pub(super) fn delay(headers: &Headers) -> Option<Duration> {
    read_millis(headers, DELAY).filter(|delay| !delay.is_zero() && *delay <= MAX_DELAY)
}

/// When a copy that waits, and that the server stored at `stored`, is due.
pub(super) fn due(headers: &Headers, stored: Duration) -> Duration {
    let by_delay = stored + delay(headers).unwrap_or_default();
    read_millis(headers, DUE).map_or(by_delay, |due| due.min(stored + MAX_DELAY))
}

fn read_millis(headers: &Headers, name: &str) -> Option<Duration> {
    Some(Duration::from_millis(headers.get(name)?.parse().ok()?))
}

/// The sequence of a copy's body, if that is kept apart.
pub(super) fn kept_at(headers: &Headers) -> Option<u64> {
    headers.get(BODY_AT)?.parse().ok()
}

/// Reads a raw block leniently. Also says whether the client could have read it.
pub(super) fn decode_raw(block: &[u8]) -> (Headers, bool) {
    let text = String::from_utf8_lossy(block);
    let lines = || text.lines().skip(1).filter(|line| !line.is_empty());
    let is_legal = |line: &str| {
        line.split_once(':')
            .is_some_and(|(name, _)| name.parse::<HeaderName>().is_ok())
    };
    let is_readable = block.is_empty()
        || (str::from_utf8(block).is_ok_and(has_legal_status)
            && lines().enumerate().all(|(index, line)| {
                is_legal(line) || (index > 0 && line.starts_with(char::is_whitespace))
            }));
    let pairs = lines().filter_map(|line| line.split_once(':'));
    (
        to_headers(pairs.map(|(name, value)| (name, value.trim()))),
        is_readable,
    )
}

fn has_legal_status(block: &str) -> bool {
    let status = block
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("NATS/1.0"));
    status.is_some_and(|status| {
        status
            .split_whitespace()
            .next()
            .is_none_or(|code| code.parse::<StatusCode>().is_ok())
    })
}

fn to_headers<'a>(lines: impl Iterator<Item = (&'a str, &'a str)>) -> Headers {
    let mut headers = Headers::new();
    let mut escaped = Headers::new();
    for (name, value) in lines {
        match headers.get_mut(name) {
            _ if name == ESCAPED => escaped = serde_json::from_str(value).unwrap_or_default(),
            Some(earlier) => *earlier = format!("{earlier}, {value}"),
            None => drop(headers.insert(name.to_owned(), value.to_owned())),
        }
    }
    // Another producer's id for the message. A copy's own is hidden by the id that it carries.
    if let Some(id) = headers.shift_remove(DEDUPLICATION_ID) {
        headers.entry(envelope::ID.to_owned()).or_insert(id);
    }
    headers.extend(escaped);
    headers
}

/// Reads a time in one of JetStream's replies, as the time since 1970.
pub(super) fn parse_time(text: &str) -> Result<Duration> {
    Ok(humantime::parse_rfc3339(text)?.duration_since(SystemTime::UNIX_EPOCH)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::noise;

    #[test]
    fn any_headers_survive_the_wire() {
        let mut rng = fastrand::Rng::with_seed(21);
        for _ in 0..3000 {
            let mut text = || {
                ["", "Nats-Rollup", DEDUPLICATION_ID][rng.usize(..3)].to_owned()
                    + &noise(&mut rng, "a: \t\r\n\"é", 0..3)
            };
            let headers: Headers = (0..3).map(|_| (text(), text())).collect();
            let block = encode(
                headers
                    .iter()
                    .map(|(name, value)| (name.as_str(), value.as_str())),
            );
            let lines = block
                .iter()
                .map(|(name, values)| format!("{name}: {}\r\n", values[0]));
            assert_eq!(
                decode_raw(format!("NATS/1.0\r\n{}\r\n", lines.collect::<String>()).as_bytes()),
                (headers.clone(), true)
            );
            assert_eq!(decode(Some(&block)), headers);
        }
    }
}
