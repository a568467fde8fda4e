//! Numbers that JSON allows and `serde_json` does not read as they are meant.

use std::borrow::Cow;

/// The digits in `u128::MAX`.
const MAX_DIGITS: usize = 39;

/// Spells every whole number as an integer: `7.0` and `0.7e1` become `7`.
pub(super) fn whole_as_integers(json: &str) -> Cow<'_, str> {
    rewrite(json, as_integer)
}

/// Puts quotes round the integers over 64 bits, which a `serde_json::Value` would round.
pub(super) fn large_as_strings(json: &str) -> Cow<'_, str> {
    rewrite(json, |number| {
        let is_small = number.parse::<u64>().is_ok() || number.parse::<i64>().is_ok();
        (is_integer(number) && !is_small).then(|| format!("\"{number}\""))
    })
}

fn is_integer(number: &str) -> bool {
    !number.contains(['.', 'e', 'E'])
}

/// Works on the digits, because a float cannot tell `7.0` from `7.0000000000000000001`.
fn as_integer(number: &str) -> Option<String> {
    if is_integer(number) {
        return None;
    }
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let sign = if whole.starts_with('-') { "-" } else { "" };
    let digits = format!("{}{fraction}", &whole[sign.len()..]);
    let significant = digits.trim_matches('0');
    if significant.is_empty() {
        return Some("0".to_owned());
    }
    let trailing_zeros = digits.len() - digits.trim_end_matches('0').len();
    let exponent: isize = exponent.parse().ok()?;
    let zeros = trailing_zeros
        .checked_add_signed(exponent)?
        .checked_sub(fraction.len())?;
    let fits = zeros <= MAX_DIGITS.checked_sub(significant.len())?;
    fits.then(|| format!("{sign}{significant}{}", "0".repeat(zeros)))
}

/// Replaces each number for which `replace` has an answer. `json` must be valid.
fn rewrite(json: &str, replace: impl Fn(&str) -> Option<String>) -> Cow<'_, str> {
    let is_in_number = |byte: &u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
    let mut rewritten = String::new();
    let mut copied = 0;
    let mut bytes = json.bytes().enumerate().peekable();
    while let Some((start, byte)) = bytes.next() {
        if byte == b'"' {
            while let Some((_, b'\\')) = bytes.find(|(_, byte)| matches!(byte, b'"' | b'\\')) {
                bytes.next();
            }
        } else if byte == b'-' || byte.is_ascii_digit() {
            let mut end = start + 1;
            while bytes.next_if(|(_, byte)| is_in_number(byte)).is_some() {
                end += 1;
            }
            if let Some(replacement) = replace(&json[start..end]) {
                rewritten += &json[copied..start];
                rewritten += &replacement;
                copied = end;
            }
        }
    }
    if copied == 0 {
        Cow::Borrowed(json)
    } else {
        Cow::Owned(rewritten + &json[copied..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_integer_gives_that_integer() {
        let mut rng = fastrand::Rng::with_seed(23);
        for _ in 0..5000 {
            let integer = rng.i128(..) >> rng.u32(..127);
            let (sign, digits) = (if integer < 0 { "-" } else { "" }, integer.unsigned_abs());
            let digits = digits.to_string();
            let (whole, fraction) = digits.split_at(rng.usize(1..=digits.len()));
            let number = format!("{sign}{whole}.{fraction}0e{}", fraction.len());
            assert_eq!(as_integer(&number), Some(integer.to_string()), "{number}");
            assert_eq!(
                as_integer(&format!("{integer}.{}1", "0".repeat(rng.usize(..40)))),
                None
            );
        }
        assert_eq!(as_integer("1e999999999999"), None);
    }

    #[test]
    fn strings_stay_as_they_are() {
        let json = r#"{"1.0 \" 2.0 \\": [3.0, 3.5, -40E-1, 18446744073709551616]}"#;
        assert_eq!(
            whole_as_integers(json),
            json.replace("3.0", "3").replace("-40E-1", "-4")
        );
        assert!(large_as_strings(json).ends_with(r#"-40E-1, "18446744073709551616"]}"#));
    }
}
