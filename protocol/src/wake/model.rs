//! What is shown of a wake, and what an adapter reports.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use tailpost_config::Time;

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
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum WakeState {
    /// Not yet tried.
    Due,
    /// Stored before the adapter starts.
    Running,
    /// It failed, and will be tried again.
    Retry,
    /// Held back by quiet hours or the rate limit, until `catch_up` may have it.
    Deferred,
    /// A bridge has a receipt for it, but has not yet seen it arrive.
    Enqueued,
    Delivered,
    Failed,
    /// It may or may not have run, so it is not run again.
    Uncertain,
    /// The message no longer needed it.
    Skipped,
    /// The store has been restored, so it may have run. It waits to be released.
    Held,
}

impl WakeState {
    /// Whether a person should look.
    pub fn is_trouble(self) -> bool {
        matches!(self, Self::Failed | Self::Uncertain)
    }

    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Due | Self::Running | Self::Retry)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Wake {
    pub state: WakeState,
    pub adapter: String,
    pub attempts: u32,
    pub at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
}

/// How one run of an adapter ended. Its text is ours, never the adapter's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WakeOutcome {
    Delivered,
    /// `wait` is what the other end asked for.
    Failed {
        error: String,
        wait: Option<Duration>,
    },
    Uncertain(String),
    /// Certainly unsent. It is tried again for as long as the message waits.
    Later(String),
    /// With the receipt.
    Enqueued(String),
}

impl WakeOutcome {
    pub fn failed(error: impl Into<String>) -> Self {
        Self::Failed { error: error.into(), wait: None }
    }
}
