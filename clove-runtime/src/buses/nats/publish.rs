//! Publishes, waiting out a reconnect, a missing stream or a leader's election.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::locks::LocalLocks;
use super::streams::Streams;
use super::{error, names, subjects, wire};
use crate::adapter::Outgoing;
use crate::buses::shared::retry_until;
use crate::{BrokerError, BrokerErrorKind, Result};

const MAX_KNOWN_TOKENS: usize = 4096;
const PAUSE: Duration = Duration::from_millis(100);

/// What streams are known to take, by first token. A publish to any other subject would get no answer
/// if someone merely listens there.
#[derive(Default)]
struct KnownSubjects(Mutex<HashMap<String, Known>>);

#[derive(Default)]
struct Known {
    exact: HashSet<String>,
    patterns: Vec<String>,
}

impl KnownSubjects {
    fn has(&self, subject: &str) -> bool {
        self.0
            .lock()
            .get(subjects::first_token(subject))
            .is_some_and(|known| {
                known.exact.contains(subject)
                    || known
                        .patterns
                        .iter()
                        .any(|it| subjects::covers(it, subject))
            })
    }

    /// Notes which of a stream's subjects took `subject`.
    fn learn(&self, subject: &str, stream_subjects: Vec<String>) {
        let mut tokens = self.0.lock();
        if tokens.len() >= MAX_KNOWN_TOKENS {
            tokens.clear();
        }
        let known = tokens
            .entry(subjects::first_token(subject).to_owned())
            .or_default();
        match stream_subjects
            .into_iter()
            .find(|it| subjects::covers(it, subject))
        {
            Some(pattern) if pattern != subject => known.patterns.push(pattern),
            _ => drop(known.exact.insert(subject.to_owned())),
        }
    }

    fn forget(&self, subject: &str) {
        self.0.lock().remove(subjects::first_token(subject));
    }
}

pub(super) struct Publisher {
    streams: Arc<Streams>,
    known_subjects: KnownSubjects,
    /// Lets one of many publishes look a subject up, and the rest use its answer.
    lookups: LocalLocks,
}

impl Publisher {
    pub(super) fn new(streams: Arc<Streams>) -> Self {
        Self {
            streams,
            known_subjects: KnownSubjects::default(),
            lookups: LocalLocks::default(),
        }
    }

    pub(super) async fn publish(&self, message: &Outgoing) -> Result<(), BrokerError> {
        let api = self.streams.api();
        let subject = names::subject(self.streams.options(), message.channel(), false)?;
        let deadline = api.deadline();
        loop {
            // The client would keep it while it is disconnected, and send it after the caller has given up.
            if api.check_connected().is_err() || !self.known_subjects.has(&subject) {
                Box::pin(retry_until(deadline, || self.prepare(&subject)))
                    .await
                    .map_err(|error| BrokerError::not_sent(&error).with_source(error))?;
            }
            let headers = wire::outgoing(message);
            let stored = api
                .store(&subject, headers, message.body().clone(), deadline)
                .await;
            // After a refusal too, since a trim may make room.
            self.streams.trimmer().wake();
            let Err(error) = stored else { return Ok(()) };
            if matches!(
                error::kind(&error),
                BrokerErrorKind::NotSent | BrokerErrorKind::Unknown
            ) {
                // The stream may have lost the subject, or be gone.
                self.known_subjects.forget(&subject);
            }
            if !error::is_transient(&error) || Instant::now() + PAUSE * 2 >= deadline {
                return Err(error::to_broker_error(error));
            }
            sleep(PAUSE).await;
        }
    }

    async fn prepare(&self, subject: &str) -> Result<()> {
        self.streams.api().check_connected()?;
        let _turn = self.lookups.lock(&names::stream_for(subject)).await;
        if !self.known_subjects.has(subject) {
            let stream = self.streams.find_or_create(subject).await?;
            self.known_subjects.learn(subject, stream.subjects());
        }
        Ok(())
    }
}
