//! The next step after an error. Each door puts it in its own words, and names its own commands or tools.

use crate::MessageId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hint {
    /// It reads the same at every door.
    Words(String),
    /// It takes the command line or the config, and so a person.
    ForOwner(String),
    ListMail,
    ListRequests,
    /// Find out what has happened to this message.
    Why(MessageId),
    /// The id was a request's. This is its result's, if that is known.
    UseResultId(Option<MessageId>),
    /// It is set aside, and an ack dismisses it.
    Dismiss(MessageId),
    Reply(MessageId),
    Respond(MessageId),
    /// Send a tracked request in its place.
    SendRequest,
    /// Options of a request were given for something else.
    OnlyForRequests,
    NewKey,
    /// A request's result takes only a text and files.
    LeaveOutOptions,
    FetchAgain(MessageId),
    /// The message is claimed, and the caller has given no token.
    GiveToken,
    /// The caller has no claim on the message.
    ClaimFirst,
    /// A handoff is in doubt.
    SettleDispatch,
    /// Go on waiting for this request.
    WaitOn(MessageId),
    /// A late result of this request may still come.
    LookForLateResult(MessageId),
    /// Ask again for the result that this machine has refused.
    AskAgain(MessageId),
}

impl Hint {
    /// For the steps that no door words differently.
    pub fn as_words(&self) -> Option<&str> {
        match self {
            Self::Words(words) | Self::ForOwner(words) => Some(words),
            _ => None,
        }
    }
}

impl From<String> for Hint {
    fn from(words: String) -> Self {
        Self::Words(words)
    }
}

impl From<&str> for Hint {
    fn from(words: &str) -> Self {
        Self::Words(words.into())
    }
}
