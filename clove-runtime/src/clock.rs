//! Times that a message carries from one process to another.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

/// Milliseconds since 1970, by the wall clock. The present also moves on with tokio's paused clock,
/// so that a test need not wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WallTime(NonZeroU64);

impl WallTime {
    pub(crate) fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub(crate) fn after(delay: Duration) -> Self {
        let skipped = tokio::time::Instant::now()
            .into_std()
            .duration_since(std::time::Instant::now());
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + skipped + delay;
        Self(NonZeroU64::MIN.saturating_add(since_1970.as_millis() as u64))
    }

    /// Zero if `earlier` is not.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.get().saturating_sub(earlier.0.get()))
    }

    pub(crate) fn from_header(text: &str) -> Option<Self> {
        text.parse().ok().map(Self)
    }

    pub(crate) fn to_header(self) -> String {
        self.0.to_string()
    }
}
