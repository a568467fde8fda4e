//! Headers as both adapters store them: one JSON object.

use indexmap::IndexMap;
use serde_json::Value;

use crate::Headers;

/// `None` if it is not an object.
pub(super) fn parse(json: &[u8]) -> Option<Headers> {
    serde_json::from_slice(json)
        .ok()
        .or_else(|| parse_foreign(json))
}

/// Other producers write numbers, nulls and stray bytes.
fn parse_foreign(json: &[u8]) -> Option<Headers> {
    let text = String::from_utf8_lossy(json);
    let object: IndexMap<String, Value> =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    let as_text = |(name, value)| match value {
        Value::Null => None,
        Value::String(text) => Some((name, text)),
        other => Some((name, other.to_string())),
    };
    Some(object.into_iter().filter_map(as_text).collect())
}

pub(super) fn encode(headers: &Headers) -> String {
    serde_json::to_string(headers).expect("a map of strings is JSON")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_headers_survive_in_order() {
        let mut rng = fastrand::Rng::with_seed(10);
        let mut text = || crate::text::noise(&mut rng, "\"\\\0\n/é🎉az", 0..5);
        for _ in 0..1000 {
            let headers: Headers = (0..4).map(|_| (text(), text())).collect();
            assert!(
                parse(encode(&headers).as_bytes())
                    .unwrap()
                    .iter()
                    .eq(&headers)
            );
        }
    }

    #[test]
    fn other_producers_values_become_text() {
        let headers = parse(b"{\"n\":7,\"b\":true,\"gone\":null,\"raw\":\"a\xff\"}").unwrap();
        assert_eq!(
            encode(&headers),
            "{\"n\":\"7\",\"b\":\"true\",\"raw\":\"a\u{fffd}\"}"
        );
        assert_eq!(parse(b"[1]"), None);
    }
}
