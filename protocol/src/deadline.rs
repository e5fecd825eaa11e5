//! Deadlines as data.

use tailpost_config::Time;

/// Each thing that the passing of time alone can change. Of two that are due together, the first goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Queued mail is given up on.
    OutboxExpiry,
    /// A request is overdue, or its asker is to be told that it never ran.
    Request,
    /// A lease lapses, or a retry becomes ready.
    Work,
}

impl Timer {
    pub const ALL: [Self; 3] = [Self::OutboxExpiry, Self::Request, Self::Work];
}

/// When a duty is next to be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// Whatever the clock says, and before all that has a time.
    Now,
    At(Time),
    Never,
}

impl Due {
    /// The moment to sleep until. For [`Self::Now`] it is long past.
    pub fn time(self) -> Option<Time> {
        match self {
            Self::Now => Some(Time::from_millis(0)),
            Self::At(at) => Some(at),
            Self::Never => None,
        }
    }
}
