//! A message as work.

mod authority;
mod machine;
mod model;
mod worker;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use authority::Authority;
pub use machine::{Act, Work, stale};
pub use model::{
    Attempt, Ending, Handoff, HandoffState, Hold, HoldReason, Outcome, Run, RunStatus, WHY_HELD,
};
pub use worker::{Bar, Worker};

/// Where a message stands as work.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    Deserialize,
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Ready,
    Claimed,
    /// It waits for a person's decision.
    Held,
    Done,
    /// Its wake level is `none`.
    Archived,
    /// Not work, and never listed: a response to one of our requests.
    Response,
    /// Only its id and a hash are left, so that a repeat is still known.
    Pruned,
}

impl State {
    pub const PENDING: &[Self] = &[Self::Ready, Self::Claimed, Self::Held];
    pub const LISTED: &[Self] = &[Self::Ready, Self::Claimed, Self::Held, Self::Done, Self::Archived];

    pub fn is_pending(self) -> bool {
        Self::PENDING.contains(&self)
    }
}
