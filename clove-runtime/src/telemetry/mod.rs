//! Metrics and spans. Each has a twin that does little or nothing, for when its feature is off.

#[cfg(feature = "metrics")]
mod meters;
#[cfg(not(feature = "metrics"))]
mod no_meters;
#[cfg(feature = "otel")]
mod otel;
#[cfg(not(feature = "otel"))]
mod plain_spans;

#[cfg(feature = "metrics")]
pub(crate) use meters::*;
#[cfg(not(feature = "metrics"))]
pub(crate) use no_meters::*;
#[cfg(feature = "otel")]
pub(crate) use otel::*;
#[cfg(not(feature = "otel"))]
pub(crate) use plain_spans::*;

use crate::subscription::Subscription;

/// What names a consumer in logs, spans and metrics.
#[derive(Clone, Copy)]
pub(crate) struct Labels {
    pub(crate) name: &'static str,
    pub(crate) bus: &'static str,
    #[cfg_attr(not(feature = "otel"), expect(dead_code))]
    pub(crate) system: &'static str,
    pub(crate) subscription: Subscription,
}
