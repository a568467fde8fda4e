//! Finds streams, creates them, and gives them the subjects and the copies that they need.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{Fault, reason};
use super::names::{self, OWN_STREAMS};
use super::{DECLARE_FIX, Shared, subjects};
use crate::Result;
use crate::buses::shared::retry_until;

/// The description of a channel's stream whose whole history Clove has looked after.
const MARK: &str = "Created by Clove, format 2";
const CLUSTER_REPLICAS: u8 = 3;

#[derive(Deserialize)]
pub(super) struct StreamInfo {
    pub(super) config: Value,
    pub(super) created: String,
    pub(super) state: StreamState,
    #[serde(default)]
    cluster: Value,
}

#[derive(Deserialize)]
pub(super) struct StreamState {
    pub(super) messages: u64,
    pub(super) bytes: u64,
    pub(super) first_seq: u64,
    pub(super) last_seq: u64,
    pub(super) last_ts: String,
    pub(super) consumer_count: usize,
    #[serde(default)]
    pub(super) subjects: HashMap<String, u64>,
}

impl StreamInfo {
    pub(super) fn name(&self) -> &str {
        self.config["name"].as_str().unwrap_or_default()
    }

    pub(super) fn subjects(&self) -> Vec<String> {
        Vec::deserialize(&self.config["subjects"]).unwrap_or_default()
    }

    /// Only such a stream is replayed to its first subscriptions, or trimmed, unasked.
    pub(super) fn is_marked(&self) -> bool {
        self.config["description"] == MARK
    }

    fn is_clustered(&self) -> bool {
        self.cluster["name"].is_string()
    }

    fn current_followers(&self) -> usize {
        let followers = self.cluster["replicas"].as_array().into_iter().flatten();
        followers.filter(|follower| follower["current"] == true).count()
    }
}

impl Shared {
    /// With `count`, its state has the number of messages on each subject that fits that filter.
    pub(super) async fn stream_info(
        &self,
        name: &str,
        count: Option<&str>,
    ) -> Result<Option<StreamInfo>> {
        let request = count.map(|filter| json!({ "subjects_filter": filter }));
        Ok(self.api.find(&format!("STREAM.INFO.{name}"), request).await?)
    }

    /// The stream that has all or part of `subject`.
    pub(super) async fn find_stream(&self, subject: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Found {
            streams: Option<Vec<String>>,
        }
        let found: Found =
            self.api.call("STREAM.NAMES", Some(json!({ "subject": subject }))).await?;
        let mut streams = found.streams.unwrap_or_default();
        if streams.len() > 1 {
            return Err(format!(
                "{subject:?} spans the streams {streams:?}, and a consumer reads one: narrow the pattern"
            )
            .into());
        }
        Ok(streams.pop())
    }

    /// The stream that has all of `subject`. `None` if Clove is to create or widen its own.
    pub(super) async fn existing_stream(&self, subject: &str) -> Result<Option<StreamInfo>> {
        let stream = match self.find_stream(subject).await? {
            Some(name) => self.stream_info(&name, None).await?,
            None => None,
        };
        let declare = self.options.declare;
        match stream {
            Some(stream) if subjects::list_covers(&stream.subjects(), subject) => Ok(Some(stream)),
            Some(stream) if declare && stream.name() == names::stream_for(subject) => Ok(None),
            Some(stream) => Err(format!(
                "the stream {:?} has only part of {subject:?}: give it that subject, or narrow the pattern",
                stream.name()
            )
            .into()),
            None if declare => Ok(None),
            None => Err(format!("no stream has the subject {subject:?}: {DECLARE_FIX}").into()),
        }
    }

    /// The stream that has `subject`, which is created or widened if there is none.
    pub(super) async fn stream_for(&self, subject: &str) -> Result<StreamInfo> {
        let _turn = self.stream_locks.lock(&names::stream_for(subject)).await;
        self.stream_for_locked(subject).await
    }

    /// Like `stream_for`, for a caller that holds the stream's local lock.
    pub(super) async fn stream_for_locked(&self, subject: &str) -> Result<StreamInfo> {
        let stream = match self.existing_stream(subject).await? {
            Some(stream) => stream,
            None => {
                let name = names::stream_for(subject);
                self.exclusively(&name, self.create_or_widen(&name, subject)).await?;
                let stream = self.existing_stream(subject).await?;
                stream.ok_or_else(|| {
                    Fault::Unavailable(format!("the stream {name:?} has just lost {subject:?}"))
                })?
            }
        };
        self.trimmer.include(&stream, self.options.retention);
        Ok(stream)
    }

    async fn create_or_widen(&self, name: &str, subject: &str) -> Result<()> {
        match self.stream_info(name, None).await? {
            Some(stream) if subjects::list_covers(&stream.subjects(), subject) => Ok(()),
            Some(stream) => self.add_subject(stream, subject).await,
            None => {
                let config =
                    json!({ "subjects": [subject], "retention": "limits", "description": MARK });
                self.create_stream(name, config).await
            }
        }
    }

    async fn add_subject(&self, mut stream: StreamInfo, subject: &str) -> Result<()> {
        let mut list = stream.subjects();
        subjects::add(&mut list, subject);
        stream.config["subjects"] = list.into();
        Ok(self.update_stream(&stream).await.map_err(|fault| {
            format!(
                "the stream {:?} cannot be given the subject {subject:?}: {fault}. Add it to a stream yourself",
                stream.name()
            )
        })?)
    }

