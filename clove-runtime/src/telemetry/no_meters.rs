//! Stands in for `meters` without the `metrics` feature.

use crate::{Outcome, PublishError};

pub(crate) struct ConsumerMeters;
pub(crate) struct InFlight;

impl ConsumerMeters {
    pub(crate) fn new(_bus: &'static str, _consumer: &'static str) -> Self {
        Self
    }

    pub(crate) fn start(&self) -> InFlight {
        InFlight
    }

    pub(crate) fn count(&self, _outcome: &Outcome) {}

    pub(crate) fn deferred(&self) {}

    pub(crate) fn reconnecting(&self) {}

    pub(crate) fn dropped(&self, _count: usize) {}
}

#[derive(Default)]
pub(crate) struct PublishMeters(());

impl PublishMeters {
    pub(crate) fn count(&self, _bus: &'static str, _result: &Result<(), PublishError>) {}
}
