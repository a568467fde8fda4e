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
    /// The throttle wants no messages for now. `quarantine_due` says where it goes next.
    Paused { quarantine_due: bool },
    /// It is another replica's turn.
    Standby,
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
    Pause,
    Resume,
    BeginTurn,
    EndTurn,
    Drain,
    Stop,
    HandlersGone,
}

impl Gate {
    pub(super) fn after(self, event: Event) -> Self {
        use Event::*;
        use Gate::*;
        match (self, event) {
            (Stopped, _) | (_, HandlersGone) => Stopped,
            (Stopping, _) | (_, Stop) | (Draining, EndTurn) => Stopping,
            (_, Drain) => Draining,
            (_, EndTurn) => Standby,
            (Open, WaitedTooLong) | (Standby, BeginTurn) => Releasing,
            (Releasing, Cleared) => Open,
            (Open | Releasing | Quarantine, QuarantineDue) => Clearing,
            (Clearing, Cleared) => Quarantine,
            (Quarantine, QuarantineEmpty) => Releasing,
            (Open | Releasing, Pause) => Paused {
                quarantine_due: false,
            },
            (Clearing | Quarantine, Pause) => Paused {
                quarantine_due: true,
            },
            (Paused { .. }, QuarantineDue) => Paused {
                quarantine_due: true,
            },
            (
                Paused {
                    quarantine_due: false,
                },
                Resume,
            ) => Releasing,
            (
                Paused {
                    quarantine_due: true,
                },
                Resume,
            ) => Clearing,
            _ => self,
        }
    }

    pub(super) fn demand(self, window: usize) -> Demand {
        match self {
            Self::Open | Self::Draining => Demand::Open { window },
            Self::Stopping | Self::Stopped => Demand::Stopping,
            _ => Demand::Paused,
        }
    }

    pub(super) fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::Draining)
    }

    /// Whether this replica is leaving the subscription to others.
    pub(super) fn is_leaving(self) -> bool {
        matches!(self, Self::Standby | Self::Stopping | Self::Stopped)
    }

    /// Whether a batch that is not full should run now, because no more messages are coming soon.
    pub(super) fn hurries_batches(self) -> bool {
        !matches!(self, Self::Open | Self::Releasing)
    }
}
