//! Publishes, waiting out a reconnect, a missing stream or a leader's election.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::api::Fault;
use super::{Shared, names, subjects, wire};
use crate::adapter::Outgoing;
use crate::buses::shared::retry_until;
use crate::{PublishError, Result};

const MAX_KNOWN_TOKENS: usize = 4096;
const PAUSE: Duration = Duration::from_millis(100);

/// What streams are known to take, by first token. A publish to any other subject would get no answer
/// if someone merely listens there.
#[derive(Default)]
pub(super) struct KnownSubjects(Mutex<HashMap<String, Known>>);

#[derive(Default)]
struct Known {
    exact: HashSet<String>,
    patterns: Vec<String>,
}

impl KnownSubjects {
    fn has(&self, subject: &str) -> bool {
        self.0.lock().get(subjects::first_token(subject)).is_some_and(|known| {
            known.exact.contains(subject)
                || known.patterns.iter().any(|it| subjects::covers(it, subject))
        })
    }

    /// Notes which of a stream's subjects took `subject`.
    fn learn(&self, subject: &str, stream_subjects: Vec<String>) {
        let mut tokens = self.0.lock();
        if tokens.len() >= MAX_KNOWN_TOKENS {
            tokens.clear();
        }
        let known = tokens.entry(subjects::first_token(subject).to_owned()).or_default();
        match stream_subjects.into_iter().find(|it| subjects::covers(it, subject)) {
            Some(pattern) if pattern != subject => known.patterns.push(pattern),
            _ => drop(known.exact.insert(subject.to_owned())),
        }
    }

    fn forget(&self, subject: &str) {
        self.0.lock().remove(subjects::first_token(subject));
    }
}

impl Shared {
    pub(super) async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        let channel = message.channel();
        let subject = names::subject(&self.options, channel, false)
            .map_err(|flaw| PublishError::invalid(channel, flaw))?;
        let deadline = self.api.deadline();
        loop {
            // The client would keep it while it is disconnected, and send it after the caller has given up.
            if self.api.check_connected().is_err() || !self.known_subjects.has(&subject) {
                Box::pin(retry_until(deadline, || self.prepare(&subject)))
                    .await
                    .map_err(|error| PublishError::not_stored(channel, error))?;
            }
            let headers = wire::outgoing(&message);
            let Err(fault) =
                self.api.store(&subject, headers, message.body().clone(), deadline).await
            else {
                self.trimmer.wake();
                return Ok(());
            };
            match fault {
                Fault::TooLarge(_) => return Err(PublishError::invalid(channel, fault)),
                Fault::NoAnswer(_) => {
                    self.known_subjects.forget(&subject);
                    return Err(PublishError::unknown(channel, fault));
                }
                // The stream has no leader, has lost the subject or is gone.
                Fault::NoResponders => self.known_subjects.forget(&subject),
                // A trim may make room.
                Fault::Refused { .. } | Fault::Unavailable(_) => self.trimmer.wake(),
            }
            if !fault.is_transient() || Instant::now() + PAUSE * 2 >= deadline {
                return Err(PublishError::not_stored(channel, fault));
            }
            sleep(PAUSE).await;
        }
    }

    async fn prepare(&self, subject: &str) -> Result<()> {
        self.api.check_connected()?;
        let _turn = self.stream_locks.lock(&names::stream_for(subject)).await;
        if !self.known_subjects.has(subject) {
            let stream = self.stream_for_locked(subject).await?;
            self.known_subjects.learn(subject, stream.subjects());
        }
        Ok(())
    }
}
