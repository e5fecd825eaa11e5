//! What installing and removing the two bridges have in common.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailpost_config::{Adapter, AgentName};
use tailpost_mailbox::store::Meta;
use tailpost_mailbox::{Code, Result};

use crate::App;
use crate::ops::plan::{Consent, Draft, Plan};

/// An agent's keys from before its bridge, for `rollback`.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Earlier {
    wake_adapter: Option<Value>,
    allow_replies: Option<Value>,
}

type AllEarlier = BTreeMap<AgentName, Earlier>;

impl App {
    /// The agent that has a bridge of this kind, or else the one named after it.
    pub fn bridged_agent(&self, kind: &str) -> Result<AgentName> {
        self.agent_with_bridge(kind).map_or_else(|| Ok(kind.parse()?), Ok)
    }

    pub fn agent_with_bridge(&self, kind: &str) -> Option<AgentName> {
        let config = self.config();
        let mut bridged = config
            .agents
            .iter()
            .filter(|(_, agent)| agent.wake_adapter.as_ref().is_some_and(|a| a.kind() == kind));
        bridged.next().map(|(name, _)| name.clone())
    }

    /// Plans an agent's adapter and `allow_replies`. An adapter of another kind stays, unless `replace` is given.
    pub(super) fn draft_bridge(
        &self,
        agent: &AgentName,
        adapter: &Adapter,
        allow_replies: bool,
        consent: Consent,
    ) -> Result<Draft> {
        let mut draft = self.draft(consent)?;
        let key = |key| ["agents", agent.as_str(), key];
        let earlier = Earlier {
            wake_adapter: draft.editor.get(&key("wake_adapter")),
            allow_replies: draft.editor.get(&key("allow_replies")),
        };
        let present = draft.before.agent(Some(agent)).wake_adapter.clone();
        let is_reinstall = present.as_ref().is_some_and(|present| present.kind() == adapter.kind());
        if let Some(custom) = present.filter(|_| !is_reinstall && !consent.replace) {
            draft.notes.push(format!(
                "@{agent} keeps its own adapter ({custom}); --replace puts the bridge in its place"
            ));
            return Ok(draft);
        }
        draft.set(&key("wake_adapter"), adapter)?;
        if allow_replies || !is_reinstall {
            draft.editor.overwrite(&key("allow_replies"), allow_replies);
        }
        draft.notes.push(if draft.config()?.agent(Some(agent)).allow_replies {
            format!("@{agent} may answer: what the model writes, and files from its folder, can go to peers")
        } else {
            format!("@{agent} only reads: it sends nothing, and a tracked request is answered `blocked` without waking it; see --allow-replies")
        });
        draft.notes.extend(self.adapter_faults(adapter));
        if consent.apply && !is_reinstall {
            let agent = agent.clone();
            drop(self.write(move |tx| {
                let mut all: AllEarlier = tx.meta(Meta::BeforeBridges)?.unwrap_or_default();
                all.insert(agent.clone(), earlier.clone());
                tx.set_meta(Meta::BeforeBridges, &all)
            }));
        }
        Ok(draft)
    }

    /// Gives an agent back what it had before its bridge. Gives the plan, and the bridge that goes.
    pub(super) fn remove_bridge(
        &self,
        kind: &str,
        agent: &AgentName,
        consent: Consent,
    ) -> Result<(Plan, Adapter)> {
        let mut draft = self.draft(consent)?;
        let bridge = self.bridge_of(kind, agent)?;
        let all: AllEarlier = self.read(|db| db.meta(Meta::BeforeBridges))?.unwrap_or_default();
        let earlier = all.get(agent).cloned().unwrap_or_default();
        for (key, value) in [("wake_adapter", earlier.wake_adapter), ("allow_replies", earlier.allow_replies)]
        {
            match value {
                Some(value) => draft.editor.overwrite(&["agents", agent.as_str(), key], value),
                None => drop(draft.editor.remove(&["agents", agent.as_str(), key])),
            }
        }
        Ok((self.finish(draft)?, bridge))
    }

    pub(super) fn bridge_of(&self, kind: &str, agent: &AgentName) -> Result<Adapter> {
        self.config()
            .agent(Some(agent))
            .wake_adapter
            .clone()
            .filter(|adapter| adapter.kind() == kind)
            .ok_or_else(|| {
                Code::NotFound
                    .because(format!("@{agent} has no {kind} bridge"))
                    .hint(format!("see `tailpost {kind}-bridge install --help`"))
            })
    }

    /// The command line of an agent's MCP server. Clients filter the environment, so it names everything.
    pub(super) fn mcp_command(&self, agent: &AgentName) -> Result<(String, [String; 5])> {
        let (program, home) =
            (self.program.clone()?.display().to_string(), self.home.path().display().to_string());
        Ok((program, ["--home".into(), home, "mcp".into(), "--agent".into(), agent.to_string()]))
    }
}
