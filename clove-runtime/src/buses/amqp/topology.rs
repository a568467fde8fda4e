//! The names and the arguments of a subscription's queues.

use lapin::types::{AMQPValue, FieldTable};

use super::builder::{DEFAULT_EXCHANGE, Options};
use crate::adapter::Subscription;
use crate::{BrokerError, Result};

const MAX_NAME: usize = 255;
const MAX_UNROUTED_MESSAGES: i64 = 100_000;
const MAX_UNROUTED_BYTES: i64 = 128 * 1024 * 1024;
const DELIVERY_LIMIT: &str = "x-delivery-limit";
/// `lapin` drops its connection on a property that is not UTF-8, so Clove never sees such a message. After
/// this many deliveries the broker moves it aside.
const UNREADABLE_AFTER: i32 = 20;
/// An exchange that Clove never creates. A queue keeps what it cannot dead-letter, so what a policy
/// expels to here is not deleted.
pub(super) const EXPELLED: &str = "clove.expelled";

/// A queue's arguments cannot change, so a format with other arguments has other names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    /// Clove 0.1's. A policy can make its retry, quarantine and dead queues drop messages.
    One,
    Two,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lane {
    /// Bound to the exchange.
    Main,
    /// Due retries and redriven letters.
    Retry,
    /// Messages that may have killed a process.
    Quarantine,
    Dead,
    /// What the broker has moved out of the main queue.
    Unreadable,
}

/// In the order of their creation. Each comes after the one that it dead-letters to. The least used is
/// last, because RabbitMQ 3.10 can lose its newest queue if it is killed just after making it.
pub(super) const LANES: [Lane; 5] = [
    Lane::Unreadable,
    Lane::Dead,
    Lane::Main,
    Lane::Retry,
    Lane::Quarantine,
];

pub(super) struct Queues {
    pub(super) subscription: Subscription,
    pub(super) format: Format,
    names: [String; 5],
}

impl Queues {
    pub(super) fn new(options: &Options, subscription: &Subscription, format: Format) -> Self {
        let main = format!(
            "clove:{}:{}",
            escape(subscription.name),
            escape(subscription.channel)
        );
        let main = for_exchange(&options.exchange, &main);
        let suffixes = match format {
            Format::One => ["", ":retry", ":suspect", ":dead", ":unreadable"],
            Format::Two => ["", ":retry.2", ":suspect.2", ":dead.2", ":unreadable"],
        };
        Self {
            subscription: *subscription,
            format,
            names: suffixes.map(|suffix| format!("{main}{suffix}")),
        }
    }

    pub(super) fn of(&self, lane: Lane) -> &str {
        &self.names[lane as usize]
    }

    /// The queue that only an exclusive subscription has.
    pub(super) fn lock(&self) -> String {
        format!("{}:lock", self.of(Lane::Main))
    }

    /// Format 2's. The main and the unreadable queue must stay as format 1 declares them.
    pub(super) fn arguments(&self, lane: Lane) -> FieldTable {
        match lane {
            Lane::Main => {
                let mut arguments = self.dead_lettering_to_lane(Lane::Unreadable);
                arguments.insert(DELIVERY_LIMIT.into(), AMQPValue::LongInt(UNREADABLE_AFTER));
                arguments
            }
            Lane::Retry | Lane::Quarantine => self.dead_lettering_to_lane(Lane::Dead),
            Lane::Dead => dead_lettering_to(EXPELLED),
            Lane::Unreadable => quorum(),
        }
    }

    fn dead_lettering_to_lane(&self, lane: Lane) -> FieldTable {
        let mut arguments = dead_lettering_to("");
        let queue = AMQPValue::LongString(self.of(lane).into());
        arguments.insert("x-dead-letter-routing-key".into(), queue);
        arguments
    }
}

pub(super) fn fallback_exchange(exchange: &str) -> String {
    for_exchange(exchange, "clove.fallback")
}

/// The name of both the queue and its fanout exchange.
pub(super) fn unrouted_queue(options: &Options) -> String {
    for_exchange(&options.exchange, "clove.unrouted")
}

