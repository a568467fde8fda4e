//! The stored format: how a message becomes AMQP properties, and back.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::sender::Publish;
use crate::adapter::{Outgoing, Subscription};
use crate::buses::shared::envelope;
use crate::{Headers, Message};

/// How often a message was returned to the quarantine before that was sorted.
pub(super) const RETURNS_HEADER: &str = "x-clove-returns";

const PERSISTENT: u8 = 2;
/// All of a message's properties must fit one frame, of 128 KiB by default.
const MAX_HEADER_BYTES: usize = 120 * 1024;

/// Headers that steer RabbitMQ, or that it writes. On a copy they would send it astray or drop it.
fn is_the_brokers(name: &str) -> bool {
    matches!(
        name,
        "CC" | "BCC" | "x-death" | "x-delivery-count" | "x-acquired-count"
    ) || ["x-first-death-", "x-last-death-"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

pub(super) fn outgoing(exchange: &str, message: &Outgoing) -> Result<Publish, String> {
    let short = |what, text: &str| {
        ShortString::try_new(text)
            .map_err(|_| format!("RabbitMQ allows 255 bytes in {what}, not {}", text.len()))
    };
    let now = SystemTime::now();
    let mut table = FieldTable::default();
    for (name, value) in message.headers() {
        if is_the_brokers(name) {
            return Err(format!(
                "the header {name:?} has a meaning of its own on RabbitMQ: choose another name"
            ));
        }
        table.insert(short("a header's name", name)?, text(value));
    }
    table.insert(envelope::TIMESTAMP.into(), text(&envelope::write_time(now)));
    if let Some(key) = message.key() {
        table.insert(envelope::KEY.into(), text(key));
    }
    // The broker gives no ids, and idempotent handlers need one.
    let id = message.id().map_or_else(
        || Ok(format!("{:032x}", fastrand::u128(..)).into()),
        |id| short("an id", id),
    )?;
    let seconds = now
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs();
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_message_id(id)
        .with_timestamp(seconds);
    if let Some(content_type) = message.content_type() {
        properties = properties.with_content_type(short("a content type", content_type)?);
    }
    Ok(Publish {
        exchange: short("an exchange's name", exchange)?,
        key: short("a channel's name", message.channel())?,
        body: message.body().clone(),
        properties: properties.with_headers(table),
        mandatory: true,
    })
}

/// The message as the broker describes it, and its headers, reserved ones included.
pub(super) fn incoming(
    subscription: &Subscription,
    key: &str,
    body: impl Into<Bytes>,
    properties: &BasicProperties,
) -> (Message, Headers) {
    let time = properties
        .timestamp()
        .and_then(|seconds| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
    let id = properties.message_id().as_ref().map(ShortString::as_str);
    let message = Message::new(subscription, body)
        .with_channel(key)
        .with_id(id)
        .with_timestamp(time);
    (message, headers(properties))
}

/// All but the broker's own.
pub(super) fn headers(properties: &BasicProperties) -> Headers {
    let fields = properties.headers().iter().flat_map(FieldTable::inner);
    fields
        .filter(|(name, _)| !is_the_brokers(name.as_str()))
        .filter_map(|(name, value)| Some((name.to_string(), as_text(value)?)))
        .collect()
}

/// Why the broker last moved the message out of a queue, in its own word, such as `expired`.
pub(super) fn death_reason(properties: &BasicProperties) -> Option<String> {
    Some(last_death(properties)?.get("reason")?.as_str()?.to_owned())
}

/// The routing key that the message had before that move.
pub(super) fn former_routing_key(properties: &BasicProperties) -> Option<String> {
    Some(
        last_death(properties)?
            .get("routing-keys")?
            .get(0)?
            .as_str()?
            .to_owned(),
    )
}

fn last_death(properties: &BasicProperties) -> Option<serde_json::Value> {
    as_json(properties.headers().as_ref()?.inner().get("x-death")?)
        .get(0)
        .cloned()
}

/// Which delivery this is, from 1. Only a quorum queue counts beyond 2.
pub(super) fn delivery_count(redelivered: bool, properties: &BasicProperties) -> u32 {
    let mut returns = 0;
    if redelivered {
        let counted = number(properties, "x-delivery-count");
        returns = counted
            .or_else(|| number(properties, "x-acquired-count"))
            .unwrap_or(1);
    }
    let earlier: u32 = number(properties, RETURNS_HEADER).unwrap_or(0);
    earlier.saturating_add(returns).saturating_add(1)
}

pub(super) fn number<T: FromStr>(properties: &BasicProperties, header: &str) -> Option<T> {
    as_text(properties.headers().as_ref()?.inner().get(header)?)?
        .parse()
        .ok()
}

/// The original's properties with `headers`. A header that is unchanged keeps its type and its bytes.
pub(super) fn copy(original: &BasicProperties, mut headers: Headers) -> BasicProperties {
    let unchanged = |name: &str, value: &str| {
        original
            .headers()
            .as_ref()?
            .inner()
            .get(name)
            .filter(|old| as_text(old).as_deref() == Some(value))
    };
    envelope::shrink(&mut headers, MAX_HEADER_BYTES, |name, value| {
        16 + name.len() + value.len()
    });
    let mut table = FieldTable::default();
    for (name, value) in &headers {
        table.insert(
            ShortString::truncated(name),
            unchanged(name, value)
                .cloned()
                .unwrap_or_else(|| text(value)),
        );
    }
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_headers(table);
    // Not `expiration`, which would drop the copy, nor `user_id`, which the broker checks against ours.
    macro_rules! keep {
        ($($get:ident $set:ident,)*) => {$(
            if let Some(value) = original.$get().as_ref().map(ToOwned::to_owned) {
                properties = properties.$set(value);
            }
        )*};
    }
    keep! {
        content_type with_content_type,
        content_encoding with_content_encoding,
        correlation_id with_correlation_id,
        reply_to with_reply_to,
        message_id with_message_id,
        timestamp with_timestamp,
        kind with_type,
        app_id with_app_id,
    }
    properties
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

fn as_text(value: &AMQPValue) -> Option<String> {
    match as_json(value) {
        serde_json::Value::Null => None,
        serde_json::Value::String(text) => Some(text),
        other => Some(other.to_string()),
    }
}

fn as_json(value: &AMQPValue) -> serde_json::Value {
    match value {
        AMQPValue::LongString(bytes) => String::from_utf8_lossy(bytes.as_bytes()).into(),
        AMQPValue::ByteArray(bytes) => String::from_utf8_lossy(bytes.as_slice()).into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(as_json).collect(),
        AMQPValue::FieldTable(table) => table
            .inner()
            .iter()
            .map(|(name, value)| (name.to_string(), as_json(value)))
            .collect(),
        // The rest serialize as `{"<type>": value}`.
        scalar => match serde_json::to_value(scalar) {
            Ok(serde_json::Value::Object(tagged)) => {
                tagged.into_values().next().unwrap_or_default()
            }
            _ => serde_json::Value::Null,
        },
    }
}
