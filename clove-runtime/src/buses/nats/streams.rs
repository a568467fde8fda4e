//! Finds streams, creates them, and gives them the subjects and the copies that they need.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::api::Api;
use super::builder::Options;
use super::error::{self, invalid};
use super::locks::{self, LOCK_STREAM, LocalLocks};
use super::names::{self, OWN_STREAMS};
use super::trim::Trimmer;
use super::{DECLARE_FIX, settings, subjects};
use crate::buses::shared::retry_until;
use crate::{Error, Result};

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
    pub(super) async fn fetch(api: &Api, name: &str) -> Result<Option<Self>> {
        api.find(&format!("STREAM.INFO.{name}"), None).await
    }

    /// Its state also has the number of messages on each subject that fits `filter`.
    pub(super) async fn fetch_counting(
        api: &Api,
        name: &str,
        filter: &str,
    ) -> Result<Option<Self>> {
        api.find(
            &format!("STREAM.INFO.{name}"),
            Some(json!({ "subjects_filter": filter })),
        )
        .await
    }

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
        followers
            .filter(|follower| follower["current"] == true)
            .count()
    }
}

/// The streams, through one connection.
pub(super) struct Streams {
    api: Api,
    options: Arc<Options>,
    trimmer: Arc<Trimmer>,
    locks: LocalLocks,
}

impl Streams {
    pub(super) fn new(api: Api, options: Arc<Options>, trimmer: Arc<Trimmer>) -> Self {
        Self {
            api,
            options,
            trimmer,
            locks: LocalLocks::default(),
        }
    }

    /// The same streams, through another connection.
    pub(super) fn through(&self, api: Api) -> Self {
        Self::new(api, Arc::clone(&self.options), Arc::clone(&self.trimmer))
    }

    pub(super) fn api(&self) -> &Api {
        &self.api
    }

    pub(super) fn options(&self) -> &Options {
        &self.options
    }

    pub(super) fn trimmer(&self) -> &Trimmer {
        &self.trimmer
    }

    /// The stream that has all or part of `subject`.
    pub(super) async fn find(&self, subject: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Found {
            streams: Option<Vec<String>>,
        }
        let found: Found = self
            .api
            .call("STREAM.NAMES", Some(json!({ "subject": subject })))
            .await?;
        let mut streams = found.streams.unwrap_or_default();
        if streams.len() > 1 {
            return Err(invalid(format!(
                "{subject:?} spans the streams {streams:?}, and a consumer reads one: narrow the pattern"
            )));
        }
        Ok(streams.pop())
    }

    /// The stream that has all of `subject`. `None` if Clove is to create or widen its own.
    pub(super) async fn existing(&self, subject: &str) -> Result<Option<StreamInfo>> {
        let stream = match self.find(subject).await? {
            Some(name) => StreamInfo::fetch(&self.api, &name).await?,
            None => None,
        };
        let declare = self.options.declare;
        match stream {
            Some(stream) if subjects::list_covers(&stream.subjects(), subject) => Ok(Some(stream)),
            Some(stream) if declare && stream.name() == names::stream_for(subject) => Ok(None),
            Some(stream) => Err(invalid(format!(
                "the stream {:?} has only part of {subject:?}: give it that subject, or narrow the pattern",
                stream.name()
            ))),
            None if declare => Ok(None),
            None => Err(invalid(format!(
                "no stream has the subject {subject:?}: {DECLARE_FIX}"
            ))),
        }
    }

    /// The stream that has `subject`, which is created or widened if there is none.
    pub(super) async fn find_or_create(&self, subject: &str) -> Result<StreamInfo> {
        let _turn = self.locks.lock(&names::stream_for(subject)).await;
        let stream = match self.existing(subject).await? {
            Some(stream) => stream,
            None => {
                let name = names::stream_for(subject);
                self.exclusively(&name, self.create_or_widen(&name, subject))
                    .await?;
                let stream = self.existing(subject).await?;
                stream.ok_or_else(|| {
                    error::unavailable(format!("the stream {name:?} has just lost {subject:?}"))
                })?
            }
        };
        self.trimmer.include(&stream);
        Ok(stream)
    }

    async fn create_or_widen(&self, name: &str, subject: &str) -> Result<()> {
        match StreamInfo::fetch(&self.api, name).await? {
            Some(stream) if subjects::list_covers(&stream.subjects(), subject) => Ok(()),
            Some(stream) => self.add_subject(stream, subject).await,
            None => {
                let config =
                    json!({ "subjects": [subject], "retention": "limits", "description": MARK });
                self.create(name, config).await
            }
        }
    }

