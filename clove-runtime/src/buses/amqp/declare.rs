//! Creates exchanges and queues, or checks that they exist.

use lapin::options::{
    ExchangeBindOptions, ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};

use super::link::Link;
use super::topology::{LANES, Lane, Queues};
use super::{Shared, delay, unrouted};
use crate::adapter::Subscription;
use crate::{Error, Result};

/// Without `create`, it only fails on what is missing. RabbitMQ cannot be asked about a binding.
pub(super) struct Declarer<'a> {
    link: &'a Link,
    channel: Channel,
    create: bool,
}

impl<'a> Declarer<'a> {
    pub(super) async fn open(link: &'a Link, create: bool) -> Result<Self> {
        Ok(Self { link, channel: link.channel().await?, create })
    }

    pub(super) async fn exchange(
        &self,
        name: &str,
        kind: ExchangeKind,
        alternate: Option<&str>,
    ) -> Result<()> {
        let options =
            ExchangeDeclareOptions { durable: true, passive: !self.create, ..Default::default() };
        let mut arguments = FieldTable::default();
        if let Some(alternate) = alternate {
            arguments.insert("alternate-exchange".into(), AMQPValue::LongString(alternate.into()));
        }
        let declaring = self.channel.exchange_declare(name.into(), kind, options, arguments);
        self.link.ask(declaring).await.map_err(|error| explain("exchange", name, &error))
    }

    pub(super) async fn queue(&self, name: &str, arguments: FieldTable) -> Result<()> {
        let options =
            QueueDeclareOptions { durable: true, passive: !self.create, ..Default::default() };
        let declared = self.link.ask(self.channel.queue_declare(name.into(), options, arguments));
        declared.await.map(drop).map_err(|error| explain("queue", name, &error))
    }

    pub(super) async fn bind(&self, queue: &str, exchange: &str, key: &str) -> Result<()> {
        if !self.create {
            return Ok(());
        }
        let binding = self.channel.queue_bind(
            queue.into(),
            exchange.into(),
            key.into(),
            QueueBindOptions::default(),
            FieldTable::default(),
        );
        self.link.ask(binding).await
    }

    pub(super) async fn bind_exchange(&self, to: &str, from: &str, key: &str) -> Result<()> {
        if !self.create {
            return Ok(());
        }
        let binding = self.channel.exchange_bind(
            to.into(),
            from.into(),
            key.into(),
            ExchangeBindOptions::default(),
            FieldTable::default(),
        );
        self.link.ask(binding).await
    }
}

/// How many messages wait in the queue. If it is missing, the broker closes the channel.
pub(super) async fn length(channel: &Channel, queue: &str) -> Result<u32> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let found = channel.queue_declare(queue.into(), passive, FieldTable::default()).await;
    Ok(found
        .map_err(|error| format!("the queue {queue:?} cannot be used: {error}"))?
        .message_count())
}

/// `None` if the queue does not exist.
pub(super) async fn length_if_present(link: &Link, queue: &str) -> Result<Option<u32>> {
    if_present(link.ask(length(&link.channel().await?, queue)).await)
}

/// If it is missing, the broker closes the channel.
pub(super) async fn find_exchange(channel: &Channel, name: &str) -> lapin::Result<()> {
    let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
    channel.exchange_declare(name.into(), ExchangeKind::Topic, passive, FieldTable::default()).await
}

async fn has_exchange(link: &Link, name: &str) -> Result<bool> {
    let found = link.ask(find_exchange(&link.channel().await?, name)).await;
    Ok(if_present(found)?.is_some())
}

pub(super) fn is_missing(error: &Error) -> bool {
    error.to_string().contains("NOT_FOUND - no ")
}

pub(super) fn if_present<T>(found: Result<T>) -> Result<Option<T>> {
    match found {
        Err(error) if is_missing(&error) => Ok(None),
        found => found.map(Some),
    }
}

fn explain(kind: &str, name: &str, error: &Error) -> Error {
    let cause = error.to_string();
    let fix = if cause.contains("inequivalent") {
        ". Delete it, or use it as it is with `declare(false)`"
    } else if cause.contains("queue limit") {
        ". Clove needs 5 queues for each subscription, and 30 more: raise the limit"
    } else if is_missing(error) {
        ". Create it, or let Clove do so with `declare(true)`"
    } else {
        ""
    };
    format!("the {kind} {name:?} cannot be used: {cause}{fix}").into()
}

impl Shared {
    /// A topic exchange that exists is used as it is, whatever its arguments.
    pub(super) async fn declare_exchange(&self, link: &Link) -> Result<()> {
        let name = &self.options.exchange;
        // The broker owns the `amq.` exchanges.
        let create = self.options.declare && !name.starts_with("amq.");
        let existed = create && has_exchange(link, name).await?;
        let fallback = unrouted::fallback_exchange(&self.options);
        let was_deleted = create && !existed && has_exchange(link, &fallback).await?;

        let declarer = Declarer::open(link, create).await?;
        match declarer.exchange(name, ExchangeKind::Topic, None).await {
            Err(error) if existed && !error.to_string().contains("arg 'type'") => Ok(()),
            // This restores the bindings of every subscription, also of those that are not running.
            Ok(()) if was_deleted => declarer.bind_exchange(&fallback, name, "#").await,
            declared => declared,
        }
    }

    pub(super) async fn declare_delays(&self) -> Result<()> {
        let declare = || delay::declare(&self.consuming, self.options.declare);
        self.must_declare_delays.run_if_set(declare).await
    }

    pub(super) async fn declare_fallback(&self, link: &Link) -> Result<()> {
        self.must_declare_fallback.run_if_set(|| unrouted::declare(link, &self.options)).await
    }

    pub(super) async fn declare_queues(&self, queues: &Queues) -> Result<()> {
        let declarer = Declarer::open(&self.consuming, self.options.declare).await?;
        for lane in LANES {
            declarer.queue(queues.of(lane), queues.arguments(lane)).await?;
        }
        Ok(())
    }

    /// From here on, what is published to the subscription's channel reaches it.
    pub(super) async fn bind(&self, subscription: &Subscription, queues: &Queues) -> Result<()> {
        let declarer = Declarer::open(&self.consuming, self.options.declare).await?;
        for exchange in [&unrouted::fallback_exchange(&self.options), &self.options.exchange] {
            declarer.bind(queues.of(Lane::Main), exchange, subscription.channel).await?;
        }
        Ok(())
    }
}
