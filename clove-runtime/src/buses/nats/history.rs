//! Decides which of a stream's earlier messages a new subscription gets.
//!
//! What was published while a subject had no subscription goes to the first application that
//! consumes it, in all of its subscriptions there. Any other starts at new messages.

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::consumers::{ConsumerInfo, Consumers, Start};
use super::names::{self, Lane, Names};
use super::streams::{StreamInfo, Streams};
use super::{error, subjects};
use crate::Result;
use crate::adapter::Subscription;
use crate::buses::shared::stable_hash;

/// JetStream's limit for a consumer's description.
const MAX_DESCRIPTION: usize = 4096;

/// Kept in the description of a consumer that was the first on a subject.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Claim {
    /// Lets two processes of one application that boot at once both count as the first.
    application: String,
    /// A pattern starts at the oldest message. It skips the earlier ones on these subjects, which
    /// had subscriptions already, up to the sequence `skip_through`.
    skip: Vec<String>,
    skip_through: u64,
}

impl Claim {
    pub(super) fn of(consumer: &ConsumerInfo) -> Self {
        let description = consumer.config["description"].as_str().unwrap_or_default();
        serde_json::from_str(description).unwrap_or_default()
    }

    pub(super) fn skips(&self, subject: &str, sequence: u64) -> bool {
        sequence <= self.skip_through && subjects::list_covers(&self.skip, subject)
    }
}

/// Creates consumers on the channels' streams, each at its right start.
pub(super) struct History<'a> {
    streams: &'a Streams,
    /// Held while a subscription's start is decided and its consumer is created.
    turn: &'a Mutex<()>,
}

impl<'a> History<'a> {
    pub(super) fn new(streams: &'a Streams, turn: &'a Mutex<()>) -> Self {
        Self { streams, turn }
    }

    /// Creates the subscription's consumer on its channel's stream, if it has none. If that is the
    /// first on a subject, the rest of the application's there are created before it.
    pub(super) async fn create_subscription(
        &self,
        stream: &StreamInfo,
        subscription: &Subscription,
    ) -> Result<()> {
        let names = Names::new(self.streams.options(), subscription);
        if Consumers::new(self.streams, &names)
            .existing(stream.name(), Lane::Main)
            .await?
            .is_some()
        {
            return Ok(());
        }
        if !stream.is_marked() {
            return self.create_later(stream, &names).await;
        }
        let _turn = self.turn.lock().await;
        let consumers = ConsumerInfo::list(self.streams.api(), stream.name()).await?;
        let exists = |names: &Names| {
            consumers
                .iter()
                .any(|it| it.name == names.consumer(Lane::Main))
        };
        if exists(&names) {
            return Ok(());
        }
        let application = application(subscription);
        let taken = subjects_of_others(&consumers, &application);
        if subjects::list_covers(&taken, &names.filter) {
            return self.create_later(stream, &names).await;
        }
        for sibling in self.overlapping_siblings(subscription) {
            if exists(&sibling) || subjects::list_covers(&taken, &sibling.filter) {
                continue;
            }
            // Its own process can still create it, and fails its own boot if not.
            if let Err(error) = self.create_first(&sibling, &application, &taken).await {
                tracing::warn!("another subscription on the channel could not be created: {error}");
            }
        }
        self.create_first(&names, &application, &taken).await
    }

    async fn create_first(&self, names: &Names, application: &str, taken: &[String]) -> Result<()> {
        let stream = self.streams.find_or_create(&names.filter).await?;
        let mut claim = Claim {
            application: application.to_owned(),
            ..Claim::default()
        };
        let mut start = Start::After(0);
        let taken: Vec<_> = taken
            .iter()
            .filter(|it| subjects::overlap(it, &names.filter))
            .cloned()
            .collect();
        if !taken.is_empty() && !self.streams.options().start_at_earliest {
            let counted =
                StreamInfo::fetch_counting(self.streams.api(), stream.name(), &names.filter)
                    .await?;
            let state = counted
                .ok_or_else(|| error::unavailable("the stream was deleted"))?
                .state;
            let (skipped, kept): (Vec<_>, Vec<_>) = state
                .subjects
                .iter()
                .partition(|(subject, _)| subjects::list_covers(&taken, subject));
            log_skipped(names, skipped.iter().map(|(_, count)| **count).sum());
            if kept.is_empty() {
                start = Start::After(state.last_seq);
            } else {
                claim.skip = taken;
                claim.skip_through = state.last_seq;
            }
        }
        // With too many subjects to list, it gets some history that it need not have.
        while serde_json::to_string(&claim)?.len() > MAX_DESCRIPTION {
            claim.skip.pop();
        }
        let description = serde_json::to_string(&claim)?;
        Consumers::new(self.streams, names)
            .create(stream.name(), Lane::Main, start, &description)
            .await
            .map(drop)
    }

    async fn create_later(&self, stream: &StreamInfo, names: &Names) -> Result<()> {
        // A work queue holds only what nobody has handled, and allows no other start.
        if self.streams.options().start_at_earliest || stream.config["retention"] == "workqueue" {
            return Consumers::new(self.streams, names)
                .create(stream.name(), Lane::Main, Start::After(0), "")
                .await
                .map(drop);
        }
        // The server does not count a stream that has very many subjects.
        let counted = StreamInfo::fetch_counting(self.streams.api(), stream.name(), &names.filter)
            .await
            .unwrap_or(None);
        Consumers::new(self.streams, names)
            .create(stream.name(), Lane::Main, Start::New, "")
            .await?;
        log_skipped(
            names,
            counted.map_or(0, |it| it.state.subjects.values().sum()),
        );
        Ok(())
    }

    /// Those that share a subject with the subscription, or with another of them.
    fn overlapping_siblings(&self, subscription: &Subscription) -> Vec<Names> {
        let mut others: Vec<_> = (subscription.siblings.iter())
            .filter(|it| !it.is_same(subscription))
            .filter(|it| names::subject(self.streams.options(), it.channel, it.pattern).is_ok())
            .map(|it| Names::new(self.streams.options(), it))
            .collect();
        let mut found = vec![Names::new(self.streams.options(), subscription)];
        while let Some(index) = others.iter().position(|other| {
            found
                .iter()
                .any(|it| subjects::overlap(&it.filter, &other.filter))
        }) {
            found.push(others.remove(index));
        }
        found.split_off(1)
    }
}

/// The same for every process that has the same subscriptions.
fn application(subscription: &Subscription) -> String {
    let all = subscription.siblings.iter().chain([subscription]);
    let all: std::collections::BTreeSet<_> = all.map(|it| (it.channel, it.name)).collect();
    let text: String = all
        .iter()
        .flat_map(|(channel, name)| [channel, " ", name, "\n"])
        .collect();
    format!("{:016x}", stable_hash(&text))
}

/// A consumer that is not durable is someone taking a look, and no subscription.
fn subjects_of_others(consumers: &[ConsumerInfo], application: &str) -> Vec<String> {
    let durable = consumers
        .iter()
        .filter(|it| it.config["durable_name"].is_string());
    let others = durable.filter(|it| Claim::of(it).application != application);
    let mut filters: Vec<_> = others.flat_map(ConsumerInfo::filters).collect();
    filters.sort();
    filters.dedup();
    filters
}

fn log_skipped(names: &Names, skipped: u64) {
    if skipped > 0 {
        tracing::info!(
            consumer = names.consumer(Lane::Main),
            skipped,
            "a new subscription skips earlier messages. `start_at_earliest(true)` would read them"
        );
    }
}
