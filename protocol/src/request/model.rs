//! What each side knows of a request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tailpost_config::{Time, text};

use super::ending::{self, RequestEnding};
use super::progress::Progress;
use crate::MessageId;
use crate::clock::Skew;
use crate::outbox::LineId;

/// The asker chooses the words.
const LONGEST_REASON: usize = 400;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    Deserialize,
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Incoming,
    Outgoing,
}

/// One side's knowledge of a request. Its envelope is in the inbox or the outbox.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its place in the list of requests, or 0 if it was not read from there.
    pub row: i64,
    pub id: MessageId,
    pub direction: Direction,
    pub deadline: Time,
    pub progress: Progress,
    /// The latest response, whole.
    pub latest: Option<Box<RawValue>>,
    pub notes: Notes,
    /// When the clock next changes something about it.
    pub due_at: Option<Time>,
    /// The line whose peer should be asked for news.
    pub poll: Option<LineId>,
    /// It is overdue, and no timeout is stored until the peer has been asked, or tried in vain until this.
    pub ask_until: Option<Time>,
}

/// Bookkeeping that is no part of the request's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// The asker wants a notice when it ends.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub notify: bool,
    /// The ending that the last notice told of.
    #[serde(deserialize_with = "ending::read_stored", skip_serializing_if = "Option::is_none")]
    pub notified: Option<RequestEnding>,
    /// That notice. It only points to the request, which is not pruned until it has been read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<MessageId>,
    /// A response has come unasked, so the way back is open.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pushed: bool,
    /// How far ahead of ours the peer's clock has shown itself to be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_ahead: Option<u64>,
    /// By how much the request's `ts` was moved to fit the peer's clock.
    #[serde(skip_serializing_if = "Skew::is_zero")]
    pub skew: Skew,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<ResultRefusal>,
    /// The answerer's responses that were put in the outbox.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub queued: Vec<MessageId>,
    /// The responses before the result that the asker still keeps, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<MessageId>,
    /// The first of those that came after it, so that a repeat is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub overtaken: Vec<MessageId>,
    /// The store has gone back. The answerer's next response has at least this `seq`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_seq: Option<i64>,
    /// The store has gone back, so the asker may already have been told of the ending.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub maybe_notified: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ResultRefusal {
    pub at: Time,
    pub reason: String,
    /// The asker has taken the result since.
    pub overcome: bool,
}

impl Request {
    pub fn new(id: &MessageId, direction: Direction, deadline: Time) -> Self {
        Self {
            row: 0,
            id: id.clone(),
            direction,
            deadline,
            progress: Progress::default(),
            latest: None,
            notes: Notes::default(),
            due_at: Some(deadline),
            poll: None,
            ask_until: None,
        }
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        now >= self.deadline && !self.progress.state.is_final()
    }

    /// Whether a response has come unasked.
    pub fn has_been_pushed_to(&self) -> bool {
        self.notes.pushed
    }

    pub fn next_seq(&self) -> i64 {
        self.progress.seq.saturating_add(1).max(self.notes.least_seq.unwrap_or(0))
    }

    /// The asker has refused the result. Gives whether this is news.
    pub fn handle_refusal(&mut self, reason: &str, now: Time) -> bool {
        let reason = text::prefix(reason, LONGEST_REASON);
        let is_news = self.notes.refusal.as_ref().is_none_or(|known| known.reason != reason);
        if is_news {
            self.notes.refusal = Some(ResultRefusal { at: now, reason: reason.into(), overcome: false });
        }
        is_news
    }

    pub fn has_been_refused(&self) -> bool {
        self.notes.refusal.is_some()
    }

    /// Whether its result has been refused, and not taken since.
    pub fn stands_refused(&self) -> bool {
        self.notes.refusal.as_ref().is_some_and(|refusal| !refusal.overcome)
    }

    /// Whether a poll for news after `seq` settles a doubt that its responses have arrived.
    pub fn is_confirmed_by(&self, seq: i64) -> bool {
        seq >= self.progress.seq && (!self.notes.queued.is_empty() || self.stands_refused())
    }
}
