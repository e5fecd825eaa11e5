//! This machine's agents: which exist, and what it tells others of them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tailpost_config::{AgentName, Config, Time};
use tailpost_protocol::outbox::Addressing;
use tailpost_protocol::wake::nearest_agent;
use tailpost_protocol::wire::{AgentInfo, Info};
use tailpost_protocol::work::{State, Worker};
use tailpost_protocol::{Code, Hint, Result, VERSION};
use tailpost_store::db::Meta;
use tailpost_store::inbox::Message;
use tailpost_store::{Db, Mailbox};

pub fn require_agent(config: &Config, name: &AgentName) -> Result<()> {
    if config.knows(name) {
        return Ok(());
    }
    let known = config.agent_names();
    let hint = match nearest_agent(name, known.iter().copied()) {
        Some(near) => Hint::Words(format!("did you mean '{near}'?")),
        None => Hint::ForOwner(format!("add it with `tailpost agents add {name} --apply`")),
    };
    Err(Code::UnknownAgent
        .because(format!("there is no agent '{name}' on this machine"))
        .hint(hint)
        .details(serde_json::json!({"agents": known})))
}

/// A misspelled agent would otherwise wait for ever. One that is not configured may still have mail.
pub fn require_inbox(mailbox: &Mailbox, agent: &tailpost_config::AgentName) -> Result<()> {
    require_agent(&mailbox.config(), agent).or_else(|unknown| {
        let has_mail =
            mailbox.read(|db| db.inbox_counts())?.iter().any(|count| count.agent.as_ref() == Some(agent));
        if has_mail { Ok(()) } else { Err(unknown) }
    })
}

/// Whether a worker has the message, or one that is running will take it.
pub(crate) fn has_worker_for(mailbox: &Mailbox, message: &Message) -> Result<bool> {
    if message.state != State::Ready {
        let attempt = message.work.as_ref().and_then(|work| work.attempt());
        return Ok(attempt.is_some_and(|attempt| attempt.run.is_some()));
    }
    let (config, agent) = (mailbox.config(), message.to.agent.as_ref());
    let takes = |worker: &Worker| worker.takes(&config, &message.sender, agent, message.wake.effective);
    Ok(!message.is_out_of_time(Time::now()) && mailbox.read(|db| db.running_workers())?.iter().any(takes))
}

/// What this machine says of itself. Agents that have roles come first, so that a cut list keeps them.
pub fn own_info(mailbox: &Mailbox, config: &Config, node: String, most: usize) -> Result<Info> {
    let sessions = mailbox.read(bound_sessions)?;
    let describe = |name: &AgentName| AgentInfo {
        agent: name.clone(),
        default: config.default_agent.as_ref() == Some(name),
        roles: config.agent(Some(name)).roles.clone(),
        session: sessions.get(name).cloned(),
    };
    let mut agents: Vec<AgentInfo> = config.agent_names().into_iter().map(describe).collect();
    let roles: BTreeSet<String> =
        agents.iter().flat_map(|agent| &agent.roles).chain(&config.roles).cloned().collect();
    let agents_total = agents.len();
    if agents_total > most {
        agents.sort_by_key(|agent| agent.roles.is_empty());
        agents.truncate(most);
    }
    Ok(Info {
        product: Some("tailpost".into()),
        version: Some(VERSION.into()),
        node,
        capabilities: [
            Addressing::REQUESTS,
            Addressing::PULL,
            Addressing::TAILPOST,
            Addressing::AGENT_REPORT,
        ]
        .map(String::from)
        .into(),
        agents,
        roles: roles.into_iter().collect(),
        agents_total,
        agents_truncated: agents_total > most,
        generated_at: Some(Time::now()),
    })
}

pub fn bound_sessions(db: &Db<'_>) -> Result<BTreeMap<AgentName, Value>> {
    Ok(db.meta(Meta::Sessions)?.unwrap_or_default())
}
