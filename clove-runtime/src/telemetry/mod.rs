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
