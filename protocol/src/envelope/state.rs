//! What a response says of its request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RequestState {
    /// No response yet.
    #[default]
    Pending,
    Received,
    Running,
    /// The outcome is unknown. Only a final state replaces this.
    TimedOut,
    Completed,
    Failed,
    Rejected,
    Blocked,
}

impl RequestState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Rejected | Self::Blocked)
    }

    /// The `kind` of a response with this state.
    pub fn kind(self) -> &'static str {
        if matches!(self, Self::Received | Self::Running) { "request-receipt" } else { "request-result" }
    }
}
