//! Creates exchanges and queues, or checks that they exist.

use lapin::options::{
    ExchangeBindOptions, ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};

use super::error::{Refusal, with_fix};
use super::link::Link;
use crate::{Error, Result};

/// Without `create`, it only fails on what is missing. RabbitMQ cannot be asked about a binding.
pub(super) struct Declarer<'a> {
    link: &'a Link,
    channel: Channel,
    create: bool,
}

impl<'a> Declarer<'a> {
    pub(super) async fn open(link: &'a Link, create: bool) -> Result<Self> {
        Ok(Self {
            link,
            channel: link.channel().await?,
            create,
        })
    }

    pub(super) async fn exchange(
        &self,
        name: &str,
        kind: ExchangeKind,
        alternate: Option<&str>,
    ) -> Result<()> {
        let options = ExchangeDeclareOptions {
            durable: true,
            passive: !self.create,
            ..Default::default()
        };
        let mut arguments = FieldTable::default();
        if let Some(alternate) = alternate {
            arguments.insert(
                "alternate-exchange".into(),
                AMQPValue::LongString(alternate.into()),
            );
        }
        let declaring = self
            .channel
            .exchange_declare(name.into(), kind, options, arguments);
        self.link
            .request(declaring)
            .await
            .map_err(|error| explain("exchange", name, error))
    }

    pub(super) async fn delete_exchange(&self, name: &str) -> Result<()> {
        self.link
            .request(
                self.channel
                    .exchange_delete(name.into(), Default::default()),
            )
            .await
    }

    pub(super) async fn queue(&self, name: &str, arguments: FieldTable) -> Result<()> {
        let options = QueueDeclareOptions {
            durable: true,
            passive: !self.create,
            ..Default::default()
        };
        let declared =
            self.link
                .request(self.channel.queue_declare(name.into(), options, arguments));
        declared
            .await
            .map(drop)
            .map_err(|error| explain("queue", name, error))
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
        self.link.request(binding).await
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
        self.link.request(binding).await
    }
}

fn explain(kind: &str, name: &str, error: Error) -> Error {
    let error = error.context(format!("the {kind} {name:?} cannot be used"));
    let fix = match Refusal::of(&error) {
        Some(Refusal::PreconditionFailed | Refusal::WrongExchangeType) => {
            "Delete it, or use it as it is with `declare(false)`"
        }
        Some(Refusal::LimitReached) => {
            "Clove needs 5 queues for each subscription, and 30 more: raise the limit"
        }
        Some(Refusal::Missing) => "Create it, or let Clove do so with `declare(true)`",
        _ => return error,
    };
    with_fix(error, fix)
}
