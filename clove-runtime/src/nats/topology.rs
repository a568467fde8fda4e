//! Finds or creates streams and consumers.

use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Shared;
use super::names::{
    self, BODY_ROOT, BODY_STREAM, DEAD_ROOT, DEAD_STREAM, Lane, Names, RETRY_ROOT, RETRY_STREAM,
};
use crate::Result;

const MAX_KNOWN_SUBJECTS: usize = 4096;
const FIX: &str = "create it, or let Clove do so with `declare(true)`";

#[derive(Deserialize)]
pub(super) struct ConsumerInfo {
    config: Value,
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

    /// Everything in the stream up to here is settled, or was never the consumer's.
    pub(super) fn finished(&self) -> u64 {
        if self.num_ack_pending == 0 {
            self.delivered.stream_seq
        } else {
            self.ack_floor.stream_seq
        }
    }
}

#[derive(Deserialize)]
pub(super) struct StreamInfo {
    pub(super) created: String,
    pub(super) state: StreamState,
}

#[derive(Deserialize)]
pub(super) struct StreamState {
    pub(super) last_seq: u64,
    pub(super) last_ts: String,
    #[cfg(feature = "dead-letters")]
    #[serde(default)]
    pub(super) subjects: std::collections::HashMap<String, u64>,
}

/// Where a consumer that has to be created starts.
pub(super) enum Start {
    New,
    After(u64),
}

impl Shared {
    /// The streams that have a subject in common with `subject`.
    async fn streams_on(&self, subject: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Found {
            streams: Option<Vec<String>>,
        }
        let found: Found =
            self.api.call("STREAM.NAMES", Some(json!({ "subject": subject }))).await?;
        Ok(found.streams.unwrap_or_default())
    }

    /// The stream that has `subject`, if there is exactly one.
    pub(super) async fn find_stream(&self, subject: &str) -> Result<Option<String>> {
        let mut streams = self.streams_on(subject).await?;
        match streams.len() {
            0 | 1 => Ok(streams.pop()),
            _ => Err(format!("{subject:?} spans the streams {streams:?}, and a consumer reads one: narrow the pattern").into()),
        }
    }

    /// The stream that has `subject`. `None` if Clove is to create it.
    async fn existing_stream(&self, subject: &str) -> Result<Option<String>> {
        if let Some(stream) = self.find_stream(subject).await? {
            return Ok(Some(stream));
        }
        if !self.options.declare {
            return Err(format!("no stream has the subject {subject:?}: {FIX}").into());
        }
        for wanted in subjects_around(subject) {
            if let Some(other) = self.streams_on(&wanted).await?.pop() {
                // Another process may have just made it.
                let made = self.find_stream(subject).await?;
                return made.map(Some).ok_or_else(|| format!("no stream has the subject {subject:?}, and one for {wanted:?} would overlap {other:?}: add the subject to that stream").into());
            }
        }
        Ok(None)
    }

    pub(super) async fn stream_for(&self, subject: &str) -> Result<String> {
        if let Some(stream) = self.existing_stream(subject).await? {
            return Ok(stream);
        }
        let subjects = subjects_around(subject);
        let name = names::stream_name(&subjects[0]);
        self.create_stream(&name, json!(subjects), "limits").await?;
        Ok(name)
    }

    pub(super) fn has_stream(&self, subject: &str) -> bool {
        let streamed = self.streamed.lock();
        streamed.contains(subject)
            || subject.find('.').is_some_and(|dot| streamed.contains(&subject[..=dot]))
    }

    pub(super) async fn ensure_stream(&self, subject: &str) -> Result<()> {
        let stream = self.stream_for(subject).await?;
        let token = subject.find('.').filter(|&dot| stream == names::stream_name(&subject[..dot]));
        let mut streamed = self.streamed.lock();
        if streamed.len() >= MAX_KNOWN_SUBJECTS {
            streamed.clear();
        }
        streamed.insert(token.map_or(subject, |dot| &subject[..=dot]).to_owned());
        Ok(())
    }

    pub(super) async fn own_streams(&self) -> Result<()> {
        for (name, root, retention) in [
            (RETRY_STREAM, RETRY_ROOT, "workqueue"),
            (DEAD_STREAM, DEAD_ROOT, "limits"),
            (BODY_STREAM, BODY_ROOT, "limits"),
        ] {
            match self.stream_info(name, None).await? {
                Some(_) => {}
                None if self.options.declare => {
                    self.create_stream(name, json!([format!("{root}.>")]), retention).await?
                }
                None => return Err(format!("there is no stream {name:?}: {FIX}").into()),
            }
        }
        Ok(())
    }

