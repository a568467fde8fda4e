//! Makes text safe to store and to print.

use std::time::SystemTime;

use serde::Serializer;

/// The most bytes kept of a reason or a health detail.
const MAX_BYTES: usize = 2048;

/// Hides passwords, then cuts the text to a couple of kilobytes.
pub(crate) fn bounded(text: &str) -> String {
    let mut text = redact(text);
    if text.len() > MAX_BYTES {
        text.truncate(text.floor_char_boundary(MAX_BYTES));
        text.push('…');
    }
    text
}

/// Escapes control characters, so that a message cannot forge log lines or drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Hides the credentials in every URL in `text`.
pub(crate) fn redact(text: &str) -> String {
    if !text.contains("://") {
        return text.to_owned();
    }
    text.split_inclusive(char::is_whitespace)
        .map(redact_word)
        .collect()
}

fn redact_word(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else {
        return word.to_owned();
    };
    let rest: String = rest
        .split_inclusive(['?', '&', ';'])
        .map(redact_parameter)
        .collect();
    // Up to the last `@`, because people leave `@` and `/` in passwords unescaped.
    match rest.rsplit_once('@') {
        Some((_, address)) => format!("{scheme}://***@{address}"),
        None => format!("{scheme}://{rest}"),
    }
}

fn redact_parameter(parameter: &str) -> String {
    let is_secret = |name: &str| {
        ["pass", "password", "pwd", "secret", "token"]
            .iter()
            .any(|it| name.to_lowercase().ends_with(it))
    };
    match parameter.split_once('=') {
        // A name with `:` in it is the start of `user:password@`.
        Some((name, value)) if is_secret(name) && !name.contains(':') => {
            let secret = value.trim_end_matches(|c: char| "&;".contains(c) || c.is_whitespace());
            format!("{name}=***{}", &value[secret.len()..])
        }
        _ => parameter.to_owned(),
    }
}

pub(crate) fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format_time(*time))
}

/// A broker's entry can claim any time, and the format ends with the year 9999.
pub(crate) fn format_time(time: SystemTime) -> String {
    let latest = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(SystemTime::UNIX_EPOCH, latest)).to_string()
}

/// Random text, for property tests.
#[cfg(test)]
pub(crate) fn noise(
    rng: &mut fastrand::Rng,
    alphabet: &str,
    length: std::ops::Range<usize>,
) -> String {
    let alphabet: Vec<_> = alphabet.chars().collect();
    (0..rng.usize(length))
        .map(|_| alphabet[rng.usize(..alphabet.len())])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hides_credentials_and_keeps_the_rest() {
        assert_eq!(
            redact("to redis://app:pw@db:1/0 failed"),
            "to redis://***@db:1/0 failed"
        );
        assert_eq!(
            redact("unix:///r.sock?pass=pw&db=1 x"),
            "unix:///r.sock?pass=***&db=1 x"
        );
        assert_eq!(
            redact("sql://h;user=sa;Password=p@ss;x"),
            "sql://h;user=sa;Password=***;x"
        );
        assert_eq!(
            redact("mail a@b.c at http://b.c/"),
            "mail a@b.c at http://b.c/"
        );
    }

    #[test]
    fn no_password_survives() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let noise: String = crate::text::noise(&mut rng, "@:/?#&=%é\"", 6..7);
            let text = redact(&format!(
                "cannot open \"amqp://u:HUNTER{noise}HUNTER@host\": no"
            ));
            assert!(!text.contains("HUNTER") && text.contains("host"), "{text}");
        }
    }

    #[test]
    fn cuts_between_characters() {
        for padding in 0..4 {
            let text = bounded(&("a".repeat(padding) + &"🎉".repeat(MAX_BYTES)));
            assert!(text.len() <= MAX_BYTES + 3 && text.ends_with("🎉…"));
        }
    }
}
