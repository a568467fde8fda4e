//! Turns payloads into bodies, and bodies into payloads or into the reason why not.

mod json;
#[cfg(feature = "msgpack")]
mod msgpack;
mod numbers;
mod shape;
pub(crate) mod validate;

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
#[cfg(feature = "msgpack")]
pub use msgpack::MsgPack;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result, reject};

const DEFAULT_MAX_PAYLOAD: usize = 8 * 1024 * 1024;

type EncodeValue = dyn Fn(&Value) -> Result<Vec<u8>> + Send + Sync;
type DecodeValue = dyn Fn(&[u8]) -> Result<Value> + Send + Sync;

/// How one bus encodes payloads, and how large they may be.
#[derive(Clone)]
pub struct Format {
    pub(crate) max_payload: usize,
    /// `None` is JSON, which goes straight to and from the payload's type.
    pub(crate) codec: Option<(Arc<EncodeValue>, Arc<DecodeValue>)>,
}

impl Default for Format {
    fn default() -> Self {
        Self {
            max_payload: DEFAULT_MAX_PAYLOAD,
            codec: None,
        }
    }
}

impl Format {
    pub(crate) fn encode<T: Encode + ?Sized>(&self, payload: &T) -> Result<Bytes, String> {
        let body = payload
            .encode(self)
            .map_err(|error| format!("the payload failed to encode: {error}"))?;
        self.check_size(body.len()).map(|()| body)
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        self.check_size(body.len()).map_err(undecodable)?;
        match &self.codec {
            None => json::decode(body),
            Some((_, decode)) => {
                let value = decode(body).map_err(undecodable)?;
                // As text, it gets the same second chance and the same reasons as JSON.
                T::deserialize(&value).or_else(|_| json::decode(value.to_string().as_bytes()))
            }
        }
    }

    /// The body for a person or a test to look at: `Null` if it does not decode, and with integers
    /// over 64 bits as strings, so that they keep their digits.
    pub(crate) fn view(&self, body: &[u8]) -> Value {
        let Ok(value) = self.decode(body) else {
            return Value::Null;
        };
        match str::from_utf8(body).map(numbers::large_as_strings) {
            Ok(Cow::Owned(exact)) if self.codec.is_none() => {
                json::decode(exact.as_bytes()).unwrap_or(value)
            }
            _ => value,
        }
    }

    pub(crate) fn check_size(&self, size: usize) -> Result<(), String> {
        if size <= self.max_payload {
            return Ok(());
        }
        let limit = self.max_payload;
        Err(format!(
            "the payload is too large: {size} bytes, over the bus's `max_payload` limit of {limit}"
        ))
    }
}

fn undecodable(cause: impl std::fmt::Display) -> Error {
    reject(format_args!("Payload failed to decode: {cause}"))
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    reject(format_args!("Payload failed validation: {cause}"))
}

/// As a handler's payload type, the body exactly as it arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Raw(pub Bytes);

impl std::ops::Deref for Raw {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A type that can be published.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be published",
    label = "the payload",
    note = "add `#[derive(serde::Serialize)]` to it, or use `publish_raw` for bytes"
)]
pub trait Encode {
    /// The message's body.
    fn encode(&self, format: &Format) -> Result<Bytes>;

    /// The body's media type, if it is known.
    fn content_type(format: &Format) -> Option<&'static str>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Encode for T {
    fn encode(&self, format: &Format) -> Result<Bytes> {
        Ok(match &format.codec {
            None => json::encode(self)?,
            Some((encode, _)) => encode(&serde_json::to_value(self)?)?.into(),
        })
    }

    fn content_type(format: &Format) -> Option<&'static str> {
        format.codec.is_none().then_some("application/json")
    }
}

/// A type that a handler can take as its first parameter.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be decoded from a message",
    label = "the payload",
    note = "add `#[derive(serde::Deserialize)]` to it, or take `clove_runtime::Raw` for the bytes"
)]
pub trait Payload: Sized {
    /// Fails with the rejection that the message gets.
    fn decode(format: &Format, body: &Bytes) -> Result<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: DeserializeOwned> Payload for T {
    fn decode(format: &Format, body: &Bytes) -> Result<Self> {
        format.decode(body)
    }
}

impl Payload for Raw {
    fn decode(format: &Format, body: &Bytes) -> Result<Self> {
        format.check_size(body.len()).map_err(undecodable)?;
        Ok(Self(body.clone()))
    }
}
