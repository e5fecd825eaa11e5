//! The parts of a work record.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::{Period, Time};

use crate::envelope::RequestState;
use crate::{Code, Result};

/// One claim, from its start to its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attempt {
    pub number: usize,
    pub claimed_at: Time,
    pub lease: Period,
    /// `None` once it has been handed to an owner.
    pub lease_until: Option<Time>,
    pub resource_key: Option<String>,
    pub run: Option<Run>,
    pub handoff: Option<Handoff>,
    pub ending: Option<Ending>,
    pub ended_at: Option<Time>,
    pub error: Option<String>,
    /// It has counted towards `max_attempts`.
    pub counted: bool,
}

impl Attempt {
    pub fn new(lease: Period, resource_key: Option<String>, run: Option<Run>, now: Time) -> Self {
        Self {
            number: 0,
            claimed_at: now,
            lease,
            lease_until: None,
            resource_key,
            run,
            handoff: None,
            ending: None,
            ended_at: None,
            error: None,
            counted: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Ending {
    Finished,
    Released,
    /// It failed, and asked for a retry.
    Failed,
    Lapsed,
    /// Its run ended without an outcome.
    Held,
    /// A person overruled it.
    Resolved,
}

/// A worker's run of its command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    pub id: String,
    pub worker: String,
    pub status: RunStatus,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub error: Option<String>,
    /// The files that hold its output.
    pub artifacts: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum RunStatus {
    Starting,
    Running,
    NotStarted,
    Succeeded,
    Failed,
    TimedOut,
    /// Its worker was stopped or died.
    Interrupted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    pub reason: HoldReason,
    pub error: String,
    pub at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum HoldReason {
    OutcomeUnknown,
    DeliveryFailed,
    AttemptsExhausted,
    RunExitOnly,
    /// The store has gone back, so it may have been dealt with.
    Restored,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    /// One of the final states.
    pub state: RequestState,
    pub text: String,
    pub links: Vec<String>,
    pub files: Vec<PathBuf>,
    pub at: Time,
}

impl Outcome {
    pub(super) fn says_the_same(&self, other: &Self) -> bool {
        (self.state, &self.text, &self.links, self.files.len())
            == (other.state, &other.text, &other.links, other.files.len())
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HandoffState {
    Dispatching,
    DispatchUncertain,
    Dispatched,
}

/// A dispatcher passing its claim to the one owner who sees the work through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Handoff {
    pub state: HandoffState,
    pub owner: Option<String>,
    pub thread: Option<String>,
    pub host: Option<String>,
    pub project_path: Option<String>,
    pub project_id: Option<String>,
    /// Lets a dispatch in doubt be looked for at its target. No other message has the same.
    pub marker: Option<String>,
    pub notes: Option<serde_json::Value>,
    pub at: Time,
}

impl Handoff {
    /// This step, with what the last one recorded. A step may add to that, but not contradict it.
    pub(super) fn following(mut self, last: Option<&Self>) -> Result<Self> {
        if let Some(last) = last {
            if last.state == HandoffState::Dispatched || self.state < last.state {
                return Err(Code::WrongState.because(format!("its handoff is already {}", last.state)));
            }
            for (name, new, old) in [
                ("owner", &mut self.owner, &last.owner),
                ("thread", &mut self.thread, &last.thread),
                ("host", &mut self.host, &last.host),
                ("project path", &mut self.project_path, &last.project_path),
                ("project id", &mut self.project_id, &last.project_id),
                ("marker", &mut self.marker, &last.marker),
            ] {
                if let Some(old) =
                    old.as_ref().filter(|old| new.get_or_insert_with(|| (*old).clone()) != *old)
                {
                    return Err(Code::Conflict.because(format!("the handoff's {name} is already '{old}'")));
                }
            }
            self.notes = self.notes.or_else(|| last.notes.clone());
        }
        if self.state == HandoffState::Dispatched && self.owner.is_none() {
            return Err(Code::Usage.because("a dispatched handoff needs its --owner"));
        }
        Ok(self)
    }
}

pub const WHY_HELD: &str = "the store was restored, and this may have been dealt with since";
