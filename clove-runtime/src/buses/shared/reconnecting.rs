//! A connection that many tasks share, and that is made again when it fails.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{BrokerError, BrokerErrorKind, Error, Result};

/// A failed attempt also answers whoever asks this soon after it.
const REMEMBER_FAILURE: Duration = Duration::from_millis(20);

/// Holds one connection. However many tasks find it missing, one of them dials.
pub(crate) struct Reconnecting<T> {
    current: Mutex<Option<Arc<T>>>,
    /// Locked while dialling.
    last_failure: tokio::sync::Mutex<Option<(Instant, BrokerError)>>,
}

impl<T> Default for Reconnecting<T> {
    fn default() -> Self {
        Self {
            current: None.into(),
            last_failure: None.into(),
        }
    }
}

impl<T> Reconnecting<T> {
    /// The connection, if there is one now.
    pub(crate) fn current(&self) -> Option<Arc<T>> {
        self.current.lock().clone()
    }

    /// The connection, made by `dial` if there is none. The caller sets the deadline.
    pub(crate) async fn get<F: Future<Output = Result<T>>>(
        &self,
        dial: impl FnOnce() -> F,
    ) -> Result<Arc<T>> {
        if let Some(connection) = self.current() {
            return Ok(connection);
        }
        let mut last_failure = self.last_failure.lock().await;
        if let Some(connection) = self.current() {
            return Ok(connection);
        }
        if let Some((_, cause)) = last_failure
            .as_ref()
            .filter(|(at, _)| at.elapsed() < REMEMBER_FAILURE)
        {
            return Err(cause.clone().into());
        }
        let dialled = Box::pin(dial()).await.map(Arc::new);
        *last_failure = dialled
            .as_ref()
            .err()
            .map(|error| (Instant::now(), remember(error)));
        *self.current.lock() = dialled.as_ref().ok().cloned();
        dialled
    }

    /// Lets go of the connection if `has_failed` says so. Whoever is using it keeps it until done.
    pub(crate) fn forget_if(&self, has_failed: impl FnOnce(&T) -> bool) {
        let _failed = self.current.lock().take_if(|current| has_failed(current));
    }
}

/// An `Error` cannot be cloned for each of those who ask.
fn remember(error: &Error) -> BrokerError {
    let kind = error
        .find()
        .map_or(BrokerErrorKind::NotSent, BrokerError::kind);
    BrokerError::new(kind, error)
}
