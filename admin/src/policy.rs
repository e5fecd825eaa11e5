//! `policy show` and `policy set`: who is admitted.

use serde::Serialize;
use tailpost_config::lint::Warning;
use tailpost_config::reach::{self, Unmatched};
use tailpost_config::{AccessMode, AgentName, Host, QuietHours, Rule, WakePolicy};
use tailpost_node::{LocalNode, unavailable};
use tailpost_protocol::{Code, Result};
use tailpost_store::db::Meta;
use tailpost_store::refusals::{RefusedPeer, Unidentified};
use tailpost_tailnet::TailnetName;

use super::agents::AgentRow;
use super::plan::{ConfigEdit, Consent, Plan, written_as};
use crate::{agents, plan, warnings};

#[derive(Debug, Serialize)]
pub struct Policy {
    pub tailnet: Option<TailnetName>,
    pub access_policy: AccessMode,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub wake_policy: WakePolicy,
    pub quiet_hours: Option<QuietHours>,
    pub wake_rate: u32,
    pub default_agent: Option<AgentName>,
    pub agents: Vec<AgentRow>,
    pub warnings: Vec<Warning>,
    /// The latest for each peer and status, newest first.
    pub refusals: Vec<RefusedPeer>,
    /// The same for callers that WhoIs did not identify.
    pub unidentified: Vec<Unidentified>,
}

#[derive(Debug, Default)]
pub struct PolicyChange {
    pub mode: Option<AccessMode>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub remove: Vec<Rule>,
    pub this_tailnet: bool,
    /// Take a `deny` rule that looks like a slip.
    pub force: bool,
}

pub async fn policy(here: &LocalNode) -> Result<Policy> {
    warnings::look_around(here).await;
    let config = here.config();
    let (tailnet, refusals) = here.read(|db| Ok((db.meta(Meta::Tailnet)?, db.refusals()?)))?;
    Ok(Policy {
        tailnet,
        access_policy: config.access_mode(),
        allow: config.allow.clone(),
        deny: config.deny.clone(),
        wake_policy: config.wake_policy.clone(),
        quiet_hours: config.quiet_hours.clone(),
        wake_rate: config.wake_rate,
        default_agent: config.default_agent.clone(),
        agents: agents::agents(here),
        warnings: warnings::warnings(here, &config),
        refusals,
        unidentified: here.read(|db| db.unidentified_callers())?,
    })
}

pub async fn set_policy(here: &LocalNode, change: PolicyChange, consent: Consent) -> Result<Plan> {
    warnings::look_around(here).await;
    let mut draft = plan::begin_edit(here, consent)?;
    draft.set_some(&["access_policy"], change.mode)?;
    for rule in &change.remove {
        remove_access_rule(here, rule, &mut draft).await?;
    }
    for rule in &change.allow {
        let rule = plan::pin(here, rule, &mut draft).await?;
        draft.editor.push(&["allow"], rule);
    }
    for rule in &change.deny {
        let by_id = as_node(here, rule).await?;
        if let Some(by_id) = &by_id {
            draft
                .notes
                .push(format!("\"{rule}\" is written as \"{by_id}\", so that a rename does not escape it"));
        } else if !change.force && !draft.before.deny.contains(rule) {
            refuse_slip(here, rule)?;
        }
        draft.editor.push(&["deny"], by_id.as_ref().unwrap_or(rule));
    }
    for rule in &change.allow {
        if let Some(peer) = plan::named_by(here, rule).await
            && let Some(deny) = draft.config()?.deny.iter().find(|deny| deny.denies(&peer).is_ok())
        {
            draft.notes.push(format!("{rule} is still refused, because deny has \"{deny}\"; see --remove"));
        }
    }
    // In the file, `allow` implies a mode. A command must not lock peers out, or let them in, that way.
    let mode = draft.before.access_mode();
    if change.mode.is_none() && draft.config()?.access_mode() != mode {
        draft.editor.overwrite(&["access_policy"], mode);
    }
    if !change.allow.is_empty() && draft.config()?.access_mode() == AccessMode::Tailnet {
        draft.notes.push(
            "the mode is tailnet, so this tailnet's other nodes are admitted too; see --mode allowlist"
                .into(),
        );
    }
    let tailnet = if change.this_tailnet {
        Some(here.tailscaled().me().await.map_err(unavailable)?.tailnet)
    } else {
        None
    };
    let mut plan = plan::finish_edit(here, draft)?;
    if let Some(tailnet) = tailnet {
        plan.changes.push(format!("apply the rules to the tailnet {tailnet}"));
        if consent.apply {
            here.write(move |tx| tx.set_meta(Meta::Tailnet, &tailnet)).await?;
        }
    }
    Ok(plan)
}

/// A mistyped `deny` leaves in the very peer that it was to keep out.
fn refuse_slip(here: &LocalNode, deny: &Rule) -> Result<()> {
    match reach::unmatched(deny, true, &warnings::known_nodes(here)?) {
        Some(Unmatched { why, near: Some(near) }) => Err(Code::UnknownPeer
            .because(format!("\"{deny}\" would deny nobody: {why}"))
            .hint(format!("did you mean \"{near}\"? If it is right as it is, add --force"))),
        _ => Ok(()),
    }
}

/// The `node:` rule for the node that a bare name stands for, if there is one.
async fn as_node(here: &LocalNode, rule: &Rule) -> Result<Option<Rule>> {
    let Some(name) = rule.bare_name() else { return Ok(None) };
    match here.resolve(&Host::Name(name.into())).await {
        Ok(node) => Ok(Some(Rule::for_node(&node.id))),
        Err(error) if error.code == Code::Ambiguous => Err(error),
        Err(_) => Ok(None),
    }
}

async fn remove_access_rule(here: &LocalNode, typed: &Rule, draft: &mut ConfigEdit) -> Result<()> {
    let by_id = as_node(here, typed).await.unwrap_or_default();
    let mut found = false;
    for (key, rules) in [("allow", &draft.before.allow), ("deny", &draft.before.deny)] {
        for rule in written_as(typed, rules.iter()).iter().chain(&by_id) {
            found |= draft.editor.pull(&[key], rule);
        }
    }
    if !found {
        return Err(Code::NotFound
            .because(format!("neither allow nor deny has the rule \"{typed}\""))
            .hint("`tailpost policy show` lists the rules"));
    }
    Ok(())
}
