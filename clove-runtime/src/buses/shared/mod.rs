//! What more than one broker's adapter needs.

mod deadline;
pub(super) mod envelope;
mod pending_setup;
mod reconnecting;

pub(super) use deadline::{check_durations, retry_until, with_timeout};
pub(super) use pending_setup::PendingSetup;
pub(super) use reconnecting::Reconnecting;

/// A hash (FNV-1a) that never changes, for names that a broker stores.
pub(super) fn stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
