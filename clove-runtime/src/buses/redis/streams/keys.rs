//! The names of a subscription's keys. All of them are on its channel's cluster slot.

use std::borrow::Cow;

use redis::cluster_routing::Slot;

/// The streams that a subscription reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Channel,
    Retry,
    Quarantine,
}

impl Lane {
    /// Whether its entries are copies that Clove made for this subscription alone.
    pub(super) fn has_copies(self) -> bool {
        self != Self::Channel
    }
}

pub(super) const LANES: [Lane; 3] = [Lane::Channel, Lane::Retry, Lane::Quarantine];

pub(super) struct Keys {
    pub(super) stream: String,
    pub(super) retry: String,
    quarantine: String,
    pub(super) delayed: String,
    pub(super) lock: String,
    pub(super) paused: String,
    pub(super) mark: String,
}

pub(super) fn stream<'a>(prefix: &str, channel: &'a str) -> Cow<'a, str> {
    if prefix.is_empty() {
        channel.into()
    } else {
        [prefix, channel].concat().into()
    }
}

/// The key that exists if Clove created `stream`.
pub(super) fn mark(stream: &str) -> String {
    beside(stream, "clove")
}

/// The key that has the counts of the letters in `dead`.
pub(super) fn tally(dead: &str) -> String {
    beside(dead, "tally")
}

/// A key on the same slot as `stream`.
fn beside(stream: &str, name: &str) -> String {
    // The two forms differ in what follows the tag, and the length ends the stream's name.
    if stream.contains(['{', '}']) {
        format!("{{{}}}/{}/{stream}:{name}", tag_for(stream), stream.len())
    } else {
        format!("{{{stream}}}:{name}")
    }
}

impl Keys {
    pub(super) fn new(prefix: &str, channel: &str, subscription: &str) -> Self {
        let stream = stream(prefix, channel).into_owned();
        let base = beside(&stream, subscription);
        Self {
            retry: format!("{base}:retry"),
            quarantine: format!("{base}:quarantine"),
            delayed: format!("{base}:delayed"),
            lock: format!("{base}:lock"),
            paused: format!("{base}:paused"),
            mark: mark(&stream),
            stream,
        }
    }

    pub(super) fn of(&self, lane: Lane) -> &str {
        match lane {
            Lane::Channel => &self.stream,
            Lane::Retry => &self.retry,
            Lane::Quarantine => &self.quarantine,
        }
    }

    /// For a script: the channel, the retry stream, the quarantine, and then `last`.
    pub(super) fn streams_and<'a>(&'a self, last: &'a str) -> [&'a str; 4] {
        [&self.stream, &self.retry, &self.quarantine, last]
    }

    pub(super) fn lane_of(&self, key: &[u8]) -> Lane {
        LANES
            .into_iter()
            .find(|lane| self.of(*lane).as_bytes() == key)
            .unwrap_or(Lane::Channel)
    }
}

/// The key's own hash tag, or else the smallest number that hashes as the key does.
fn tag_for(key: &str) -> String {
    let own = key
        .split_once('{')
        .and_then(|(_, rest)| rest.split_once('}'));
    if let Some((tag, _)) = own.filter(|(tag, _)| !tag.is_empty()) {
        return tag.to_owned();
    }
    let slot = Slot::for_key(key);
    (0_u32..)
        .map(|number| number.to_string())
        .find(|tag| Slot::for_key(tag) == slot)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn plain_names_match_clovejs() {
        let keys = Keys::new("shop:", "orders.created", "billing");
        assert_eq!(keys.stream, "shop:orders.created");
        assert_eq!(keys.retry, "{shop:orders.created}:billing:retry");
        assert_eq!(keys.delayed, "{shop:orders.created}:billing:delayed");
    }

    #[test]
    fn names_with_braces_keep_their_stored_form() {
        assert_eq!(Keys::new("", "{t}.a", "s").retry, "{t}/5/{t}.a:s:retry");
    }

    #[test]
    fn distinct_subscriptions_get_distinct_keys_on_the_channels_slot() {
        let mut rng = fastrand::Rng::with_seed(13);
        let mut seen = HashMap::new();
        let mut name = || crate::text::noise(&mut rng, "{}a:/1", 1..5);
        for _ in 0..400 {
            let channel = name();
            let subscription = name();
            let keys = Keys::new("", &channel, &subscription);
            for key in [
                keys.retry,
                keys.quarantine,
                keys.delayed,
                keys.lock,
                keys.paused,
            ] {
                assert_eq!(Slot::for_key(&key), Slot::for_key(&channel), "{key}");
                let owner = (channel.clone(), subscription.clone());
                assert_eq!(*seen.entry(key).or_insert_with(|| owner.clone()), owner);
            }
        }
    }
}
