//! Finds consumers, checks them and creates them.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Fault, reason};
use super::names::{Lane, Names};
use super::{DECLARE_FIX, Shared, settings};
use crate::Result;

#[derive(Deserialize)]
pub(super) struct ConsumerInfo {
    pub(super) name: String,
    pub(super) config: Value,
    pub(super) delivered: Sequence,
    pub(super) ack_floor: Sequence,
    pub(super) num_pending: u64,
    pub(super) num_ack_pending: u64,
}

#[derive(Deserialize)]
pub(super) struct Sequence {
    pub(super) stream_seq: u64,
}

impl ConsumerInfo {
    pub(super) fn ack_wait(&self) -> Option<Duration> {
        self.config["ack_wait"].as_u64().map(Duration::from_nanos)
    }

    /// The subjects that it reads.
    pub(super) fn filters(&self) -> Vec<String> {
        let single = self.config["filter_subject"].as_str().unwrap_or(">");
        Vec::deserialize(&self.config["filter_subjects"])
            .unwrap_or_else(|_| vec![single.to_owned()])
    }

    /// Everything in the stream up to here is settled, or was never the consumer's.
    pub(super) fn finished(&self) -> u64 {
        if self.num_ack_pending == 0 {
            self.delivered.stream_seq
        } else {
            self.ack_floor.stream_seq
        }
    }
}

/// Where a consumer that has to be created starts.
#[derive(Clone, Copy)]
pub(super) enum Start {
    New,
    After(u64),
}

impl Shared {
    pub(super) async fn consumer_info(
        &self,
        stream: &str,
        name: &str,
    ) -> Result<Option<ConsumerInfo>> {
        Ok(self.api.find(&format!("CONSUMER.INFO.{stream}.{name}"), None).await?)
    }

    /// All of a stream's consumers, whoever made them.
    pub(super) async fn consumers(&self, stream: &str) -> Result<Vec<ConsumerInfo>> {
        #[derive(Deserialize)]
        struct Page {
            total: usize,
            consumers: Option<Vec<ConsumerInfo>>,
            /// On a cluster, those that did not answer.
            #[serde(default)]
            missing: Vec<String>,
        }
        let mut consumers = Vec::new();
        loop {
            let request = json!({ "offset": consumers.len() });
            let page: Page =
                self.api.call(&format!("CONSUMER.LIST.{stream}"), Some(request)).await?;
            let listed = page.consumers.unwrap_or_default();
            if !page.missing.is_empty() || (listed.is_empty() && consumers.len() < page.total) {
                return Err(
                    Fault::Unavailable(format!("a consumer on {stream:?} has no leader")).into()
                );
            }
            consumers.extend(listed);
            if consumers.len() >= page.total {
                return Ok(consumers);
            }
        }
    }

    /// The lane's consumer, checked. `None` if Clove is to create it.
    pub(super) async fn existing_consumer(
        &self,
        stream: &str,
        names: &Names,
        lane: Lane,
    ) -> Result<Option<ConsumerInfo>> {
        let name = names.consumer(lane);
        let Some(existing) = self.consumer_info(stream, &name).await? else {
            if self.options.declare {
                return Ok(None);
            }
            return Err(
                format!("the stream {stream:?} has no consumer {name:?}: {DECLARE_FIX}").into()
            );
        };
        let mut flaw = settings::consumer_flaw(&existing.config, &names.subject(lane), lane);
        if settings::expires(&existing.config) && !self.options.allow_message_loss {
            flaw = Some(
                "has an `inactive_threshold`, so a stop would delete it with its position"
                    .to_owned(),
            );
        }
        match flaw {
            Some(flaw) => {
                Err(format!("the consumer {name:?} on {stream:?} {flaw}: correct it, or delete it")
                    .into())
            }
            None => Ok(Some(existing)),
        }
    }

    /// Finds the lane's consumer and brings its `ack_wait` up to date, or creates it.
    pub(super) async fn consumer(
        &self,
        stream: &str,
        names: &Names,
        lane: Lane,
        start: Start,
    ) -> Result<ConsumerInfo> {
        match self.existing_consumer(stream, names, lane).await? {
            None => self.create_consumer(stream, names, lane, start, "").await,
            Some(existing)
                if self.options.declare && existing.ack_wait() != Some(self.options.ack_wait) =>
            {
                let name = &existing.name;
                Ok(self.put_consumer(stream, name, &names.subject(lane), existing.config).await.map_err(|fault| {
                    format!("the `ack_wait` of the consumer {name:?} on {stream:?} cannot be changed: {fault}")
                })?)
            }
            Some(existing) => Ok(existing),
        }
    }

    pub(super) async fn create_consumer(
        &self,
        stream: &str,
        names: &Names,
        lane: Lane,
        start: Start,
        description: &str,
    ) -> Result<ConsumerInfo> {
        let name = names.consumer(lane);
        let filter = names.subject(lane);
        // Every waiting retry counts as unacked, so there is no cap on those.
        let mut config = json!({
            "durable_name": name, "description": description, "filter_subject": filter,
            "ack_policy": "explicit", "max_ack_pending": -1,
        });
        match start {
            Start::New => config["deliver_policy"] = "new".into(),
            Start::After(0) => config["deliver_policy"] = "all".into(),
            Start::After(sequence) => {
                config["deliver_policy"] = "by_start_sequence".into();
                config["opt_start_seq"] = (sequence + 1).into();
            }
        }
        let fault = match self.put_consumer(stream, &name, &filter, config).await {
            Ok(created) => return Ok(created),
            Err(fault) => fault,
        };
        // Another process may have just made it.
        if let Some(existing) = self.existing_consumer(stream, names, lane).await? {
            return Ok(existing);
        }
        let remedy = match fault.reason() {
            _ if fault.is_transient() => return Err(fault.into()),
            Some(reason::MAX_CONSUMERS) => {
                ". Raise `max_consumers` for the stream or the account: each subscription needs one consumer \
                 on its channel's stream, and three on CLOVE-RETRY"
            }
            Some(reason::WORK_QUEUE_TAKEN) => {
                ". A work queue serves one subscription for each subject: use a stream with `retention: limits`"
            }
            _ => "",
        };
        Err(format!("the consumer {name:?} cannot be created on {stream:?}: {fault}{remedy}")
            .into())
    }

    async fn put_consumer(
        &self,
        stream: &str,
        name: &str,
        filter: &str,
        mut config: Value,
    ) -> Result<ConsumerInfo, Fault> {
        config["ack_wait"] = (self.options.ack_wait.as_nanos() as u64).into();
        let request = Some(json!({ "stream_name": stream, "config": config }));
        match self
            .api
            .call(&format!("CONSUMER.CREATE.{stream}.{name}.{filter}"), request.clone())
            .await
        {
            // A user may be permitted only the older subject, and the server then says nothing.
            Err(silence @ Fault::NoAnswer(_)) => {
                match self
                    .api
                    .call(&format!("CONSUMER.DURABLE.CREATE.{stream}.{name}"), request)
                    .await
                {
                    Err(Fault::NoAnswer(_)) => Err(silence),
                    answered => answered,
                }
            }
            answered => answered,
        }
    }
}
