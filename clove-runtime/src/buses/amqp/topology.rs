//! The names of a subscription's queues, and their declaration.

use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};

use super::builder::{DEFAULT_EXCHANGE, Options};
use super::{Shared, delay};
use crate::Result;
use crate::adapter::Subscription;

const MAX_NAME: usize = 255;
const DELIVERY_LIMIT: &str = "x-delivery-limit";
/// `lapin` drops its connection on a property that is not UTF-8, so Clove never sees such a message. After
/// this many deliveries the broker moves it aside. Any other has become a suspect long before.
const UNREADABLE_AFTER: i32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lane {
    /// Bound to the exchange.
    Main,
    /// Due retries and redriven letters.
    Retry,
    /// Messages that may have killed a process.
    Suspect,
    Dead,
}

const LANES: [Lane; 4] = [Lane::Main, Lane::Retry, Lane::Suspect, Lane::Dead];

pub(super) struct Queues([String; 4]);

impl Queues {
    pub(super) fn new(options: &Options, subscription: &Subscription) -> Self {
        let mut main =
            format!("clove:{}:{}", escape(subscription.name), escape(subscription.channel));
        if options.exchange != DEFAULT_EXCHANGE {
            main = format!("{main}@{}", escape(&options.exchange));
        }
        Self(["", ":retry", ":suspect", ":dead"].map(|suffix| format!("{main}{suffix}")))
    }

    /// The longest of the names.
    fn unreadable(&self) -> String {
        format!("{}:unreadable", self.of(Lane::Main))
    }

    fn declarations(&self) -> impl Iterator<Item = (String, FieldTable)> {
        let lanes = LANES.map(|lane| (self.of(lane).to_owned(), self.arguments(lane)));
        [(self.unreadable(), FieldTable::default())].into_iter().chain(lanes)
    }

    fn arguments(&self, lane: Lane) -> FieldTable {
        if lane != Lane::Main {
            return FieldTable::default();
        }
        let mut arguments = dead_lettering_to("");
        arguments.insert(
            "x-dead-letter-routing-key".into(),
            AMQPValue::LongString(self.unreadable().into()),
        );
        arguments.insert(DELIVERY_LIMIT.into(), AMQPValue::LongInt(UNREADABLE_AFTER));
        arguments
    }

    pub(super) fn of(&self, lane: Lane) -> &str {
        &self.0[lane as usize]
    }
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
    let Subscription { channel, pattern, .. } = *subscription;
    let is_wildcard = |word: &str| word == "*" || word == "#";
    let length = Queues::new(options, subscription).unreadable().len();
    let problem = if length > MAX_NAME {
        format!(
            "its queue's name would have {length} bytes, and RabbitMQ allows {MAX_NAME}: shorten the channel or the subscription"
        )
    } else if !pattern && channel.split('.').any(is_wildcard) {
        format!(
            "RabbitMQ would read the `*` or `#` in {channel:?} as a wildcard: rename the channel, or write `pattern(..)`"
        )
    } else if pattern
        && channel.split('.').any(|word| !is_wildcard(word) && word.contains(['*', '#', '>']))
    {
        format!(
            "the pattern {channel:?} would match nothing: on RabbitMQ a wildcard is a whole word between dots, `*` for \
             one word or `#` for any number, as in `pattern(\"orders.#\")`"
        )
    } else {
        return Ok(());
    };
    Err(problem.into())
}

pub(super) async fn declare_exchange(channel: &Channel, options: &Options) -> Result<()> {
    let name = &options.exchange;
    // The broker owns the `amq.` exchanges.
    let declared =
        topic_exchange(channel, name, options.declare && !name.starts_with("amq.")).await;
    Ok(declared.map_err(|error| explain("exchange", name, &error))?)
}

pub(super) async fn topic_exchange(
    channel: &Channel,
    name: &str,
    declare: bool,
) -> lapin::Result<()> {
    let options = ExchangeDeclareOptions { durable: true, passive: !declare, ..Default::default() };
    channel.exchange_declare(name.into(), ExchangeKind::Topic, options, FieldTable::default()).await
}

