//! What a consumer subscribes to.

/// What one consumer subscribes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subscription {
    /// The channel, or a selector in the broker's own syntax.
    pub channel: &'static str,
    /// Whether `channel` is a selector.
    pub pattern: bool,
    /// The subscriber's durable identity. Replicas share it, and share its messages.
    pub name: &'static str,
    /// How many handlers run at once. Clove enforces it.
    pub max_in_flight: usize,
    /// Whether one replica is active at a time: the one that holds the source's `lock`.
    pub exclusive: bool,
    /// Whether messages with one key are handled in order. Such a subscription is exclusive too.
    pub ordered: bool,
    /// Every subscription that the application has on this bus, also those that `only` and `except`
    /// leave to other processes. It may be empty, and its items have no siblings of their own.
    ///
    /// What was published while a channel had no subscription is kept for all of these that read
    /// it. So an adapter that creates a channel's first subscription creates these too.
    pub siblings: &'static [Subscription],
}

impl Subscription {
    /// A subscription to one channel, with one handler at a time.
    pub const fn new(channel: &'static str, name: &'static str) -> Self {
        Self {
            channel,
            pattern: false,
            name,
            max_in_flight: 1,
            exclusive: false,
            ordered: false,
            siblings: &[],
        }
    }

    /// Whether the two share their messages, however else they are set up.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.channel, self.pattern, self.name) == (other.channel, other.pattern, other.name)
    }
}
