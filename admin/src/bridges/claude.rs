//! Installing and removing the Claude Code bridge.

use tailpost_config::{Adapter, AgentName, ClaudeBridge};
use tailpost_node::LocalNode;
use tailpost_protocol::Result;

use crate::plan::{self, Consent, Plan};

/// It starts nothing.
pub fn install_claude(
    here: &LocalNode,
    agent: &AgentName,
    bridge: ClaudeBridge,
    allow_replies: bool,
    consent: Consent,
) -> Result<Plan> {
    let mut draft = super::draft_bridge(here, agent, &Adapter::Claude(bridge), allow_replies, consent)?;
    draft.notes.push(
        "an open session is woken only if it has the tailpost plugin; otherwise a background one is launched"
            .into(),
    );
    draft.notes.push(
        "an open session may ask before each tool, unless Claude Code allows mcp__plugin_tailpost_tailpost"
            .into(),
    );
    draft.notes.push("a launch needs a workdir that Claude Code trusts, so open it there once".into());
    plan::finish_edit(here, draft)
}

pub fn rollback_claude(here: &LocalNode, agent: &AgentName, consent: Consent) -> Result<Plan> {
    Ok(super::remove_bridge(here, "claude", agent, consent)?.0)
}
