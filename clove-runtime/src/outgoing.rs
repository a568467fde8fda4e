//! A message on its way to a broker.

use std::time::Duration;

use bytes::Bytes;
use smol_str::SmolStr;

use crate::Headers;
use crate::message::no_headers;

/// What a bus publishes. Clove has encoded it and checked its size.
#[derive(Clone, Debug)]
pub struct Outgoing {
    channel: SmolStr,
    body: Bytes,
    pub(crate) content_type: Option<&'static str>,
    /// Boxed, which keeps a plain message cheap to move.
    extras: Option<Box<Extras>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Extras {
    pub(crate) id: Option<SmolStr>,
    pub(crate) key: Option<SmolStr>,
    pub(crate) headers: Headers,
    pub(crate) delay: Option<Duration>,
}

impl Outgoing {
    /// A message with no id, key or headers.
    pub fn new(channel: &str, body: impl Into<Bytes>) -> Self {
        Self {
            channel: channel.into(),
            body: body.into(),
            content_type: None,
            extras: None,
        }
    }

    /// The channel, which is never a pattern.
    pub fn channel(&self) -> &str {
        &self.channel
    }

    /// The encoded payload.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Takes the body out, and leaves an empty one. Cheaper than a clone.
    pub fn take_body(&mut self) -> Bytes {
        std::mem::take(&mut self.body)
    }

    /// The body's media type, if Clove encoded it and knows.
    pub fn content_type(&self) -> Option<&'static str> {
        self.content_type
    }

    /// The producer's id.
    pub fn id(&self) -> Option<&str> {
        self.extras.as_ref()?.id.as_deref()
    }

    /// The partition key.
    pub fn key(&self) -> Option<&str> {
        self.extras.as_ref()?.key.as_deref()
    }

    /// The producer's headers. A bus that cannot carry them must refuse the message.
    pub fn headers(&self) -> &Headers {
        self.extras
            .as_ref()
            .map_or_else(|| no_headers(), |extras| &extras.headers)
    }

    /// How long after the broker has stored it the message is due: above zero, and up to a year. Only
    /// on a bus whose features have delays. The adapter either keeps the message from its sources
    /// until then, or stores the delay with it and has each source's inbox postpone it.
    pub fn delay(&self) -> Option<Duration> {
        self.extras.as_ref()?.delay
    }

    /// The bytes in the channel, id, key and headers.
    pub fn metadata_len(&self) -> usize {
        let headers: usize = self
            .headers()
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        headers
            + self.channel.len()
            + self.id().map_or(0, str::len)
            + self.key().map_or(0, str::len)
    }

    pub(crate) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }
}
