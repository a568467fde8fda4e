//! The names of subjects, streams and consumers.

use super::builder::Options;
use super::subjects::{first_token, is_wildcard};
use crate::BrokerError;
use crate::adapter::Subscription;
use crate::buses::shared::stable_hash;

pub(super) const RETRY_STREAM: &str = "CLOVE-RETRY";
pub(super) const DEAD_STREAM: &str = "CLOVE-DEAD";
pub(super) const BODY_STREAM: &str = "CLOVE-BODIES";
pub(super) const STATE_STREAM: &str = "CLOVE-STATE";
pub(super) const STATE_ROOT: &str = "_CLOVE.state";
pub(super) const BODY_ROOT: &str = "_CLOVE.bodies";
pub(super) const RETRY_ROOT: &str = "_CLOVE.retry";
pub(super) const DEAD_ROOT: &str = "_CLOVE.dead";

/// A stream that all subscriptions share.
pub(super) struct OwnStream {
    pub(super) name: &'static str,
    root: &'static str,
    pub(super) retention: &'static str,
}

impl OwnStream {
    pub(super) fn subject(&self) -> String {
        format!("{}.>", self.root)
    }
}

pub(super) const OWN_STREAMS: [OwnStream; 3] = [
    OwnStream {
        name: RETRY_STREAM,
        root: RETRY_ROOT,
        retention: "workqueue",
    },
    OwnStream {
        name: DEAD_STREAM,
        root: DEAD_ROOT,
        retention: "limits",
    },
    OwnStream {
        name: BODY_STREAM,
        root: BODY_ROOT,
        retention: "limits",
    },
];

/// A longer one risks the server's limit on a protocol line, which ends the connection.
const MAX_SUBJECT: usize = 1024;

/// One of a subscription's four consumers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lane {
    /// The channel's own stream.
    Main,
    /// Due retries and redriven letters.
    Retry,
    /// Retries that wait.
    Delayed,
    /// Messages that may have killed a process.
    Quarantine,
}

pub(super) const LANES: [Lane; 4] = [Lane::Main, Lane::Retry, Lane::Delayed, Lane::Quarantine];

/// The subject or filter for a channel, or why NATS cannot have it.
pub(super) fn subject(
    options: &Options,
    channel: &str,
    is_pattern: bool,
) -> Result<String, BrokerError> {
    let subject = [&options.prefix, channel].concat();
    let problem = if subject.len() > MAX_SUBJECT {
        "it is over 1,024 bytes: shorten it"
    } else if subject.split('.').any(str::is_empty)
        || subject.contains(|c: char| c.is_whitespace() || c.is_control())
    {
        "a subject has no spaces, and no empty token between its dots: rename it"
    } else if ["$", "_INBOX", "_CLOVE"]
        .iter()
        .any(|reserved| subject.starts_with(reserved))
    {
        "subjects that begin with `$`, `_INBOX` or `_CLOVE` are reserved: rename it"
    } else if !is_pattern && subject.split('.').any(is_wildcard) {
        "`*` and `>` are always wildcards there: rename it, or subscribe with `pattern(..)`"
    } else if is_pattern
        && (subject.contains(">.")
            || subject
                .split('.')
                .any(|it| !is_wildcard(it) && it.contains(['*', '#', '>'])))
    {
        "it would match nothing. A wildcard is a whole token, `*` for one or a final `>` for one or more, and `#` is \
         none: write as in `pattern(\"orders.>\")`"
    } else if subject.split('.').next().is_some_and(is_wildcard) {
        "it could span several streams, and a consumer reads one: begin it with a fixed token, or give the bus a `prefix`"
    } else {
        return Ok(subject);
    };
    Err(BrokerError::invalid(format_args!(
        "NATS cannot use {subject:.100?}: {problem}"
    )))
}

/// Letters, digits and `-` as they are, which keeps names legal and readable.
fn slug(text: &str, length: usize) -> String {
    text.chars()
        .map(|c| {
            if c.is_ascii_alphanumeric() || c == '-' {
                c
            } else {
                '_'
            }
        })
        .take(length)
        .collect()
}

/// The stream that Clove makes for subjects with this one's first token. Some disks ignore letter case.
pub(super) fn stream_for(subject: &str) -> String {
    let token = first_token(subject);
    match slug(token, 40) {
        slug if slug == token && slug == token.to_lowercase() => format!("CLOVE_{slug}"),
        slug => format!("CLOVE_{slug}_{:016x}", stable_hash(token)),
    }
}

/// One subscription's names.
pub(super) struct Names {
    pub(super) filter: String,
    base: String,
}

impl Names {
    pub(super) fn new(options: &Options, subscription: &Subscription) -> Self {
        let filter = [&options.prefix, subscription.channel].concat();
        // A subject has no spaces, so this is one text for each pair.
        let hash = stable_hash(&format!("{filter} {}", subscription.name));
        Self {
            base: format!(
                "{}_{}_{hash:016x}",
                slug(subscription.name, 64),
                slug(&filter, 40)
            ),
            filter,
        }
    }

    pub(super) fn consumer(&self, lane: Lane) -> String {
        let suffix = match lane {
            Lane::Main => "",
            Lane::Retry => "_retry",
            Lane::Delayed => "_delayed",
            Lane::Quarantine => "_suspect",
        };
        format!("{}{suffix}", self.base)
    }

    pub(super) fn subject(&self, lane: Lane) -> String {
        match lane {
            Lane::Main => self.filter.clone(),
            _ => format!("{RETRY_ROOT}.{}", self.consumer(lane)),
        }
    }

    pub(super) fn paused(&self) -> String {
        format!("{STATE_ROOT}.{}.paused", self.base)
    }

    pub(super) fn lock(&self) -> String {
        format!("{STATE_ROOT}.{}.lock", self.base)
    }

    pub(super) fn dead(&self) -> String {
        format!("{DEAD_ROOT}.{}", self.base)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::text::noise;

    #[test]
    fn distinct_subscriptions_get_distinct_legal_names() {
        let mut rng = fastrand::Rng::with_seed(20);
        let mut seen = HashMap::new();
        for _ in 0..5000 {
            let owner = (
                &*noise(&mut rng, "aA._*é", 1..4).leak(),
                &*noise(&mut rng, "aA._ />", 1..4).leak(),
            );
            let names = Names::new(&Options::default(), &Subscription::new(owner.0, owner.1));
            for name in LANES.map(|lane| names.consumer(lane)) {
                assert!(
                    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
                    "{name}"
                );
                assert_eq!(*seen.entry(name.to_lowercase()).or_insert(owner), owner);
            }
        }
    }

    #[test]
    fn stored_names_never_change() {
        let names = Names::new(
            &Options::default(),
            &Subscription::new("orders.created", "billing"),
        );
        assert_eq!(
            names.subject(Lane::Retry),
            "_CLOVE.retry.billing_orders_created_160cb2a0bc7304a9_retry"
        );
        assert_eq!(
            [stream_for("orders.created"), stream_for("Orders")],
            ["CLOVE_orders", "CLOVE_Orders_e87b30a62af9f12c"]
        );
    }
}
