//! Writes copies, and reads stored messages by their sequence.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::api::{Fault, reason};
use super::names::{BODY_ROOT, BODY_STREAM};
use super::{Shared, wire};
use crate::{Headers, Result};

pub(super) struct Stored {
    pub(super) subject: String,
    pub(super) sequence: u64,
    /// RFC 3339.
    pub(super) time: String,
    pub(super) header_block: Vec<u8>,
    pub(super) body: Bytes,
}

/// A message's body, and where it is kept if it is kept apart.
#[derive(Clone)]
pub(super) struct Body {
    pub(super) bytes: Bytes,
    pub(super) kept_at: Option<u64>,
}

impl Shared {
    /// A body that filled the server's `max_payload` leaves no room for a copy's headers. It is then kept
    /// as a message of its own, and the copy points to it.
    pub(super) async fn write_copy(
        &self,
        subject: &str,
        mut headers: Headers,
        body: Body,
        unique: &str,
    ) -> Result<()> {
        let store = |headers, bytes| self.store_once(subject, headers, bytes, unique);
        let kept_at = match body.kept_at {
            Some(sequence) => sequence,
            None => match store(headers.clone(), body.bytes.clone()).await {
                Err(Fault::TooLarge(_)) => {
                    self.api
                        .store(
                            &format!("{BODY_ROOT}.kept"),
                            None,
                            body.bytes.clone(),
                            self.api.deadline(),
                        )
                        .await?
                }
                stored => return Ok(stored.map(drop)?),
            },
        };
        headers.insert(wire::BODY_AT.to_owned(), kept_at.to_string());
        let stored = store(headers, Bytes::new()).await;
        if body.kept_at.is_none()
            && matches!(stored, Err(Fault::NoResponders | Fault::Refused { .. }))
        {
            self.delete(BODY_STREAM, kept_at).await?;
        }
        Ok(stored.map(drop)?)
    }

    /// The stream drops a repeat of a write with the id `unique`, as after a lost reply.
    async fn store_once(
        &self,
        subject: &str,
        headers: Headers,
        body: Bytes,
        unique: &str,
    ) -> Result<u64, Fault> {
        let mut block = wire::copy(headers, unique);
        match self.api.store(subject, Some(block.clone()), body.clone(), self.api.deadline()).await
        {
            // A cluster remembers the id of a write that it refused, and stores nothing under it for minutes.
            Err(fault) if fault.reason() == Some(reason::ID_IN_PROCESS) => {
                block.insert(wire::DEDUPLICATION_ID, format!("{unique}/{:x}", fastrand::u64(..)));
                self.api.store(subject, Some(block), body, self.api.deadline()).await
            }
            stored => stored,
        }
    }

    /// The body of a copy that arrived with these headers and bytes.
    pub(super) async fn body_of(&self, headers: &Headers, bytes: Bytes) -> Result<Body> {
        let kept_at = wire::kept_at(headers);
        let Some(sequence) = kept_at else { return Ok(Body { bytes, kept_at }) };
        let kept = self.stored(BODY_STREAM, sequence, None).await?;
        Ok(Body { bytes: kept.map(|kept| kept.body).unwrap_or_default(), kept_at })
    }

    /// The message at `sequence` or, with a `filter`, the first from there on that fits it.
    pub(super) async fn stored(
        &self,
        stream: &str,
        sequence: u64,
        filter: Option<&str>,
    ) -> Result<Option<Stored>> {
        #[derive(Deserialize)]
        struct Reply {
            message: Encoded,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Encoded {
            subject: String,
            seq: u64,
            time: String,
            hdrs: String,
            data: String,
        }
        let request = json!({ "seq": sequence, "next_by_subj": filter.unwrap_or_default() });
        let Some(Reply { message }) =
            self.api.find(&format!("STREAM.MSG.GET.{stream}"), Some(request)).await?
        else {
            return Ok(None);
        };
        let (header_block, body) =
            (BASE64_STANDARD.decode(message.hdrs)?, BASE64_STANDARD.decode(message.data)?.into());
        Ok(Some(Stored {
            subject: message.subject,
            sequence: message.seq,
            time: message.time,
            header_block,
            body,
        }))
    }

    /// Removes a letter or a kept body. One that is gone already is no error.
    pub(super) async fn delete(&self, stream: &str, sequence: u64) -> Result<()> {
        let request = json!({ "seq": sequence, "no_erase": true });
        match self
            .api
            .call::<IgnoredAny>(&format!("STREAM.MSG.DELETE.{stream}"), Some(request))
            .await
        {
            Err(Fault::Refused { .. }) if self.stored(stream, sequence, None).await?.is_none() => {
                Ok(())
            }
            deleted => Ok(deleted.map(drop)?),
        }
    }
}
