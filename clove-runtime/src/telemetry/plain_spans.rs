//! The spans without the `otel` feature: one for each delivery, for logs.

use tracing::Span;

use crate::adapter::Outgoing;
use crate::delivery::Consumer;
use crate::{BoxBus, Message};

pub(crate) fn delivery_span(consumer: &Consumer, messages: &[Message]) -> Span {
    let only = if let [only] = messages { Some(only) } else { None };
    tracing::info_span!(
        "delivery",
        consumer = consumer.name,
        bus = consumer.bus,
        channel = only.map_or(consumer.subscription.channel, Message::channel),
        subscription = consumer.subscription.name,
        id = only.and_then(Message::id),
        attempt = only.map(Message::attempt),
    )
}

pub(crate) fn publish_span(_bus: &BoxBus, _message: &mut Outgoing) -> Span {
    Span::none()
}

pub(crate) fn mark_failed(_kind: &'static str) {}
