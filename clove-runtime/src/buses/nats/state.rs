//! Whether a subscription is paused, and which replica is active. Each is the latest message on a
//! subject of a stream that is created only when one of them is first needed.

use std::sync::Arc;
use std::time::Duration;

use async_nats::HeaderMap;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use super::api::Api;
use super::names::{Names, STATE_ROOT, STATE_STREAM};
use super::streams::Streams;
use super::topology::Topology;
use super::{locks, store};
use crate::Result;

pub(super) async fn declare(streams: &Streams) -> Result<()> {
    let config = json!({ "subjects": [format!("{STATE_ROOT}.>")], "max_msgs_per_subject": 1 });
    streams.create_if_missing(STATE_STREAM, config).await
}

pub(super) async fn set_paused(streams: &Streams, names: &Names, is_paused: bool) -> Result<()> {
    declare(streams).await?;
    let api = streams.api();
    api.store(
        &names.paused(),
        None,
        is_paused.to_string().into(),
        api.deadline(),
    )
    .await?;
    Ok(())
}

pub(super) async fn is_paused(streams: &Streams, names: &Names) -> Result<bool> {
    let subject = names.paused();
    // An application that never pauses then needs no permission on the stream.
    if streams.find(&subject).await?.is_none() {
        return Ok(false);
    }
    let flag = store::get_last(streams.api(), STATE_STREAM, &subject).await?;
    Ok(flag.is_some_and(|flag| flag.body == "true"))
}

/// The lock of an exclusive subscription. Its holder renews it by writing it again, and another replica
/// takes it after seeing no write for a whole lease. So no two clocks have to agree.
pub(super) struct Lock {
    topology: Arc<Topology>,
    subject: String,
    ours: Holder,
    /// The sequence of the latest write that this replica has seen, and since when.
    seen: Option<(u64, Instant)>,
}

/// The body of a lock that is taken.
#[derive(Deserialize, Serialize, PartialEq)]
struct Holder {
    replica: String,
    lease_ms: u64,
}

impl Lock {
    pub(super) fn new(topology: Arc<Topology>) -> Self {
        let replica = format!("{:032x}", fastrand::u128(..));
        let ours = Holder {
            replica,
            lease_ms: topology.lease().as_millis() as u64,
        };
        Self {
            subject: topology.names().lock(),
            topology,
            ours,
            seen: None,
        }
    }

    pub(super) fn lease(&self) -> Duration {
        Duration::from_millis(self.ours.lease_ms)
    }

    /// The sequence to pass to `take`, unless another replica holds the lock.
    pub(super) async fn available(&mut self) -> Result<Option<u64>> {
        let (sequence, holder) = self.read().await?;
        let Some(holder) = holder.filter(|holder| *holder != self.ours) else {
            return Ok(Some(sequence));
        };
        self.seen.take_if(|(seen, _)| *seen != sequence);
        let (_, since) = self.seen.get_or_insert((sequence, Instant::now()));
        Ok((since.elapsed() >= Duration::from_millis(holder.lease_ms)).then_some(sequence))
    }

    /// Returns `false` if another replica was quicker.
    pub(super) async fn take(&self, sequence: u64) -> Result<bool> {
        self.replace(sequence, serde_json::to_vec(&self.ours)?.into())
            .await
    }

    pub(super) async fn release(&self) -> Result<()> {
        let (sequence, holder) = self.read().await?;
        if holder.as_ref() == Some(&self.ours) {
            self.replace(sequence, Bytes::new()).await?;
        }
        Ok(())
    }

    fn api(&self) -> &Api {
        self.topology.api()
    }

    async fn read(&self) -> Result<(u64, Option<Holder>)> {
        let last = store::get_last(self.api(), STATE_STREAM, &self.subject).await?;
        Ok(last.map_or((0, None), |it| {
            (it.sequence, serde_json::from_slice(&it.body).ok())
        }))
    }

    /// Writes only if the message at `sequence` is still the latest.
    async fn replace(&self, sequence: u64, body: Bytes) -> Result<bool> {
        let mut headers = HeaderMap::new();
        headers.insert(locks::EXPECTED_SEQUENCE, sequence.to_string());
        match self
            .api()
            .store(&self.subject, Some(headers), body, self.api().deadline())
            .await
        {
            Ok(_) => Ok(true),
            Err(error) if locks::is_conflict(&error) => Ok(false),
            Err(error) => {
                self.topology.redeclare_soon();
                Err(error)
            }
        }
    }
}
