//! What installing and removing the two bridges have in common.

pub mod claude;
pub mod codex;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailpost_agents::{bridge, check};
use tailpost_config::{Adapter, AgentName};
use tailpost_node::LocalNode;
use tailpost_protocol::Result;
use tailpost_store::Mailbox;
use tailpost_store::db::Meta;

use crate::plan::{self, ConfigEdit, Consent, Plan};

/// An agent's keys from before its bridge, for `rollback`.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Earlier {
    wake_adapter: Option<Value>,
    allow_replies: Option<Value>,
}

type AllEarlier = BTreeMap<AgentName, Earlier>;

/// Plans an agent's adapter and `allow_replies`. An adapter of another kind stays, unless `replace` is given.
pub(super) fn draft_bridge(
    mailbox: &Mailbox,
    agent: &AgentName,
    adapter: &Adapter,
    allow_replies: bool,
    consent: Consent,
) -> Result<ConfigEdit> {
    let mut draft = plan::begin_edit(mailbox, consent)?;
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
    draft.notes.extend(check::adapter_faults(mailbox, adapter));
    if consent.apply && !is_reinstall {
        let agent = agent.clone();
        drop(mailbox.write(move |tx| {
            let mut all: AllEarlier = tx.meta(Meta::BeforeBridges)?.unwrap_or_default();
            all.insert(agent.clone(), earlier.clone());
            tx.set_meta(Meta::BeforeBridges, &all)
        }));
    }
    Ok(draft)
}

/// Gives an agent back what it had before its bridge. Gives the plan, and the bridge that goes.
pub(super) fn remove_bridge(
    here: &LocalNode,
    kind: &str,
    agent: &AgentName,
    consent: Consent,
) -> Result<(Plan, Adapter)> {
    let mut draft = plan::begin_edit(here, consent)?;
    let bridge = bridge::bridge_of(here, kind, agent)?;
    let all: AllEarlier = here.read(|db| db.meta(Meta::BeforeBridges))?.unwrap_or_default();
    let earlier = all.get(agent).cloned().unwrap_or_default();
    for (key, value) in [("wake_adapter", earlier.wake_adapter), ("allow_replies", earlier.allow_replies)] {
        match value {
            Some(value) => draft.editor.overwrite(&["agents", agent.as_str(), key], value),
            None => drop(draft.editor.remove(&["agents", agent.as_str(), key])),
        }
    }
    Ok((plan::finish_edit(here, draft)?, bridge))
}
