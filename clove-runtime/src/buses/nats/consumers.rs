//! Finds consumers, checks them and creates them.

use std::time::Duration;

use async_nats::Subject;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Api;
use super::builder::Options;
use super::error::{self, invalid};
use super::names::{Lane, Names};
use super::streams::Streams;
use super::{DECLARE_FIX, settings};
use crate::{BrokerErrorKind, Result};

#[derive(Deserialize)]
pub(super) struct ConsumerInfo {
    pub(super) name: String,
    stream_name: String,
    pub(super) config: Value,
    pub(super) delivered: Sequence,
    pub(super) ack_floor: Sequence,
    pub(super) num_pending: u64,
    pub(super) num_ack_pending: u64,
    /// Open pull requests.
    pub(super) num_waiting: u64,
}

#[derive(Deserialize)]
pub(super) struct Sequence {
    pub(super) consumer_seq: u64,
    pub(super) stream_seq: u64,
}

impl ConsumerInfo {
    pub(super) async fn fetch(api: &Api, stream: &str, name: &str) -> Result<Option<Self>> {
        api.find(&format!("CONSUMER.INFO.{stream}.{name}"), None)
            .await
    }

    /// All of a stream's consumers, whoever made them.
    pub(super) async fn list(api: &Api, stream: &str) -> Result<Vec<Self>> {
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
            let page: Page = api
                .call(&format!("CONSUMER.LIST.{stream}"), Some(request))
                .await?;
            let listed = page.consumers.unwrap_or_default();
            if !page.missing.is_empty() || (listed.is_empty() && consumers.len() < page.total) {
                return Err(error::unavailable(format!(
                    "a consumer on {stream:?} has no leader"
                )));
            }
            consumers.extend(listed);
            if consumers.len() >= page.total {
                return Ok(consumers);
            }
        }
    }

    pub(super) fn ack_wait(&self) -> Option<Duration> {
        self.config["ack_wait"].as_u64().map(Duration::from_nanos)
    }

    /// An ack subject for a message that was delivered elsewhere. The server goes by the stream's sequence.
    pub(super) fn ack_subject(&self, sequence: u64) -> Subject {
        let Self {
            stream_name,
            name,
            delivered,
            ..
        } = self;
        format!(
            "$JS.ACK.{stream_name}.{name}.1.{sequence}.{}.0.0",
            delivered.consumer_seq
        )
        .into()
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

/// One subscription's consumers.
pub(super) struct Consumers<'a> {
    api: &'a Api,
    options: &'a Options,
    names: &'a Names,
}

impl<'a> Consumers<'a> {
    pub(super) fn new(streams: &'a Streams, names: &'a Names) -> Self {
        Self {
            api: streams.api(),
            options: streams.options(),
            names,
        }
    }

    /// The lane's consumer, checked. `None` if Clove is to create it.
    pub(super) async fn existing(&self, stream: &str, lane: Lane) -> Result<Option<ConsumerInfo>> {
        let name = self.names.consumer(lane);
        let Some(existing) = ConsumerInfo::fetch(self.api, stream, &name).await? else {
            if self.options.declare {
                return Ok(None);
            }
            return Err(invalid(format!(
                "the stream {stream:?} has no consumer {name:?}: {DECLARE_FIX}"
            )));
        };
        let mut problem =
            settings::consumer_problem(&existing.config, &self.names.subject(lane), lane);
        if settings::expires(&existing.config) && !self.options.allow_message_loss {
            problem = Some(
                "has an `inactive_threshold`, so a stop would delete it with its position"
                    .to_owned(),
            );
        }
        match problem {
            Some(problem) => Err(invalid(format!(
                "the consumer {name:?} on {stream:?} {problem}: correct it, or delete it"
            ))),
            None => Ok(Some(existing)),
        }
    }

    /// Finds the lane's consumer and brings its `ack_wait` up to date, or creates it.
    pub(super) async fn declare(
        &self,
        stream: &str,
        lane: Lane,
        start: Start,
    ) -> Result<ConsumerInfo> {
        match self.existing(stream, lane).await? {
            None => self.create(stream, lane, start, "").await,
            Some(existing)
                if self.options.declare && existing.ack_wait() != Some(self.options.ack_wait) =>
            {
                let name = &existing.name;
                let updated = self.put(stream, lane, existing.config).await;
                updated.map_err(|error| {
                    error.context(format_args!(
                        "the `ack_wait` of the consumer {name:?} on {stream:?} cannot be changed"
                    ))
                })
            }
            Some(existing) => Ok(existing),
        }
    }

    pub(super) async fn create(
        &self,
        stream: &str,
        lane: Lane,
        start: Start,
        description: &str,
    ) -> Result<ConsumerInfo> {
        let name = self.names.consumer(lane);
        let filter = self.names.subject(lane);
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
        let error = match self.put(stream, lane, config).await {
            Ok(created) => return Ok(created),
            Err(error) => error,
        };
        // Another process may have just made it.
        if let Some(existing) = self.existing(stream, lane).await? {
            return Ok(existing);
        }
        let error = error.context(format_args!(
            "the consumer {name:?} cannot be created on {stream:?}"
        ));
        let fix = match error::code(&error) {
            Some(error::MAX_CONSUMERS) => {
                "Raise `max_consumers` for the stream or the account: each subscription needs one \
                 consumer on its channel's stream, and three on CLOVE-RETRY"
            }
            Some(error::WORK_QUEUE_TAKEN) => {
                "A work queue serves one subscription for each subject: use a stream with \
                 `retention: limits`"
            }
            _ => return Err(error),
        };
        Err(error::with_fix(error, fix))
    }

    async fn put(&self, stream: &str, lane: Lane, mut config: Value) -> Result<ConsumerInfo> {
        config["ack_wait"] = (self.options.ack_wait.as_nanos() as u64).into();
        let request = Some(json!({ "stream_name": stream, "config": config }));
        let name = self.names.consumer(lane);
        let operation = format!(
            "CONSUMER.CREATE.{stream}.{name}.{}",
            self.names.subject(lane)
        );
        let answer = self.api.call(&operation, request.clone()).await;
        if !is_silence(&answer) {
            return answer;
        }
        // A user may be permitted only the older subject, and the server then says nothing.
        let operation = format!("CONSUMER.DURABLE.CREATE.{stream}.{name}");
        let older_answer = self.api.call(&operation, request).await;
        if is_silence(&older_answer) {
            answer
        } else {
            older_answer
        }
    }
}

fn is_silence(answer: &Result<ConsumerInfo>) -> bool {
    answer
        .as_ref()
        .is_err_and(|error| error::kind(error) == BrokerErrorKind::Unknown)
}
