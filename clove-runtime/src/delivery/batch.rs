//! Handlers that take many messages at once.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{error, fmt};

use crate::error::catching_now;
use crate::{Error, Message, Result};

/// A consumer's `batch(..)` option.
#[derive(Clone, Copy, Debug)]
pub struct BatchPolicy {
    /// The most messages in one call.
    pub size: usize,
    /// The longest that the first of them waits for the rest.
    pub wait: Duration,
}

/// The messages of one call, as they are sorted into those that the handler gets and those it does not.
pub struct Batch {
    /// At first all of them, and after `decode` the handler's.
    messages: Vec<Message>,
    /// For each message, why it never reached the handler.
    undecoded: Vec<Option<Error>>,
}

impl Batch {
    pub(super) fn new(messages: Vec<Message>) -> Self {
        Self {
            undecoded: messages.iter().map(|_| None).collect(),
            messages,
        }
    }

    /// The payloads that decode, and their messages.
    pub fn decode<T>(&mut self, decode: impl Fn(&Message) -> Result<T>) -> (Vec<T>, &[Message]) {
        let (mut payloads, mut slots) = (
            Vec::with_capacity(self.messages.len()),
            self.undecoded.iter_mut(),
        );
        self.messages.retain(|message| {
            let error = catching_now(|| decode(message))
                .map(|payload| payloads.push(payload))
                .err();
            let is_kept = error.is_none();
            if let Some(slot) = slots.next() {
                *slot = error;
            }
            is_kept
        });
        (payloads, &self.messages)
    }

    /// Each message's error, in the order that they came, given what the handler returned.
    pub(super) fn errors<'a>(
        &'a self,
        returned: Option<&'a Error>,
    ) -> impl Iterator<Item = Option<&'a Error>> {
        // With an index out of range there is no telling which was meant, so all fail.
        let singles = returned
            .and_then(Error::find::<BatchError>)
            .filter(|it| it.0.keys().all(|&index| index < self.messages.len()));
        let mut positions = 0..;
        self.undecoded.iter().map(move |undecoded| {
            undecoded.as_ref().or_else(|| {
                positions.next().and_then(|position| {
                    singles.map_or(returned, |singles| singles.0.get(&position))
                })
            })
        })
    }
}

/// Fails single messages of a batch. The others are acked.
///
/// ```
/// # use clove_runtime::{BatchError, Result, reject};
/// fn store(totals: Vec<f64>) -> Result<()> {
///     let mut failed = BatchError::default();
///     for (index, total) in totals.iter().enumerate() {
///         if *total < 0.0 {
///             failed.add(index, reject("negative total"));
///         }
///     }
///     failed.into_result()
/// }
/// ```
#[derive(Debug, Default)]
pub struct BatchError(BTreeMap<usize, Error>);

impl BatchError {
    /// Fails the payload at `index` in the handler's `Vec`, as if a handler had returned `error` for it.
    pub fn add(&mut self, index: usize, error: impl Into<Error>) {
        self.0.insert(index, error.into());
    }

    /// What the handler returns: `Ok` if nothing was added.
    pub fn into_result(self) -> Result<()> {
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(self.into())
        }
    }
}

impl fmt::Display for BatchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} message(s) of a batch failed", self.0.len())?;
        self.0.last_key_value().map_or(Ok(()), |(index, error)| {
            write!(f, ", the last at index {index}: {error}")
        })
    }
}

impl error::Error for BatchError {}
