//! `wake-config`: who may wake whom, when, and with what.

use tailpost_agents::check;
use tailpost_config::wake::PeerCap;
use tailpost_config::{Adapter, AgentName, ClockTime, Config, Principal, Rule, WakeLevel, Zone, access};
use tailpost_node::LocalNode;
use tailpost_protocol::{Code, Result};
use tailpost_store::Mailbox;

use super::plan::{ConfigEdit, Consent, Plan, edit_error, written_as};
use crate::{plan, warnings};

#[derive(Debug, Default)]
pub struct WakeChange {
    pub peer_max: Vec<(Rule, WakeLevel)>,
    /// Where the rules of `peer_max` go. New ones otherwise go last.
    pub before: Option<Rule>,
    pub remove_peer: Vec<Rule>,
    pub default_max: Option<WakeLevel>,
    pub quiet_hours: Option<Quiet>,
    pub tz: Option<Zone>,
    /// Whom `rate`, `wake_max` and the adapter are for. `None` is the top level.
    pub agent: Option<AgentName>,
    pub rate: Option<u32>,
    pub wake_max: Option<WakeLevel>,
    pub adapter: Option<Adapter>,
    pub remove_adapter: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Quiet {
    Off,
    Between(ClockTime, ClockTime),
}

impl WakeChange {
    /// `--agent` beside a peer rule reads as a grant for that agent alone, which it is not.
    fn scope(&self) -> Result<Option<String>> {
        let Some(agent) = &self.agent else { return Ok(None) };
        if self.rate.is_none() && self.wake_max.is_none() && self.adapter.is_none() && !self.remove_adapter {
            return Err(Code::Usage
                .because(
                    "peer rules and quiet hours hold for every agent, so --agent has nothing to apply to",
                )
                .hint("leave it out; --wake-max and `agents add --accept-from` restrict one agent"));
        }
        let is_general =
            !self.peer_max.is_empty() || self.default_max.is_some() || self.quiet_hours.is_some();
        Ok(is_general
            .then(|| format!("peer rules and quiet hours hold for every agent, not only for '{agent}'")))
    }
}

/// Why a peer that has just been given the cap `max` will not have it.
fn why_idle(config: &Config, peer: &Principal, max: WakeLevel) -> Option<String> {
    let (name, cap) = (peer.label(), PeerCap::of(config, peer));
    if let Some(first) = cap.rule.filter(|_| cap.max != max) {
        return Some(format!(
            "{name} still gets {}, because \"{first}\" matches it first; add --before '{first}'",
            cap.max
        ));
    }
    let refused = access::admit(config, peer).err().filter(|_| max == WakeLevel::Now)?;
    Some(format!("{name} can wake nobody while it is not admitted: {refused}"))
}

pub async fn wake_config(here: &LocalNode, change: WakeChange, consent: Consent) -> Result<Plan> {
    let mut draft = plan::begin_edit(here, consent)?;
    draft.notes.extend(change.scope()?);
    draft.set_some(&["wake_policy", "default_max"], change.default_max)?;
    edit_peer_rules(here, &change, &mut draft).await?;
    edit_quiet_hours(&change, &mut draft)?;
    edit_agent(here, &change, &mut draft)?;
    for (typed, max) in &change.peer_max {
        if let Some(peer) = plan::named_by(here, typed).await {
            draft.notes.extend(why_idle(&draft.config()?, &peer, *max));
        }
    }
    plan::finish_edit(here, draft)
}

async fn edit_peer_rules(here: &LocalNode, change: &WakeChange, draft: &mut ConfigEdit) -> Result<()> {
    let peers = draft.before.wake_policy.peers.clone();
    let existing = |typed: &Rule| {
        written_as(typed, peers.keys()).map(|rule| rule.to_string()).ok_or_else(|| {
            Code::NotFound
                .because(format!("wake_policy.peers has no rule \"{typed}\""))
                .hint("`tailpost policy show` lists them")
        })
    };
    for rule in &change.remove_peer {
        draft.editor.remove(&["wake_policy", "peers", &existing(rule)?]);
    }
    if !change.peer_max.is_empty() {
        warnings::look_around(here).await;
    }
    for (typed, max) in &change.peer_max {
        let grants = *max == WakeLevel::Now || *max > draft.config()?.wake_policy.default_max;
        let rule = match existing(typed) {
            Ok(rule) if !grants || peers.contains_key(typed) => rule,
            _ if grants => plan::pin(here, typed, draft).await?.to_string(),
            _ => typed.to_string(),
        };
        let path = ["wake_policy", "peers", &rule];
        draft.set(&path, max)?;
        if let Some(before) = &change.before {
            draft.editor.move_before(&path, &existing(before)?).map_err(edit_error)?;
        }
    }
    Ok(())
}

fn edit_agent(mailbox: &Mailbox, change: &WakeChange, draft: &mut ConfigEdit) -> Result<()> {
    let agent = change.agent.as_ref();
    let path = |key| agent.map_or(vec![key], |name| vec!["agents", name.as_str(), key]);
    if let Some(name) = agent.filter(|name| !draft.before.knows(name)) {
        if change.remove_adapter {
            tailpost_node::agents::require_agent(&draft.before, name)?;
        }
        draft.notes.push(format!("'{name}' is a new agent on this machine"));
    }
    draft.set_some(&path("wake_rate"), change.rate)?;
    draft.set_some(&path("wake_max"), change.wake_max)?;
    let (mut adapter, old) = (change.adapter.clone(), draft.editor.get(&path("wake_adapter")));
    // No option sets these two, so a new URL must not lose them.
    if let (Some(Adapter::Webhook(new)), Some(Ok(Adapter::Webhook(old)))) =
        (&mut adapter, old.map(serde_json::from_value))
    {
        (new.header, new.scheme) = (old.header, old.scheme);
    }
    draft.set_some(&path("wake_adapter"), adapter)?;
    if change.remove_adapter {
        draft.editor.remove(&path("wake_adapter"));
    }
    let after = draft.config()?;
    if change.remove_adapter || change.adapter.is_some() {
        draft.notes.push(what_wakes(&after, agent.or(after.default_agent.as_ref())));
    }
    if let Some(adapter) = &change.adapter {
        draft.notes.extend(check::adapter_faults(mailbox, adapter));
        let policy = &after.wake_policy;
        if policy.peers.values().chain([&policy.default_max]).all(|max| *max < WakeLevel::Now) {
            draft.notes.push("no peer may wake anyone yet; allow one with --peer-max RULE=now".into());
        }
    }
    Ok(())
}

fn what_wakes(config: &Config, agent: Option<&AgentName>) -> String {
    let whom = agent.map_or("mail that names no agent".into(), |name| format!("'{name}'"));
    let is_own =
        agent.and_then(|name| config.agents.get(name)).is_some_and(|agent| agent.wake_adapter.is_some());
    match config.adapter_for(agent) {
        Some(adapter) if is_own => format!("afterwards {whom} is woken by its own adapter: {adapter}"),
        Some(adapter) => format!("afterwards {whom} is woken by the top-level adapter: {adapter}"),
        None => format!("afterwards nothing wakes {whom}; its mail waits in `tailpost inbox --pending`"),
    }
}

fn edit_quiet_hours(change: &WakeChange, draft: &mut ConfigEdit) -> Result<()> {
    match change.quiet_hours {
        Some(Quiet::Off) => drop(draft.editor.remove(&["quiet_hours"])),
        Some(Quiet::Between(start, end)) => {
            draft.set(&["quiet_hours", "start"], start)?;
            draft.set(&["quiet_hours", "end"], end)?;
        }
        None => {}
    }
    if change.tz.is_some() && draft.editor.get(&["quiet_hours"]).is_none() {
        return Err(Code::Usage
            .because("--tz is the zone of the quiet hours, and there are none")
            .hint("add --quiet-hours 22:00-07:00"));
    }
    draft.set_some(&["quiet_hours", "tz"], change.tz.as_ref())
}
