//! This machine's agents.

use serde::Serialize;
use tailpost_config::{AgentName, Rule, WakeLevel};
use tailpost_node::LocalNode;
use tailpost_node::agents::{bound_sessions, require_agent};
use tailpost_protocol::Result;
use tailpost_store::Mailbox;

use super::plan::{Consent, Plan};
use crate::plan;

#[derive(Debug, Serialize)]
pub struct AgentRow {
    pub agent: AgentName,
    pub default: bool,
    /// The type of the adapter that wakes it.
    pub adapter: Option<&'static str>,
    pub wake_max: Option<WakeLevel>,
    pub accept_from: Option<Vec<Rule>>,
    pub roles: Vec<String>,
    pub allow_replies: bool,
    pub session: Option<serde_json::Value>,
}

#[derive(Debug)]
pub struct NewAgent {
    pub name: AgentName,
    pub default: bool,
    pub accept_from: Vec<Rule>,
    pub roles: Vec<String>,
}

pub fn agents(mailbox: &Mailbox) -> Vec<AgentRow> {
    let config = mailbox.config();
    let sessions = mailbox.read(bound_sessions).unwrap_or_default();
    let row = |name: &AgentName| {
        let agent = config.agents.get(name).cloned().unwrap_or_default();
        AgentRow {
            agent: name.clone(),
            default: config.default_agent.as_ref() == Some(name),
            adapter: config.adapter_for(Some(name)).map(tailpost_config::Adapter::kind),
            wake_max: agent.wake_max,
            accept_from: agent.accept_from,
            roles: agent.roles,
            allow_replies: agent.allow_replies,
            session: sessions.get(name).cloned(),
        }
    };
    config.agent_names().into_iter().map(row).collect()
}

/// Adds an agent, or adds to one that exists.
pub async fn add_agent(here: &LocalNode, agent: NewAgent, consent: Consent) -> Result<Plan> {
    let mut draft = plan::begin_edit(here, consent)?;
    let name = agent.name.as_str();
    if !draft.before.agents.contains_key(name) {
        draft.set(&["agents", name], serde_json::json!({}))?;
    }
    draft.set_some(&["default_agent"], agent.default.then_some(name))?;
    for role in &agent.roles {
        draft.editor.push(&["agents", name, "roles"], role);
    }
    for rule in &agent.accept_from {
        let rule = plan::pin(here, rule, &mut draft).await?;
        draft.editor.push(&["agents", name, "accept_from"], rule);
    }
    plan::finish_edit(here, draft)
}

pub fn remove_agent(here: &LocalNode, name: &AgentName, consent: Consent) -> Result<Plan> {
    let mut draft = plan::begin_edit(here, consent)?;
    require_agent(&draft.before, name)?;
    draft.editor.remove(&["agents", name.as_str()]);
    for (key, value) in
        [("default_agent", &draft.before.default_agent), ("self_agent", &draft.before.self_agent)]
    {
        if value.as_ref() == Some(name) {
            draft.editor.remove(&[key]);
        }
    }
    draft.notes.push(format!("mail for '{name}' stays in the inbox, and new mail for it wakes nobody"));
    plan::finish_edit(here, draft)
}
