//! The default codec.

use std::borrow::Cow;
use std::cell::Cell;

use bytes::Bytes;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::{invalid, numbers, shape, undecodable};
use crate::{Error, Result};

/// The deepest nesting that `serde_json` builds.
const MAX_DEPTH: usize = 127;
const TOO_DEEP: &str = "the JSON is nested too deep: the limit is 127 levels";

/// A larger scratch buffer becomes the body, so that no thread keeps one.
const MAX_SCRATCH: usize = 64 * 1024;

pub(super) fn encode<T: Serialize + ?Sized>(payload: &T) -> Result<Bytes, String> {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let mut text = SCRATCH.take();
    text.clear();
    serde_json::to_writer(&mut text, payload).map_err(|error| error.to_string())?;
    if is_too_deep(&text) {
        return Err(TOO_DEEP.to_owned());
    }
    if text.capacity() > MAX_SCRATCH {
        return Ok(text.into());
    }
    let body = Bytes::copy_from_slice(&text);
    SCRATCH.set(text);
    Ok(body)
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // Checking UTF-8 once is quicker than letting the parser check each string.
    let text = str::from_utf8(body)
        .map_err(|error| not_json(body, format_args!("it must be UTF-8, and has an {error}")))?;
    if is_too_deep(body) {
        return Err(undecodable(TOO_DEEP));
    }
    serde_json::from_str(text).or_else(|error| decode_leniently(text, &error))
}

/// Python and others write `7.0` where an integer is meant.
#[cold]
fn decode_leniently<T: DeserializeOwned>(text: &str, error: &serde_json::Error) -> Result<T> {
    let is_json = serde_json::from_str::<IgnoredAny>(text).is_ok();
    match is_json.then(|| numbers::whole_as_integers(text)) {
        Some(Cow::Owned(text)) => {
            serde_json::from_str(&text).map_err(|error| explain::<T>(&text, &error))
        }
        _ => Err(explain::<T>(text, error)),
    }
}

/// The parser stops at a wrong type before it reaches broken syntax, so syntax is checked first.
#[cold]
fn explain<T: DeserializeOwned>(text: &str, error: &serde_json::Error) -> Error {
    let value = match serde_json::from_str::<Value>(text) {
        Ok(value) => value,
        Err(error) if is_at_non_finite(text, &error) => {
            return not_json(
                text.as_bytes(),
                format_args!("JSON has no NaN or Infinity ({error})"),
            );
        }
        Err(error) => return not_json(text.as_bytes(), error),
    };
    match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text)) {
        Err(error) => shape::mismatch(&error, &value),
        Ok(_) => invalid(format_args!(
            "wrong shape at line {} column {}",
            error.line(),
            error.column()
        )),
    }
}

/// Python writes these by default.
fn is_at_non_finite(text: &str, error: &serde_json::Error) -> bool {
    let rest = text
        .split('\n')
        .nth(error.line().saturating_sub(1))
        .and_then(|line| line.get(error.column().saturating_sub(1)..));
    rest.is_some_and(|rest| rest.starts_with("NaN") || rest.starts_with("Infinity"))
}

#[cold]
fn not_json(body: &[u8], error: impl std::fmt::Display) -> Error {
    let encoding = match body {
        [] => return undecodable("the message body is empty"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, b'{' | b'[', ..] | [b'{' | b'[', 0, ..] => {
            "UTF-16 or UTF-32"
        }
        [0x1f, 0x8b, ..] => "gzip",
        _ => return undecodable(format_args!("the message body is not valid JSON: {error}")),
    };
    undecodable(format_args!(
        "the message body is not valid JSON: it looks like {encoding}, and must be UTF-8"
    ))
}

/// The parser's own limit misses fields that the payload's type ignores, and does not apply when
/// writing.
fn is_too_deep(text: &[u8]) -> bool {
    // Counting brackets is vectorised, and settles most payloads. `[` and `{` differ by one bit.
    let count = |chunk: &[u8]| {
        chunk
            .iter()
            .map(|byte| u8::from(byte | 0x20 == b'{'))
            .sum::<u8>()
    };
    if text
        .chunks(128)
        .map(|chunk| usize::from(count(chunk)))
        .sum::<usize>()
        <= MAX_DEPTH
    {
        return false;
    }
    let (mut depth, mut bytes) = (0_usize, text.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'[' | b'{' if depth == MAX_DEPTH => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_depth_check_agrees_with_the_parser() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..300 {
            let mut value = json!(0);
            for _ in 0..rng.usize(120..135) {
                let noise: String = crate::text::noise(&mut rng, "[]{}\"\\é", 4..5);
                value = if rng.bool() {
                    json!([noise, value])
                } else {
                    json!({ noise: value })
                };
            }
            let text = value.to_string();
            let parses = serde_json::from_str::<Value>(&text).is_ok();
            assert_eq!(is_too_deep(text.as_bytes()), !parses, "{text}");
            assert_eq!(encode(&value).is_ok(), parses);
        }
    }

    #[test]
    fn damaged_bodies_decode_or_get_a_reason() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..5000 {
            let mut body = r#"{"a":[1,2],"é\"":[3]}"#.as_bytes().to_vec();
            let at = rng.usize(..body.len());
            body[at] = rng.u8(..);
            let expected = serde_json::from_slice::<Value>(&body);
            if let Err(error) = decode::<std::collections::BTreeMap<String, Vec<u8>>>(&body) {
                let stage = if expected.is_ok() {
                    "validation: "
                } else {
                    "to decode: "
                };
                assert!(
                    error
                        .to_string()
                        .starts_with(&format!("Payload failed {stage}")),
                    "{error}"
                );
            }
        }
    }
}
