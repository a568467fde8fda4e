//! MessagePack payloads.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Encode, Format, Payload, undecodable};
use crate::Result;

/// `rmp_serde` recurses, so its own limit of 1,024 levels can overflow a worker's stack.
const MAX_DEPTH: usize = 128;

/// A payload in MessagePack, with named fields. It goes straight to and from `T`, so binary fields
/// and integers of any width are exact.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MsgPack<T>(pub T);

impl<T: Serialize> Encode for MsgPack<T> {
    fn encode(&self, _: &Format) -> Result<Bytes> {
        Ok(rmp_serde::to_vec_named(&self.0)?.into())
    }

    fn content_type(_: &Format) -> Option<&'static str> {
        Some("application/vnd.msgpack")
    }
}

impl<T: DeserializeOwned> Payload for MsgPack<T> {
    fn decode(format: &Format, body: &Bytes) -> Result<Self> {
        format.check_size(body.len()).map_err(undecodable)?;
        let mut deserializer = rmp_serde::Deserializer::from_read_ref(body);
        deserializer.set_max_depth(MAX_DEPTH);
        serde_path_to_error::deserialize(&mut deserializer)
            .map(Self)
            .map_err(|error| {
                let cause = super::shape::without_value(&error.inner().to_string(), None);
                undecodable(format_args!(
                    "not the expected MessagePack at {}: {cause}",
                    error.path()
                ))
            })
    }
}