pub(super) fn unrouted_arguments() -> FieldTable {
    let mut arguments = quorum();
    arguments.insert(
        "x-max-length".into(),
        AMQPValue::LongLongInt(MAX_UNROUTED_MESSAGES),
    );
    arguments.insert(
        "x-max-length-bytes".into(),
        AMQPValue::LongLongInt(MAX_UNROUTED_BYTES),
    );
    arguments
}

/// Sets a name apart from that of a bus on another exchange.
fn for_exchange(exchange: &str, name: &str) -> String {
    if exchange == DEFAULT_EXCHANGE {
        name.to_owned()
    } else {
        format!("{name}@{}", escape(exchange))
    }
}

pub(super) fn quorum() -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert(
        "x-queue-type".into(),
        AMQPValue::LongString("quorum".into()),
    );
    // From 4.0 the default is 20, and what is over it is dropped. Clove keeps the cap itself.
    arguments.insert(DELIVERY_LIMIT.into(), AMQPValue::LongInt(i32::MAX));
    arguments
}

/// Without the last two, the broker's move to the next queue is not confirmed and can lose the message.
/// The last also makes a length limit refuse new messages, where it would drop old ones.
pub(super) fn dead_lettering_to(exchange: &str) -> FieldTable {
    let mut arguments = quorum();
    for (name, value) in [
        ("x-dead-letter-exchange", exchange),
        ("x-dead-letter-strategy", "at-least-once"),
        ("x-overflow", "reject-publish"),
    ] {
        arguments.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    arguments
}

/// Keeps the separators unambiguous. RabbitMQ also strips line breaks from names.
fn escape(name: &str) -> String {
    let escaped = |c: char| {
        if ":@%".contains(c) || c.is_ascii_control() {
            format!("%{:02X}", u32::from(c))
        } else {
            c.into()
        }
    };
    name.chars().map(escaped).collect()
}

pub(super) fn check(options: &Options, subscription: &Subscription) -> Result<()> {
    let Subscription {
        channel, pattern, ..
    } = *subscription;
    let is_wildcard = |word: &str| word == "*" || word == "#";
    let length = Queues::new(options, subscription, Format::Two)
        .of(Lane::Unreadable)
        .len();
    let problem = if length > MAX_NAME {
        format!(
            "its queue's name would have {length} bytes, and RabbitMQ allows {MAX_NAME}: \
             shorten the channel or the subscription"
        )
    } else if !pattern && channel.split('.').any(is_wildcard) {
        format!(
            "RabbitMQ would read the `*` or `#` in {channel:?} as a wildcard: rename the \
             channel, or write `pattern(..)`"
        )
    } else if pattern
        && channel
            .split('.')
            .any(|word| !is_wildcard(word) && word.contains(['*', '#', '>']))
    {
        format!(
            "the pattern {channel:?} would match nothing: on RabbitMQ a wildcard is a whole word \
             between dots, `*` for one word or `#` for any number, as in \
             `pattern(\"orders.#\")`"
        )
    } else {
        return Ok(());
    };
    Err(BrokerError::invalid(problem).into())
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::text::noise;

    #[test]
    fn distinct_subscriptions_get_distinct_queues() {
        let mut rng = fastrand::Rng::with_seed(18);
        let mut seen = HashMap::new();
        for _ in 0..5000 {
            let mut name =
                || &*(noise(&mut rng, ":@%3A\n", 1..3) + ["", ":retry"][rng.usize(..2)]).leak();
            let owner = (name(), name(), name());
            let options = Options {
                exchange: owner.0.into(),
                declare: true,
                max_deliveries: 1,
                timeout: Default::default(),
            };
            let subscription = Subscription::new(owner.1, owner.2);
            let names = |format| Queues::new(&options, &subscription, format).names;
            for queue in [Format::One, Format::Two].into_iter().flat_map(names) {
                assert_eq!(*seen.entry(queue).or_insert(owner), owner);
            }
        }
    }
}
