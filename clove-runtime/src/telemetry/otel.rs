//! The spans with the `otel` feature: OpenTelemetry's messaging conventions, and W3C context in headers.

use opentelemetry::Context;
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::Labels;
use crate::outgoing::Outgoing;
use crate::{Headers, Message};

pub(crate) fn delivery_span(consumer: &Labels, messages: &[Message], is_batch: bool) -> Span {
    let only = messages.first().filter(|_| !is_batch);
    let subscription = consumer.subscription;
    let span = tracing::info_span!(
        "delivery",
        consumer = consumer.name,
        bus = consumer.bus,
        attempt = only.map(Message::attempt),
        otel.name = format!("process {}", subscription.channel),
        otel.kind = "consumer",
        messaging.system = consumer.system,
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = only
            .map(Message::channel)
            .or(Some(subscription.channel).filter(|_| !subscription.pattern)),
        messaging.destination.template = subscription.pattern.then_some(subscription.channel),
        messaging.consumer.group.name = subscription.name,
        messaging.message.id = only.and_then(Message::id),
        messaging.batch.message_count = is_batch.then_some(messages.len() as i64),
    );
    if !span.is_disabled() {
        for context in messages
            .iter()
            .filter_map(|message| extract(message.headers()))
        {
            match only {
                Some(_) => drop(span.set_parent(context)),
                None => span.add_link(context.span().span_context().clone()),
            }
        }
    }
    span
}

/// Also puts the span's context in the message, if the bus has headers. A context that the message has
/// already, as from an outbox, is the span's parent.
pub(crate) fn publish_span(system: &str, has_headers: bool, message: &mut Outgoing) -> Span {
    let span = tracing::info_span!(
        "publish",
        otel.name = format!("send {}", message.channel()),
        otel.kind = "producer",
        messaging.system = system,
        messaging.operation.name = "send",
        "messaging.operation.type" = "send",
        messaging.destination.name = message.channel(),
        messaging.message.id = message.id(),
    );
    if !span.is_disabled() && has_headers {
        match extract(message.headers()) {
            Some(context) => drop(span.set_parent(context)),
            None => TraceContextPropagator::new()
                .inject_context(&span.context(), &mut Writer(&mut message.extras().headers)),
        }
    }
    span
}

pub(crate) fn mark_failed(kind: &'static str) {
    let span = Span::current();
    span.set_attribute("error.type", kind);
    span.set_status(Status::error(kind));
}

fn extract(headers: &Headers) -> Option<Context> {
    let context =
        TraceContextPropagator::new().extract_with_context(&Context::new(), &Reader(headers));
    context.has_active_span().then_some(context)
}

struct Reader<'a>(&'a Headers);

impl Extractor for Reader<'_> {
    fn get(&self, wanted: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
            .map(|(_, value)| value.as_str())
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }
}

struct Writer<'a>(&'a mut Headers);

impl Injector for Writer<'_> {
    fn set(&mut self, name: &str, value: String) {
        if !value.is_empty() {
            self.0.insert(name.to_owned(), value);
        }
    }
}
