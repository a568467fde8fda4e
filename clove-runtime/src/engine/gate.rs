//! Whether a subscription takes messages from its broker, and gives them to its handlers.

/// What the engine wants from a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Demand {
    /// Messages, as far as there is room.
    #[non_exhaustive]
    Open {
        /// The most that should be unsettled at once, for a broker that pushes up to a limit.
        window: usize,
    },
    /// None for now.
    Paused,
    /// None ever again.
    Stopping,
}

/// The state of one subscription in one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gate {
    /// Reading and handling.
    Open,
    /// Releasing what waits for a handler. Then it opens again.
    Releasing,
    /// Releasing what waits and moving suspects to the quarantine, before `Quarantine`.
    Clearing,
    /// Handling messages from the quarantine, and no others.
    Quarantine,
    /// Shutting down, and still reading, because the backlog would die with the process.
    Draining,
    /// Shutting down: releasing what waits, and finishing what runs.
    Stopping,
    /// The handlers are gone. The source closes once everything is settled.
    Stopped,
}

/// What moves a [`Gate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    WaitedTooLong,
    QuarantineDue,
    /// Nothing more is on its way from the broker, and all that had to go back has.
    Cleared,
    QuarantineEmpty,
    Drain,
    Stop,
    HandlersGone,
}

impl Gate {
    pub(super) fn after(self, event: Event) -> Self {
        match (self, event) {
            (Self::Stopped, _) | (_, Event::HandlersGone) => Self::Stopped,
            (Self::Stopping, _) | (_, Event::Stop) => Self::Stopping,
            (_, Event::Drain) => Self::Draining,
            (Self::Open, Event::WaitedTooLong) => Self::Releasing,
            (Self::Open | Self::Releasing | Self::Quarantine, Event::QuarantineDue) => {
                Self::Clearing
            }
            (Self::Releasing, Event::Cleared) => Self::Open,
            (Self::Clearing, Event::Cleared) => Self::Quarantine,
            (Self::Quarantine, Event::QuarantineEmpty) => Self::Releasing,
            _ => self,
        }
    }

    pub(super) fn demand(self, window: usize) -> Demand {
        match self {
            Self::Open | Self::Draining => Demand::Open { window },
            Self::Releasing | Self::Clearing | Self::Quarantine => Demand::Paused,
            Self::Stopping | Self::Stopped => Demand::Stopping,
        }
    }

    pub(super) fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::Draining)
    }

    /// Whether messages that wait go back to the broker, and not to a handler.
    pub(super) fn releases(self) -> bool {
        matches!(self, Self::Releasing | Self::Clearing | Self::Stopping | Self::Stopped)
    }

    /// Whether a batch that is not full should run now, because no more messages are coming soon.
    pub(super) fn hurries_batches(self) -> bool {
        !matches!(self, Self::Open | Self::Releasing)
    }
}
