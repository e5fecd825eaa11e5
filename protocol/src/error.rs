//! The one error that reaches users, peers and agents: a stable code, the cause, and the next step.

use std::{fmt, io};

use serde::Serialize;
use serde_json::Value;
use tailpost_config::access::Refused;

use crate::Hint;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Programs may rely on these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    /// The arguments make no sense.
    Usage,
    HomeMissing,
    /// The home belongs to another user, or is on a network file system.
    HomeUnfit,
    BadConfig,
    /// A config value would be overwritten without `--replace`.
    AlreadySet,
    NotFound,
    /// A short name or an id prefix fits several.
    Ambiguous,
    UnknownAgent,
    UnknownPeer,
    /// The thing is not in a state that allows this.
    WrongState,
    BadEnvelope,
    TooLarge,
    /// The envelope's `to` is another machine.
    Misdirected,
    /// The envelope's `from` is not the caller.
    WrongSender,
    /// The access policy refuses the caller.
    Forbidden,
    /// The id is taken by other content.
    Conflict,
    /// The sender has too much waiting here.
    OverQuota,
    DiskFull,
    /// The receiver refused the message.
    Refused,
    Unreachable,
    Timeout,
    TailscaleUnavailable,
    /// tailscaled is on another tailnet than the rules were written for.
    TailnetChanged,
    WakeFailed,
    /// A file is not what its message says, or something else has its name.
    BadFile,
    /// A request ended otherwise than `completed`.
    NotCompleted,
    /// A request's deadline has passed, and its outcome is unknown.
    TimedOut,
    /// A request certainly did not arrive.
    NeverRan,
    /// The request key was first used for another recipient or content.
    RequestKeyConflict,
    UnknownRole,
    /// The agent has `allow_replies` off.
    RepliesDisabled,
    /// No agent has the role, or several have.
    RoleUnresolved,
    NothingToClaim,
    /// The message is claimed, and no token was given.
    TokenRequired,
    StaleToken,
    /// The worker that a wait was following has gone.
    OccupantGone,
    /// Another worker has taken its place.
    RunReplaced,
    /// Nobody has claimed the message for a lease period.
    WaitStalled,
    DaemonRunning,
    PortTaken,
    /// systemd or launchd refused.
    ServiceFailed,
    /// `doctor` has found an error.
    Unhealthy,
    StoreTooNew,
    /// The database or a file could not be read or written.
    Storage,
    /// The command's own output could not be written.
    OutputFailed,
    /// A fault in tailpost itself.
    Internal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Parts>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts {
    pub code: Code,
    pub message: String,
    pub hint: Option<Hint>,
    /// For the caller's program. Nothing in tailpost reads them back.
    pub details: Option<Value>,
    pub cause: Option<Cause>,
    /// The access rule's own verdict, where one has refused a peer.
    pub refused: Option<Refused>,
}

/// Why storage failed. It decides whether to try again, to go on without one row, or to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// One row cannot be read, or cannot be changed as it should.
    Row,
    /// Another process holds a lock.
    Busy,
    /// The system failed to read or write, or is short of something.
    System,
    /// The store's files are no longer the ones that were opened.
    Replaced,
    Damage,
}

impl Cause {
    pub fn because(self, message: impl fmt::Display) -> Error {
        Code::Storage.because(message).caused_by(self)
    }
}

impl Code {
    pub fn because(self, message: impl fmt::Display) -> Error {
        Error(Box::new(Parts {
            code: self,
            message: message.to_string(),
            hint: None,
            details: None,
            cause: None,
            refused: None,
        }))
    }
}

impl Error {
    /// Adds the next step.
    pub fn hint(mut self, hint: impl Into<Hint>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// Adds a next step that takes the command line or the config, and so a person.
    pub fn owner_hint(self, step: impl Into<String>) -> Self {
        self.hint(Hint::ForOwner(step.into()))
    }

    pub fn caused_by(mut self, cause: Cause) -> Self {
        self.0.cause = Some(cause);
        self
    }

    pub fn refused_by(mut self, verdict: Refused) -> Self {
        self.0.refused = Some(verdict);
        self
    }

    /// As programs get it. `words` are the door's own for the hint.
    pub fn to_json(&self, words: impl FnOnce(&Hint) -> String) -> Value {
        let mut json = serde_json::json!({"code": self.code, "message": self.message});
        if let Some(hint) = &self.hint {
            json["hint"] = words(hint).into();
        }
        if let Some(details) = &self.details {
            json["details"] = details.clone();
        }
        json
    }

    /// Whether this machine has failed, as opposed to having refused what it was asked.
    pub fn is_own_fault(&self) -> bool {
        matches!(self.code, Code::Storage | Code::Internal)
    }

    pub fn reworded(mut self, message: String) -> Self {
        self.0.message = message;
        self
    }

    pub fn recoded(mut self, code: Code) -> Self {
        self.0.code = code;
        self
    }

    pub fn details(mut self, details: impl Serialize) -> Self {
        self.0.details = serde_json::to_value(details).ok();
        self
    }

    /// Whether the same may work later, with nobody's help.
    pub fn may_pass(&self) -> bool {
        self.code == Code::DiskFull || matches!(self.cause, Some(Cause::Busy | Cause::System))
    }

    /// Whether it is owed to the one thing that was being read or done, so that others would not meet it.
    pub fn is_isolated(&self) -> bool {
        match self.code {
            Code::Storage | Code::Internal => self.cause == Some(Cause::Row),
            Code::DiskFull | Code::StoreTooNew => false,
            _ => true,
        }
    }
}

impl std::ops::Deref for Error {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

pub fn disk_full(cause: impl fmt::Display) -> Error {
    Code::DiskFull.because(cause).hint("free some space on the disk that holds tailpost's home")
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => disk_full(error),
            io::ErrorKind::NotFound
            | io::ErrorKind::PermissionDenied
            | io::ErrorKind::AlreadyExists
            | io::ErrorKind::NotADirectory
            | io::ErrorKind::IsADirectory
            | io::ErrorKind::InvalidInput
            | io::ErrorKind::InvalidData
            | io::ErrorKind::InvalidFilename => Code::Storage.because(error),
            _ => Cause::System.because(error),
        }
    }
}

pub fn damaged(how: impl fmt::Display) -> Error {
    Cause::Damage.because(format!("the store is damaged: {how}")).owner_hint("stop the daemon, save what is left with `tailpost backup FILE --salvage`, and restore that or an earlier backup",
    )
}

/// For JSON that tailpost has written itself, and that does not read back.
pub fn unreadable_json(error: impl fmt::Display) -> Error {
    Cause::Row.because(format!("stored JSON is unreadable: {error}"))
}

/// For what cannot happen unless tailpost has a fault.
pub fn bug(what: impl fmt::Display) -> Error {
    Code::Internal.because(what)
}

impl From<tailpost_config::Invalid> for Error {
    fn from(error: tailpost_config::Invalid) -> Self {
        Code::Usage.because(error)
    }
}
