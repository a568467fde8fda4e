//! The spans without the `otel` feature: one for each delivery, for logs.

use tracing::Span;

use super::Labels;
use crate::Message;
use crate::outgoing::Outgoing;

pub(crate) fn delivery_span(consumer: &Labels, messages: &[Message], is_batch: bool) -> Span {
    let only = messages.first().filter(|_| !is_batch);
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

pub(crate) fn publish_span(_system: &str, _has_headers: bool, _message: &mut Outgoing) -> Span {
    Span::none()
}

pub(crate) fn mark_failed(_kind: &'static str) {}
