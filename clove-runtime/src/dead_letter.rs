//! A message that was given up on.

use std::time::SystemTime;

use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use crate::{Headers, Message};

/// A rejected message, with the reason.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DeadLetter {
    /// Names this letter on its bus. A message that two subscriptions reject is two letters.
    pub id: String,
    /// The bus's name.
    pub bus: String,
    /// The display name of the consumer that rejected it.
    pub consumer: String,
    /// The channel that it was published to.
    pub channel: String,
    /// The subscription that rejected it.
    pub subscription: String,
    /// Why.
    pub reason: String,
    /// Failed runs of the handler, or deliveries if none of them ended.
    pub failures: u32,
    /// When it was rejected. Serialized as RFC 3339.
    #[serde(serialize_with = "crate::text::rfc3339")]
    pub dead_at: SystemTime,
    /// What [`Message::id`] gave.
    pub message_id: Option<String>,
    /// The partition key.
    pub key: Option<String>,
    /// The producer's headers.
    pub headers: Headers,
    /// The decoded body, or `Null` if it does not decode. An integer over 64 bits is a string here.
    pub payload: Value,
    /// The body as it was sent.
    #[serde(skip)]
    pub body: Bytes,
}

impl DeadLetter {
    /// For adapters. Clove fills in the bus, the consumer and the payload.
    pub fn new(
        id: String,
        message: &Message,
        reason: &str,
        failures: u32,
        dead_at: SystemTime,
    ) -> Self {
        Self {
            id,
            bus: String::new(),
            consumer: String::new(),
            channel: message.channel().to_owned(),
            subscription: message.subscription().to_owned(),
            reason: reason.to_owned(),
            failures,
            dead_at,
            message_id: message.id().map(str::to_owned),
            key: message.key().map(str::to_owned),
            headers: message.headers().clone(),
            payload: Value::Null,
            body: message.body().clone(),
        }
    }
}
