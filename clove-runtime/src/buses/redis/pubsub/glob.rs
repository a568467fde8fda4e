//! Redis's glob patterns, which work on bytes.

/// Makes `text` match only itself.
pub(super) fn escape(text: &str) -> String {
    let needs_escape = |c: char| "*?[]\\".contains(c).then_some('\\');
    text.chars()
        .flat_map(|c| needs_escape(c).into_iter().chain([c]))
        .collect()
}

pub(super) fn matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // Only the latest `*` ever needs to take more.
    let mut after_star = None;
    loop {
        if let [b'*', rest @ ..] = pattern {
            pattern = rest;
            after_star = Some((rest, text));
            continue;
        }
        let Some((&byte, text_rest)) = text.split_first() else {
            return pattern.is_empty();
        };
        if let Some(pattern_rest) = step(pattern, byte) {
            pattern = pattern_rest;
            text = text_rest;
        } else if let Some((pattern_rest, [_, text_rest @ ..])) = after_star {
            pattern = pattern_rest;
            text = text_rest;
            after_star = Some((pattern, text));
        } else {
            return false;
        }
    }
}

/// The rest of the pattern, if its first element matches `byte`.
fn step(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    match pattern {
        [] => None,
        [b'?', rest @ ..] => Some(rest),
        [b'[', b'^', set @ ..] => Some(in_set(set, byte))
            .filter(|(found, _)| !found)
            .map(|(_, rest)| rest),
        [b'[', set @ ..] => Some(in_set(set, byte))
            .filter(|(found, _)| *found)
            .map(|(_, rest)| rest),
        [b'\\', wanted, rest @ ..] | [wanted, rest @ ..] => (*wanted == byte).then_some(rest),
    }
}

fn in_set(mut set: &[u8], byte: u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (low, high, rest) = match set {
            [] => return (found, set),
            [b'\\', only, rest @ ..] => (only, only, rest),
            [b']', rest @ ..] => return (found, rest),
            [from, b'-', to, rest @ ..] => (from.min(to), from.max(to), rest),
            [only, rest @ ..] => (only, only, rest),
        };
        found |= (low..=high).contains(&&byte);
        set = rest;
    }
}