/// Without the last two, the broker's move to the next queue is not confirmed and can lose the message.
pub(super) fn dead_lettering_to(exchange: &str) -> FieldTable {
    let mut arguments = FieldTable::default();
    for (name, value) in [
        ("x-dead-letter-exchange", exchange),
        ("x-dead-letter-strategy", "at-least-once"),
        ("x-overflow", "reject-publish"),
    ] {
        arguments.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    arguments
}

/// Returns how many messages wait in it.
pub(super) async fn quorum_queue(
    channel: &Channel,
    name: &str,
    declare: Option<FieldTable>,
) -> Result<u32> {
    let options =
        QueueDeclareOptions { durable: true, passive: declare.is_none(), ..Default::default() };
    let mut arguments = declare.unwrap_or_default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    // From 4.0 the default is 20, and what is over it is dropped. Clove keeps the cap itself.
    if !arguments.contains_key(DELIVERY_LIMIT) {
        arguments.insert(DELIVERY_LIMIT.into(), AMQPValue::LongInt(i32::MAX));
    }
    let queue = channel.queue_declare(name.into(), options, arguments).await;
    Ok(queue.map_err(|error| explain("queue", name, &error))?.message_count())
}

pub(super) async fn bind(
    channel: &Channel,
    queue: &str,
    exchange: &str,
    key: &str,
) -> lapin::Result<()> {
    channel
        .queue_bind(
            queue.into(),
            exchange.into(),
            key.into(),
            QueueBindOptions::default(),
            FieldTable::default(),
        )
        .await
}

pub(super) fn explain(kind: &str, name: &str, error: &lapin::Error) -> String {
    let fix = match error.to_string() {
        text if text.contains("PRECONDITION") => {
            ". Delete it, or use it as it is with `declare(false)`"
        }
        text if text.contains("NOT_FOUND") => {
            ". Create it, or let Clove do so with `declare(true)`"
        }
        _ => "",
    };
    format!("the {kind} {name:?} cannot be used: {error}{fix}")
}

impl Shared {
    /// Creates whatever the subscription needs or, with `declare(false)`, checks that it is there.
    pub(super) async fn declare(&self, subscription: &Subscription, queues: &Queues) -> Result<()> {
        let (link, declare) = (&self.consuming, self.options.declare);
        self.delays.get(|| delay::declare(link, declare)).await?;
        let channel = link.channel().await?;
        link.ask(declare_exchange(&channel, &self.options)).await?;
        for (name, arguments) in queues.declarations() {
            link.ask(quorum_queue(&channel, &name, declare.then_some(arguments))).await?;
        }
        if declare {
            let retry = queues.of(Lane::Retry);
            link.ask(bind(&channel, retry, delay::EXIT, &format!("#.{}", delay::address(retry))))
                .await?;
            link.ask(bind(
                &channel,
                queues.of(Lane::Main),
                &self.options.exchange,
                subscription.channel,
            ))
            .await?;
        }
        self.must_unpark.set();
        Ok(())
    }

    /// Only a declaration compares a queue's arguments. On a queue that exists, it changes nothing.
    pub(super) async fn inspect(&self, subscription: &Subscription) -> Result<()> {
        let (link, queues) = (&self.consuming, Queues::new(&self.options, subscription));
        if !self.options.declare {
            return self.declare(subscription, &queues).await;
        }
        for (name, arguments) in queues.declarations() {
            if super::admin::length(link, &name).await?.is_some() {
                link.ask(quorum_queue(&link.channel().await?, &name, Some(arguments))).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::text::noise;

    #[test]
    fn distinct_subscriptions_get_distinct_queues() {
        let (mut rng, mut seen) = (fastrand::Rng::with_seed(18), HashMap::new());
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
            for queue in Queues::new(&options, &Subscription::new(owner.1, owner.2)).0 {
                assert_eq!(*seen.entry(queue).or_insert(owner), owner);
            }
        }
    }
}