    async fn update_stream(&self, stream: &StreamInfo) -> Result<(), Fault> {
        let operation = format!("STREAM.UPDATE.{}", stream.name());
        self.api.call::<IgnoredAny>(&operation, Some(stream.config.clone())).await.map(drop)
    }

    /// Those of the streams of retries, dead letters and bodies that exist.
    pub(super) async fn existing_own_streams(&self) -> Result<Vec<StreamInfo>> {
        let mut streams = Vec::new();
        for own in OWN_STREAMS {
            match self.stream_info(own.name, None).await? {
                Some(stream) => streams.push(stream),
                None if self.options.declare => {}
                None => {
                    return Err(format!("there is no stream {:?}: {DECLARE_FIX}", own.name).into());
                }
            }
        }
        Ok(streams)
    }

    pub(super) async fn create_own_streams(&self) -> Result<()> {
        let existing = self.existing_own_streams().await?;
        for own in OWN_STREAMS {
            if existing.iter().any(|stream| stream.name() == own.name) {
                continue;
            }
            let _turn = self.stream_locks.lock(own.name).await;
            if self.stream_info(own.name, None).await?.is_none() {
                let config = json!({ "subjects": [own.subject()], "retention": own.retention });
                self.create_stream(own.name, config).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn create_stream(&self, name: &str, mut config: Value) -> Result<()> {
        config["name"] = name.into();
        config["storage"] = "file".into();
        // A limit then refuses writes, and drops nothing.
        config["discard"] = "new".into();
        if let Some(bytes) = self.options.max_bytes
            && config["max_bytes"].is_null()
        {
            config["max_bytes"] = bytes.into();
        }
        // Through a leaf node, only trying tells whether JetStream is a cluster.
        let mut replicas = self.options.replicas.unwrap_or(CLUSTER_REPLICAS);
        let fault = loop {
            config["num_replicas"] = replicas.into();
            let operation = format!("STREAM.CREATE.{name}");
            let Err(fault) = self.api.call::<IgnoredAny>(&operation, Some(config.clone())).await
            else {
                return Ok(());
            };
            if self.options.replicas.is_some() || replicas == 1 || !lacks_servers(&fault) {
                break fault;
            }
            replicas -= 1;
        };
        // Another process may have just made it.
        if self.stream_info(name, None).await?.is_some() {
            return Ok(());
        }
        let remedy = match fault.reason() {
            Some(reason::MAX_BYTES_REQUIRED) => ". Give the bus a `max_bytes(..)`",
            Some(reason::MAX_STREAMS) => {
                ". Raise the account's `max_streams`: Clove needs four, and one for each first token of a channel"
            }
            _ if lacks_servers(&fault) => ". Lower `replicas` or `max_bytes`, or add servers",
            _ => "",
        };
        Err(format!("the stream {name:?} cannot be created: {fault}{remedy}").into())
    }

    /// Gives one of Clove's streams more copies if it has too few. It never takes one away, since other
    /// applications may share the stream.
    pub(super) async fn replicate(&self, name: &str) -> Result<()> {
        let _turn = self.stream_locks.lock(name).await;
        let Some(stream) = self.stream_info(name, None).await? else { return Ok(()) };
        let default = if stream.is_clustered() { CLUSTER_REPLICAS } else { 1 };
        let wanted = self.options.replicas.unwrap_or(default);
        let copies = stream.config["num_replicas"].as_u64().unwrap_or(1);
        if copies >= wanted.into() {
            return Ok(());
        }
        let updated = if !stream.is_clustered() {
            Err("the server is not in a cluster".to_owned())
        } else if !self.options.declare {
            Err("`declare` is off".to_owned())
        } else {
            self.exclusively(name, self.set_replicas(name, wanted))
                .await
                .map_err(|error| error.to_string())
        };
        let Err(cause) = updated else {
            tracing::info!(stream = name, "the stream now has {wanted} copies");
            self.wait_for_copies(name, wanted).await;
            return Ok(());
        };
        let problem = format!(
            "the stream {name:?} is kept on {copies} of the {wanted} servers wanted, and cannot be changed: \
             {cause}. Give it more copies, or lower `replicas`"
        );
        if self.options.replicas.is_some() {
            return Err(problem.into());
        }
        tracing::warn!("{problem}");
        Ok(())
    }

    async fn set_replicas(&self, name: &str, replicas: u8) -> Result<()> {
        let mut stream = self.stream_info(name, None).await?.ok_or("the stream was deleted")?;
        stream.config["num_replicas"] = replicas.into();
        Ok(self.update_stream(&stream).await?)
    }

    /// A large stream takes longer than this, and works meanwhile.
    async fn wait_for_copies(&self, name: &str, copies: u8) {
        let has_caught_up = || async {
            match self.stream_info(name, None).await? {
                Some(stream) if stream.current_followers() + 1 >= copies.into() => Ok(()),
                _ => Err("it is still being copied".into()),
            }
        };
        let _ = retry_until(self.api.deadline(), has_caught_up).await;
    }
}

fn lacks_servers(fault: &Fault) -> bool {
    use reason::{NO_PEERS, NO_RESOURCES, NO_TIER, NOT_CLUSTERED};
    matches!(fault.reason(), Some(NOT_CLUSTERED | NO_PEERS | NO_RESOURCES | NO_TIER))
}
