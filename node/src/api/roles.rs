//! Finding the one agent that has a role.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tailpost_config::{AgentName, Dest, Place, text};
use tailpost_protocol::outbox::Target;
use tailpost_protocol::wire::Info;
use tailpost_protocol::{Code, Result};

use super::peers;
use crate::{Api, agents};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct ListAgents {
    /// This machine, if none is named.
    pub peer: Option<Dest>,
}

impl Api {
    /// The agents and roles of the machine that is named.
    pub async fn agents(&self, ListAgents { peer }: ListAgents) -> Result<Info> {
        let dest = &peer.unwrap_or(Dest::local(None));
        if matches!(dest.place, Place::Tag(_) | Place::Source(_)) {
            return Err(Code::Usage
                .because("agents and roles belong to one machine, so a tag or a source will not do"));
        }
        let route = self.here.routes(dest).await?.remove(0);
        match &route.target {
            Target::Node(node) => peers::read_info(&self.here, node, route.port).await.map_err(|error| {
                error.clone().reworded(format!("cannot ask {dest} for its agents: {error}"))
            }),
            _ => agents::own_info(&self.here, &self.here.config(), String::new(), usize::MAX),
        }
    }

    pub async fn agent_in_role(&self, dest: &Dest, role: &str) -> Result<AgentName> {
        let info = self.agents(ListAgents { peer: Some(dest.clone()) }).await?;
        let is_it = |other: &String| other.eq_ignore_ascii_case(role);
        if !info.roles.iter().any(is_it) {
            let hint = if info.roles.is_empty() {
                "it has no roles".into()
            } else {
                format!("its roles are {}", text::list(&info.roles))
            };
            return Err(Code::UnknownRole
                .because(format!("{dest} has no role '{role}'"))
                .hint(hint)
                .details(json!({"known": info.roles})));
        }
        let holders: Vec<&AgentName> = info
            .agents
            .iter()
            .filter(|agent| agent.roles.iter().any(is_it))
            .map(|agent| &agent.agent)
            .collect();
        // Agents with roles are listed first, so only a list that is all such agents can hide one.
        let may_hide_more = info.agents_truncated && info.agents.iter().all(|agent| !agent.roles.is_empty());
        let problem = match holders[..] {
            _ if may_hide_more => "it has too many agents to list them all".into(),
            [only] => return Ok(only.clone()),
            [] => "no agent has it".into(),
            _ => format!("{} have it", text::list(&holders)),
        };
        Err(Code::RoleUnresolved
            .because(format!("the role '{role}' on {dest} is not one agent: {problem}"))
            .owner_hint("name the agent with --to")
            .details(json!({"count": holders.len(), "candidates": holders})))
    }
}
