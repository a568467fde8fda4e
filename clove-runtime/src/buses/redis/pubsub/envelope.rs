//! `{"d":payload,"h":headers}`.

use bytes::Bytes;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::Headers;
use crate::adapter::Outgoing;
use crate::buses::redis::headers;

pub(super) fn wrap(message: &Outgoing) -> Result<String, &'static str> {
    let payload = serde_json::from_slice::<&RawValue>(message.body());
    let payload =
        payload.map_err(|_| "an envelope holds JSON, and this body is not: turn `envelope` off")?;
    Ok(match message.headers() {
        headers if headers.is_empty() => format!(r#"{{"d":{payload}}}"#),
        headers => format!(r#"{{"d":{payload},"h":{}}}"#, headers::encode(headers)),
    })
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    d: &'a RawValue,
    #[serde(default, deserialize_with = "lenient_headers")]
    h: Headers,
}

fn lenient_headers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Headers, D::Error> {
    Ok(
        headers::parse(<&RawValue>::deserialize(deserializer)?.get().as_bytes())
            .unwrap_or_default(),
    )
}

/// Anything that is not an envelope is a bare payload, as an outside producer would send.
pub(super) fn unwrap(message: Bytes) -> (Bytes, Headers) {
    let json = message
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&message)
        .trim_ascii_start();
    // serde would also take an array for a struct.
    match json
        .starts_with(b"{")
        .then(|| serde_json::from_slice::<Envelope>(json))
    {
        Some(Ok(envelope)) => (
            Bytes::copy_from_slice(envelope.d.get().as_bytes()),
            envelope.h,
        ),
        _ => (message, Headers::new()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_payload_comes_back_and_damage_never_panics() {
        let mut rng = fastrand::Rng::with_seed(15);
        for _ in 0..2000 {
            let text: String = crate::text::noise(&mut rng, "\"\\}{,dé", 4..5);
            let payloads = [
                serde_json::json!({ "d": text }),
                serde_json::json!([text, 1]),
                serde_json::Value::Null,
            ];
            let body = rng.choice(payloads).unwrap().to_string();
            let mut wrapped = wrap(&Outgoing::new("c", body.clone()))
                .unwrap()
                .into_bytes();
            assert_eq!(unwrap(wrapped.clone().into()).0, body);
            let at = rng.usize(..wrapped.len());
            wrapped[at] = rng.u8(..);
            assert!(unwrap(wrapped.clone().into()).0.len() <= wrapped.len());
        }
    }

    #[test]
    fn a_bare_payload_passes_through() {
        for bare in [r#"{"id":1}"#, "[1,2]", "not json", ""] {
            assert_eq!(unwrap(bare.into()), (bare.into(), Headers::new()));
        }
    }
}