    async fn add_subject(&self, mut stream: StreamInfo, subject: &str) -> Result<()> {
        let mut list = stream.subjects();
        subjects::add(&mut list, subject);
        stream.config["subjects"] = list.into();
        self.update(&stream).await.map_err(|error| {
            let doing = format!(
                "the stream {:?} cannot be given the subject {subject:?}",
                stream.name()
            );
            error::with_fix(error.context(doing), "Add it to a stream yourself")
        })
    }

    async fn update(&self, stream: &StreamInfo) -> Result<()> {
        self.api
            .command(
                &format!("STREAM.UPDATE.{}", stream.name()),
                stream.config.clone(),
            )
            .await
    }

    async fn exclusively(
        &self,
        name: &str,
        change: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if StreamInfo::fetch(&self.api, LOCK_STREAM).await?.is_none() {
            self.create(LOCK_STREAM, locks::stream_config()).await?;
        }
        locks::exclusively(&self.api, name, change).await
    }

    /// Refuses settings that lose retries or dead letters.
    pub(super) async fn check_own(&self) -> Result<()> {
        for own in OWN_STREAMS {
            if let Some(stream) = self.existing_named(own.name).await? {
                settings::check_stream(&stream, &self.options)?;
            }
        }
        Ok(())
    }

    /// `None` if Clove is to create it.
    pub(super) async fn existing_named(&self, name: &str) -> Result<Option<StreamInfo>> {
        let stream = StreamInfo::fetch(&self.api, name).await?;
        if stream.is_none() && !self.options.declare {
            return Err(invalid(format!(
                "there is no stream {name:?}: {DECLARE_FIX}"
            )));
        }
        Ok(stream)
    }

    pub(super) async fn create_own(&self) -> Result<()> {
        for own in OWN_STREAMS {
            let config = json!({ "subjects": [own.subject()], "retention": own.retention });
            self.create_if_missing(own.name, config).await?;
        }
        Ok(())
    }

    pub(super) async fn create_if_missing(&self, name: &str, config: Value) -> Result<()> {
        let _turn = self.locks.lock(name).await;
        if self.existing_named(name).await?.is_none() {
            self.create(name, config).await?;
        }
        Ok(())
    }

    async fn create(&self, name: &str, mut config: Value) -> Result<()> {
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
        let error = loop {
            config["num_replicas"] = replicas.into();
            let operation = format!("STREAM.CREATE.{name}");
            let Err(error) = self.api.command(&operation, config.clone()).await else {
                return Ok(());
            };
            if self.options.replicas.is_some() || replicas == 1 || !lacks_servers(&error) {
                break error;
            }
            replicas -= 1;
        };
        // Another process may have just made it.
        if StreamInfo::fetch(&self.api, name).await?.is_some() {
            return Ok(());
        }
        let error = error.context(format_args!("the stream {name:?} cannot be created"));
        let fix = match error::code(&error) {
            Some(error::MAX_BYTES_REQUIRED) => "Give the bus a `max_bytes(..)`",
            Some(error::MAX_STREAMS) => {
                "Raise the account's `max_streams`: Clove needs up to five, and one for each first token \
                 of a channel"
            }
            _ if lacks_servers(&error) => "Lower `replicas` or `max_bytes`, or add servers",
            _ => return Err(error),
        };
        Err(error::with_fix(error, fix))
    }

    /// Gives one of Clove's streams more copies if it has too few. It never takes one away, since other
    /// applications may share the stream.
    pub(super) async fn replicate(&self, name: &str) -> Result<()> {
        let _turn = self.locks.lock(name).await;
        let Some(stream) = StreamInfo::fetch(&self.api, name).await? else {
            return Ok(());
        };
        let default = if stream.is_clustered() {
            CLUSTER_REPLICAS
        } else {
            1
        };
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
            return Err(invalid(problem));
        }
        tracing::warn!("{problem}");
        Ok(())
    }

    async fn set_replicas(&self, name: &str, replicas: u8) -> Result<()> {
        let mut stream = StreamInfo::fetch(&self.api, name)
            .await?
            .ok_or_else(|| error::unavailable("the stream was deleted"))?;
        stream.config["num_replicas"] = replicas.into();
        self.update(&stream).await
    }

    /// A large stream takes longer than this, and works meanwhile.
    async fn wait_for_copies(&self, name: &str, copies: u8) {
        let has_caught_up = || async {
            match StreamInfo::fetch(&self.api, name).await? {
                Some(stream) if stream.current_followers() + 1 >= copies.into() => Ok(()),
                _ => Err(error::unavailable("it is still being copied")),
            }
        };
        let _ = retry_until(self.api.deadline(), has_caught_up).await;
    }
}

fn lacks_servers(error: &Error) -> bool {
    use error::{NO_PEERS, NO_RESOURCES, NO_TIER, NOT_CLUSTERED};
    matches!(
        error::code(error),
        Some(NOT_CLUSTERED | NO_PEERS | NO_RESOURCES | NO_TIER)
    )
}
