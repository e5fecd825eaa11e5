//! The keys of `agents.NAME`.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Adapter, AgentName, Period, Rule, UserPath, WakeLevel};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    /// Wakes this agent.
    pub wake_adapter: Option<Adapter>,
    /// The most that any sender may disturb it.
    pub wake_max: Option<WakeLevel>,
    /// Replaces the top-level `wake_rate` for this agent.
    pub wake_rate: Option<u32>,
    /// If set, only peers that match one of these rules may write to it.
    pub accept_from: Option<Vec<Rule>>,
    /// What `send --role` finds it by.
    pub roles: Vec<String>,
    /// What becomes of a message whose claim lapses, or whose worker dies.
    pub on_lease_expiry: OnLeaseExpiry,
    /// How often a message is tried before it is held as `attempts-exhausted`.
    pub max_attempts: NonZeroU32,
    /// The wait before a first retry. Each further one is twice as long.
    pub retry_backoff: Period,
    /// The agent on this machine that gets a notice of each failure and hold.
    #[serde(deserialize_with = "local_agent")]
    pub escalate_to: Option<AgentName>,
    /// If false, nothing is sent in its name or from its runs, no command answers its mail, and a tracked request is answered `blocked` without a wake.
    pub allow_replies: bool,
    /// Folders that its MCP server may attach files from, besides its working directory.
    pub file_roots: Vec<UserPath>,
    /// Kinds of message that do not go to `wake_adapter`.
    pub excluded_kinds: Vec<String>,
    /// The `exec` adapter that gets those instead.
    pub excluded_kind_adapter: Option<Adapter>,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            wake_adapter: None,
            wake_max: None,
            wake_rate: None,
            accept_from: None,
            roles: Vec::new(),
            on_lease_expiry: OnLeaseExpiry::Hold,
            max_attempts: const { NonZeroU32::new(3).unwrap() },
            retry_backoff: Period::seconds(30),
            escalate_to: None,
            allow_replies: true,
            file_roots: Vec::new(),
            excluded_kinds: Vec::new(),
            excluded_kind_adapter: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnLeaseExpiry {
    /// It is held as `outcome-unknown` until a person decides.
    Hold,
    /// It is handed out again, so its work must be safe to repeat.
    Requeue,
}

/// An agent's name, with or without the `@` that an address has.
fn local_agent<'de, D: Deserializer<'de>>(value: D) -> Result<Option<AgentName>, D::Error> {
    let name = Option::<String>::deserialize(value)?;
    name.map(|name| name.strip_prefix('@').unwrap_or(&name).parse().map_err(serde::de::Error::custom))
        .transpose()
}