    async fn create_stream(&self, name: &str, subjects: Value, retention: &str) -> Result<()> {
        // With `discard: new`, a limit that an operator adds later refuses writes, and drops nothing.
        let config = json!({
            "name": name, "subjects": subjects, "retention": retention,
            "storage": "file", "discard": "new", "num_replicas": self.options.replicas,
        });
        let created =
            self.api.call::<IgnoredAny>(&format!("STREAM.CREATE.{name}"), Some(config)).await;
        match created {
            // Another process may have just made it.
            Err(fault) if self.stream_info(name, None).await?.is_none() => {
                Err(format!("the stream {name:?} cannot be created: {fault}").into())
            }
            _ => Ok(()),
        }
    }

    /// With `count`, its state has the number of messages on that subject.
    pub(super) async fn stream_info(
        &self,
        name: &str,
        count: Option<&str>,
    ) -> Result<Option<StreamInfo>> {
        Ok(self
            .api
            .find(
                &format!("STREAM.INFO.{name}"),
                count.map(|subject| json!({ "subjects_filter": subject })),
            )
            .await?)
    }

    pub(super) async fn consumer_info(
        &self,
        stream: &str,
        name: &str,
    ) -> Result<Option<ConsumerInfo>> {
        Ok(self.api.find(&format!("CONSUMER.INFO.{stream}.{name}"), None).await?)
    }

    /// The lane's consumer, checked. `None` if Clove is to create it.
    async fn existing_consumer(
        &self,
        stream: &str,
        names: &Names,
        lane: Lane,
    ) -> Result<Option<ConsumerInfo>> {
        let name = names.consumer(lane);
        let existing = self.consumer_info(stream, &name).await?;
        match &existing {
            Some(existing) => check(&existing.config, &names.subject(lane)).map_err(|flaw| {
                format!("the consumer {name:?} on {stream:?} {flaw}: correct it, or delete it")
            })?,
            None if self.options.declare => {}
            None => {
                return Err(format!("the stream {stream:?} has no consumer {name:?}: {FIX}").into());
            }
        }
        Ok(existing)
    }

    #[cfg(feature = "dead-letters")]
    pub(super) async fn inspect(&self, subscription: &crate::adapter::Subscription) -> Result<()> {
        let names = Names::new(&self.options, subscription);
        if !self.options.declare {
            self.own_streams().await?;
        }
        if let Some(stream) = self.existing_stream(&names.filter).await? {
            self.existing_consumer(&stream, &names, Lane::Main).await?;
        }
        for lane in &names::LANES[1..] {
            self.existing_consumer(RETRY_STREAM, &names, *lane).await?;
        }
        Ok(())
    }

    /// Finds the lane's consumer and checks it, or creates it.
    pub(super) async fn consumer(
        &self,
        stream: &str,
        names: &Names,
        lane: Lane,
        start: Start,
    ) -> Result<ConsumerInfo> {
        let (name, filter, ack_wait) =
            (names.consumer(lane), names.subject(lane), self.options.ack_wait);
        let mut config = match self.existing_consumer(stream, names, lane).await? {
            Some(existing) => {
                if !self.options.declare || existing.ack_wait() == Some(ack_wait) {
                    return Ok(existing);
                }
                existing.config
            }
            // Every waiting retry counts as unacked, so there is no cap on those.
            None => {
                let mut config = json!({ "durable_name": name, "filter_subject": filter, "ack_policy": "explicit", "max_ack_pending": -1 });
                config["deliver_policy"] = match start {
                    Start::New => "new",
                    Start::After(0) => "all",
                    Start::After(sequence) => {
                        config["opt_start_seq"] = (sequence + 1).into();
                        "by_start_sequence"
                    }
                }
                .into();
                config
            }
        };
        config["ack_wait"] = (ack_wait.as_nanos() as u64).into();
        let request = json!({ "stream_name": stream, "config": config });
        let created =
            self.api.call(&format!("CONSUMER.DURABLE.CREATE.{stream}.{name}"), Some(request)).await;
        Ok(created.map_err(|fault| {
            format!("the consumer {name:?} cannot be created on {stream:?}: {fault}")
        })?)
    }
}

/// A new stream takes every subject with the same first token, which no two applications can disagree about.
fn subjects_around(subject: &str) -> [String; 2] {
    let token = subject.split('.').next().unwrap_or_default();
    [token.to_owned(), format!("{token}.>")]
}

fn check(config: &Value, filter: &str) -> Result<(), String> {
    if config["filter_subject"] != filter {
        Err(format!("has the filter {}, and not {filter:?}", config["filter_subject"]))
    } else if config["ack_policy"] != "explicit" || !config["deliver_subject"].is_null() {
        Err("is not a pull consumer with explicit acks".to_owned())
    } else if config["max_deliver"].as_i64().is_some_and(|limit| limit > 0) {
        Err("has a `max_deliver`, past which messages would be dropped without a dead letter"
            .to_owned())
    } else {
        Ok(())
    }
}
