//! What a sender is told of who will see to its message.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::wake::Decision;
use tailpost_config::{AgentName, WakeLevel, text};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WakeReport {
    pub effective: WakeLevel,
    pub reason: Cow<'static, str>,
    /// The level is `now`, but the agent has nothing to wake it with.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_adapter: bool,
    /// A worker is running that takes it, with no need of a wake.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub worker: bool,
    /// The receiver has no agent of that name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unknown_agent: bool,
    /// Which of its agents was likely meant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nearest_agent: Option<AgentName>,
}

impl WakeReport {
    /// Adds that there is no such agent. The reason says so too, since that is all that 0.1.0 shows.
    pub fn for_unknown(self, agent: &AgentName, nearest_agent: Option<AgentName>) -> Self {
        let step = format!("unknown agent '{agent}': nobody woken");
        let reason = match &*self.reason {
            "" | Decision::AS_REQUESTED => step,
            reason if reason.contains(&step) => reason.into(),
            reason => format!("{reason}; {step}"),
        };
        Self { reason: reason.into(), unknown_agent: true, nearest_agent, ..self }
    }
}

impl From<Decision> for WakeReport {
    fn from(wake: Decision) -> Self {
        Self { effective: wake.effective, reason: wake.reason, ..Self::default() }
    }
}

/// The agent that `typed` most resembles, if any is close. Every machine has `operator`.
pub fn nearest_agent<'a>(
    typed: &AgentName,
    known: impl IntoIterator<Item = &'a AgentName>,
) -> Option<AgentName> {
    let names = known.into_iter().map(AgentName::as_str).chain(["operator"]);
    text::nearest(typed.as_str(), names)?.parse().ok()
}
