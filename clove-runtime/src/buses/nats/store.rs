//! Writes copies, and reads and deletes stored messages by their sequence.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Api;
use super::names::{BODY_ROOT, BODY_STREAM};
use super::{error, wire};
use crate::BrokerErrorKind::{Invalid, NotSent, Refused};
use crate::{Headers, Result};

pub(super) struct Stored {
    pub(super) subject: String,
    pub(super) sequence: u64,
    /// RFC 3339.
    pub(super) time: String,
    pub(super) header_block: Vec<u8>,
    pub(super) body: Bytes,
}

/// A body that filled the server's `max_payload` leaves no room for a copy's headers. It is then
/// kept as a message of its own, and the copy points to it.
pub(super) struct Body {
    pub(super) bytes: Bytes,
    /// Its sequence in the stream of bodies.
    pub(super) kept_at: Option<u64>,
}

impl Body {
    /// The body of a copy that arrived with these headers and bytes. Empty if it has been deleted.
    pub(super) async fn of_copy(api: &Api, headers: &Headers, mut bytes: Bytes) -> Result<Self> {
        let kept_at = wire::kept_at(headers);
        if let Some(sequence) = kept_at {
            let kept = get(api, BODY_STREAM, sequence, None).await?;
            bytes = kept.map(|kept| kept.body).unwrap_or_default();
        }
        Ok(Self { bytes, kept_at })
    }
}

/// Stores a copy on `subject`. Where it can, the stream drops a repeat with the same `id`, as after a
/// lost reply.
pub(super) async fn copy(
    api: &Api,
    subject: &str,
    mut headers: Headers,
    body: &Body,
    id: &str,
) -> Result<()> {
    let kept_at = match body.kept_at {
        Some(sequence) => sequence,
        None => match store_once(api, subject, headers.clone(), body.bytes.clone(), id).await {
            Err(too_large) if error::kind(&too_large) == Invalid => {
                let subject = format!("{BODY_ROOT}.kept");
                api.store(&subject, None, body.bytes.clone(), api.deadline())
                    .await?
            }
            stored => return stored,
        },
    };
    headers.insert(wire::BODY_AT.to_owned(), kept_at.to_string());
    let stored = store_once(api, subject, headers, Bytes::new(), id).await;
    if let Err(error) = &stored
        && body.kept_at.is_none()
        && matches!(error::kind(error), Invalid | NotSent | Refused)
    {
        delete(api, BODY_STREAM, kept_at).await?;
    }
    stored
}

async fn store_once(
    api: &Api,
    subject: &str,
    headers: Headers,
    body: Bytes,
    id: &str,
) -> Result<()> {
    let mut block = wire::copy(
        headers,
        api.can_deduplicate().then_some(id),
        api.client().max_payload(),
    );
    match api
        .store(subject, Some(block.clone()), body.clone(), api.deadline())
        .await
    {
        // A cluster remembers the id of a write that it refused, and stores nothing under it for minutes.
        Err(error) if error::code(&error) == Some(error::ID_IN_PROCESS) => {
            block.insert(
                wire::DEDUPLICATION_ID,
                format!("{id}/{:x}", fastrand::u64(..)),
            );
            api.store(subject, Some(block), body, api.deadline())
                .await
                .map(drop)
        }
        stored => stored.map(drop),
    }
}

/// The message at `sequence` or, with a `filter`, the first from there on that fits it.
pub(super) async fn get(
    api: &Api,
    stream: &str,
    sequence: u64,
    filter: Option<&str>,
) -> Result<Option<Stored>> {
    fetch(
        api,
        stream,
        json!({ "seq": sequence, "next_by_subj": filter.unwrap_or_default() }),
    )
    .await
}

pub(super) async fn get_last(api: &Api, stream: &str, subject: &str) -> Result<Option<Stored>> {
    fetch(api, stream, json!({ "last_by_subj": subject })).await
}

async fn fetch(api: &Api, stream: &str, request: Value) -> Result<Option<Stored>> {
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
    let reply = api
        .find(&format!("STREAM.MSG.GET.{stream}"), Some(request))
        .await?;
    let Some(Reply { message }) = reply else {
        return Ok(None);
    };
    Ok(Some(Stored {
        subject: message.subject,
        sequence: message.seq,
        time: message.time,
        header_block: BASE64_STANDARD.decode(message.hdrs)?,
        body: BASE64_STANDARD.decode(message.data)?.into(),
    }))
}

/// A message that is gone already is no error.
pub(super) async fn delete(api: &Api, stream: &str, sequence: u64) -> Result<()> {
    let request = json!({ "seq": sequence, "no_erase": true });
    let deleted = api
        .command(&format!("STREAM.MSG.DELETE.{stream}"), request)
        .await;
    if let Err(error) = &deleted
        && error::kind(error) == Refused
        && get(api, stream, sequence, None).await?.is_none()
    {
        return Ok(());
    }
    deleted
}
