//! Patterns over dot-separated channel names.

/// Whether `channel` fits `pattern`, where `*` is one segment, `#` is any number of segments, and a
/// final `>` is one or more.
pub fn topic_matches(pattern: &str, channel: &str) -> bool {
    let (mut pattern, mut channel) = (pattern.split('.'), channel.split('.'));
    // Only the latest `#` ever needs to take more, which keeps this quadratic at worst.
    let mut after_hash = None;
    loop {
        let wanted = pattern.next();
        if wanted == Some("#") {
            after_hash = Some((pattern.clone(), channel.clone()));
            continue;
        }
        match (wanted, channel.next()) {
            (None, None) => return true,
            (Some(">"), Some(_)) if pattern.clone().next().is_none() => return true,
            (Some(wanted), Some(found)) if wanted == "*" || wanted == found => {}
            _ => {
                let Some((pattern_rest, channel_rest)) = &mut after_hash else {
                    return false;
                };
                if channel_rest.next().is_none() {
                    return false;
                }
                (pattern, channel) = (pattern_rest.clone(), channel_rest.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_definition(pattern: &[&str], channel: &[&str]) -> bool {
        match (pattern, channel) {
            ([], _) => channel.is_empty(),
            ([">"], _) => !channel.is_empty(),
            (["#", rest @ ..], _) => {
                (0..=channel.len()).any(|n| by_definition(rest, &channel[n..]))
            }
            ([wanted, rest @ ..], [found, tail @ ..]) => {
                (*wanted == "*" || wanted == found) && by_definition(rest, tail)
            }
            _ => false,
        }
    }

    #[test]
    fn agrees_with_the_definition() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut segments = |choices: &[&'static str]| -> Vec<&str> {
            (0..rng.usize(1..6))
                .map(|_| choices[rng.usize(..choices.len())])
                .collect()
        };
        for _ in 0..20_000 {
            let (pattern, channel) = (
                segments(&["a", "b", "", "*", "#", ">"]),
                segments(&["a", "b", "", "#"]),
            );
            let expected = by_definition(&pattern, &channel);
            assert_eq!(
                topic_matches(&pattern.join("."), &channel.join(".")),
                expected,
                "{pattern:?} {channel:?}"
            );
        }
    }

    #[test]
    fn many_hashes_finish() {
        assert!(!topic_matches(
            &("#.".repeat(200) + "x"),
            &("a.".repeat(2000) + "y")
        ));
    }
}
