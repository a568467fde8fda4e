//! How subjects and their wildcards relate, and the list of them that a stream has.

/// Past this many, a list grows by wildcards, so that a channel for each user cannot grow it for ever.
const MAX_SUBJECTS: usize = 256;

/// Whether `wide` matches everything that `narrow` does.
pub(super) fn covers(wide: &str, narrow: &str) -> bool {
    let mut narrow = narrow.split('.');
    for token in wide.split('.') {
        match (token, narrow.next()) {
            (">", Some(_)) => return true,
            (_, None | Some(">")) => return false,
            (_, Some(other)) if token == "*" || token == other => {}
            _ => return false,
        }
    }
    narrow.next().is_none()
}

/// Whether some subject matches both.
pub(super) fn overlap(left: &str, right: &str) -> bool {
    let mut right = right.split('.');
    for token in left.split('.') {
        match (token, right.next()) {
            (">", Some(_)) | (_, Some(">")) => return true,
            (_, Some(other)) if token == "*" || other == "*" || token == other => {}
            _ => return false,
        }
    }
    right.next().is_none()
}

/// Whether the list matches everything that `subject` does.
pub(super) fn list_covers(list: &[String], subject: &str) -> bool {
    if list.iter().any(|wide| covers(wide, subject)) {
        return true;
    }
    // `a.*` and `a.*.>` together are `a.>`.
    subject.strip_suffix(".>").is_some_and(|start| {
        let longer = format!("{start}.*.>");
        let has_longer = list
            .iter()
            .any(|it| it.split('.').count() >= longer.split('.').count());
        has_longer && list_covers(list, &format!("{start}.*")) && list_covers(list, &longer)
    })
}

/// Adds `subject`. A stream's subjects may not overlap, so any that would are merged with it.
pub(super) fn add(list: &mut Vec<String>, subject: &str) {
    let mut added = subject.to_owned();
    if list.len() >= MAX_SUBJECTS {
        let merged = list.iter().filter_map(|other| merge(other, subject));
        added = merged.max_by_key(|it| narrowness(it)).unwrap_or(added);
    }
    while let Some(index) = list.iter().position(|other| overlap(other, &added)) {
        added = merge(&list.remove(index), &added).unwrap_or(added);
    }
    list.push(added);
}

/// The narrowest pattern that covers both. `None` if only a wildcard in the first token would.
fn merge(left: &str, right: &str) -> Option<String> {
    let left: Vec<_> = left.split('.').collect();
    let right: Vec<_> = right.split('.').collect();
    let shortest = left.len().min(right.len());
    let mut tokens = Vec::new();
    for (index, (&ours, &theirs)) in left.iter().zip(&right).enumerate() {
        let only_one_ends = index + 1 == shortest && left.len() != right.len();
        if ours == ">" || theirs == ">" || only_one_ends {
            tokens.push(">");
            break;
        }
        tokens.push(if ours == theirs { ours } else { "*" });
    }
    (!is_wildcard(tokens[0])).then(|| tokens.join("."))
}

fn narrowness(pattern: &str) -> (bool, usize) {
    (
        !pattern.ends_with(".>"),
        pattern
            .split('.')
            .filter(|token| !is_wildcard(token))
            .count(),
    )
}

pub(super) fn is_wildcard(token: &str) -> bool {
    token == "*" || token == ">"
}

pub(super) fn first_token(subject: &str) -> &str {
    subject.split('.').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::topic_matches;

    fn pattern(rng: &mut fastrand::Rng) -> String {
        let middle: String = (0..rng.usize(..3))
            .map(|_| [".a", ".b", ".*"][rng.usize(..3)])
            .collect();
        format!("s{middle}{}", ["", ".>"][rng.usize(..2)])
    }

    /// Enough subjects to tell any two of those patterns apart.
    fn subjects() -> Vec<String> {
        let mut all = vec!["s".to_owned()];
        for parent in 0..40 {
            all.extend(["a", "b", "c"].map(|token| format!("{}.{token}", all[parent])));
        }
        all
    }

    #[test]
    fn relations_agree_with_matching() {
        let mut rng = fastrand::Rng::with_seed(22);
        let all = subjects();
        for _ in 0..1000 {
            let [first, second, other] = [(); 3].map(|()| pattern(&mut rng));
            let matched: Vec<_> = all.iter().filter(|it| topic_matches(&other, it)).collect();
            let by_first = matched
                .iter()
                .filter(|it| topic_matches(&first, it))
                .count();
            assert_eq!(
                covers(&first, &other),
                by_first == matched.len(),
                "{first} {other}"
            );
            assert_eq!(overlap(&first, &other), by_first > 0, "{first} {other}");
            let by_both = matched
                .iter()
                .all(|it| topic_matches(&first, it) || topic_matches(&second, it));
            assert_eq!(list_covers(&[first, second], &other), by_both);
        }
    }

    #[test]
    fn a_list_keeps_all_that_was_added_and_never_overlaps() {
        let mut rng = fastrand::Rng::with_seed(23);
        for _ in 0..1000 {
            let added = [(); 4].map(|()| pattern(&mut rng));
            let mut list = Vec::new();
            added.iter().for_each(|subject| add(&mut list, subject));
            assert!(added.iter().all(|subject| list_covers(&list, subject)));
            assert!(
                list.iter()
                    .all(|one| list.iter().filter(|it| overlap(one, it)).count() == 1)
            );
        }
    }
}
