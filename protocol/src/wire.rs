//! What daemons say to each other besides envelopes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::AgentName;

/// The slowest link that still counts as working, in bytes a second.
pub const SLOWEST: usize = 16 << 10;

/// On each request: the port of the caller's own daemon, so that a reply finds the home that wrote.
pub const PORT_HEADER: &str = "tailpost-port";

/// On envelopes: how many at their start may have been sent before. The rest certainly have not.
pub const REPEATS_HEADER: &str = "tailpost-repeats";

/// On a download: its sender wants to be told once all the files are in place.
pub const CONFIRM_HEADER: &str = "tailpost-confirm";

/// A peer's `/info`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Info {
    pub product: Option<String>,
    pub version: Option<String>,
    pub node: String,
    pub capabilities: Vec<String>,
    pub agents: Vec<AgentInfo>,
    /// Every role that exists there, whether or not an agent has it.
    pub roles: Vec<String>,
    pub agents_total: usize,
    pub agents_truncated: bool,
    pub generated_at: Option<tailpost_config::Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AgentInfo {
    pub agent: AgentName,
    #[serde(default)]
    pub default: bool,
    #[serde(default)]
    pub roles: Vec<String>,
    #[serde(default)]
    pub session: Option<serde_json::Value>,
}
