//! Says where a payload has the wrong shape, without quoting its data.

use serde_json::Value;
use serde_path_to_error::Segment;

use super::invalid;
use crate::Error;

pub(super) fn mismatch(
    error: &serde_path_to_error::Error<serde_json::Error>,
    payload: &Value,
) -> Error {
    let cause = error.inner();
    let text = cause.to_string();
    let position = format!(" at line {} column {}", cause.line(), cause.column());
    let text = text.strip_suffix(&position).unwrap_or(&text);

    let found = error
        .path()
        .iter()
        .try_fold(payload, |value, segment| match segment {
            Segment::Seq { index } => value.get(index),
            Segment::Map { key } | Segment::Enum { variant: key } => value.get(key),
            Segment::Unknown => None,
        });
    let mut path = if error.path().iter().len() == 0 {
        String::new()
    } else {
        error.path().to_string()
    };
    path.extend(found.and_then(|found| path_to_unknown_variant(text, found)));
    let text = without_value(text, found);
    match path.trim_start_matches('.') {
        "" => invalid(text),
        path => invalid(format_args!("{path}: {text}")),
    }
}

/// serde reads tagged and flattened values ahead, and its path then stops short of the tag.
fn path_to_unknown_variant(error: &str, value: &Value) -> Option<String> {
    let variant = error.strip_prefix("unknown variant `")?;
    match value {
        Value::String(text) => variant
            .strip_prefix(text)?
            .starts_with("`,")
            .then(String::new),
        Value::Object(fields) => fields.iter().find_map(|(name, value)| {
            Some(format!(".{name}{}", path_to_unknown_variant(error, value)?))
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, value)| {
            Some(format!(
                "[{index}]{}",
                path_to_unknown_variant(error, value)?
            ))
        }),
        _ => None,
    }
}

pub(super) fn without_value(text: &str, found: Option<&Value>) -> String {
    if ["invalid type: ", "invalid value: ", "unknown variant "]
        .iter()
        .any(|it| text.starts_with(it))
    {
        // These read `<kind> <quoted value>, expected <what>`.
        let kind = text.split(['`', '"']).next().unwrap_or_default().trim_end();
        return match text.rsplit_once(", expected ") {
            Some((_, expected)) if kind.len() < text.len() - expected.len() => {
                format!("{kind}, expected {expected}")
            }
            _ => kind.to_owned(),
        };
    }
    // A hand-written `Deserialize` may put the value anywhere in its message.
    let values = match found {
        Some(Value::String(value)) if !value.is_empty() => {
            vec![value.escape_debug().to_string(), value.clone()]
        }
        Some(Value::Number(value)) => vec![value.to_string()],
        _ => Vec::new(),
    };
    values
        .iter()
        .fold(text.to_owned(), |text, value| hide(&text, value))
}

/// Hides `value` where it stands alone, and not where it is part of a longer word.
fn hide(text: &str, value: &str) -> String {
    let mut hidden = text.to_owned();
    for (start, _) in text.rmatch_indices(value) {
        let end = start + value.len();
        if !text[..start].ends_with(char::is_alphanumeric)
            && !text[end..].starts_with(char::is_alphanumeric)
        {
            hidden.replace_range(start..end, "…");
        }
    }
    hidden
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use crate::codec::json::decode;

    #[derive(Debug, Deserialize)]
    enum Kind {
        Card,
    }

    #[derive(Debug, Deserialize)]
    #[serde(try_from = "String")]
    struct Iban;

    impl TryFrom<String> for Iban {
        type Error = String;

        fn try_from(text: String) -> Result<Self, String> {
            Err(format!("{text:?} is not an IBAN: {text}"))
        }
    }

    fn reason<T: serde::de::DeserializeOwned + std::fmt::Debug>(
        value: &serde_json::Value,
    ) -> String {
        let body = json!({ "field": [value] }).to_string();
        decode::<std::collections::BTreeMap<String, Vec<T>>>(body.as_bytes())
            .unwrap_err()
            .to_string()
    }

    #[test]
    fn names_the_path_and_the_expectation() {
        let start = "Payload failed validation: field[0]: ";
        assert_eq!(
            reason::<u8>(&json!("x")),
            format!("{start}invalid type: string, expected u8")
        );
        assert_eq!(
            reason::<u8>(&json!(-7)),
            format!("{start}invalid value: integer, expected u8")
        );
        assert_eq!(
            reason::<u8>(&json!(null)),
            format!("{start}invalid type: null, expected u8")
        );
        assert_eq!(
            reason::<Kind>(&json!("x")),
            format!("{start}unknown variant, expected `Card`")
        );
        assert_eq!(
            reason::<Iban>(&json!("n")),
            format!("{start}\"…\" is not an IBAN: …")
        );
    }

    #[test]
    fn never_quotes_the_value() {
        let mut rng = fastrand::Rng::with_seed(6);
        let pieces = [
            "`",
            "\"",
            ", expected ",
            "\\",
            "\n",
            " at line 1 column 2",
            "é",
        ];
        for _ in 0..1000 {
            let noise: String = (0..3).filter_map(|_| rng.choice(pieces)).collect();
            let value = json!(format!("SECRET{noise}SECRET"));
            for text in [
                reason::<u8>(&value),
                reason::<Kind>(&value),
                reason::<Iban>(&value),
            ] {
                assert!(!text.contains("SECRET"), "{text}");
            }
        }
    }
}
