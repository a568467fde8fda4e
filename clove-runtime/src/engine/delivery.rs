//! A message in this process's hands.

use crate::Message;

/// A message, with what the broker needs to settle it.
#[derive(Clone, Debug)]
pub struct Delivery<R> {
    /// What the handler sees.
    pub message: Message,
    /// The adapter's own handle on it, such as an entry id or a delivery tag.
    pub receipt: R,
}
