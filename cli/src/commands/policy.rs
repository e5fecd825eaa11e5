//! `policy show`, `set` and `explain`.

use tailpost_admin::explain::{self, Explanation};
use tailpost_admin::policy::{Policy, PolicyChange};
use tailpost_config::{QuietHours, Rule, Time, WakeLevel, text};
use tailpost_node::LocalNode;
use tailpost_protocol::Result;

use super::config::{agent_row, plan, warnings};
use crate::args::policy::{self, moment};
use crate::print::{Printer, local, say};

pub async fn run(here: &LocalNode, args: policy::Policy, out: &mut Printer) -> Result<()> {
    match args {
        policy::Policy::Show => out.result(&tailpost_admin::policy::policy(here).await?, show),
        policy::Policy::Set(policy::PolicySet {
            mode,
            allow,
            deny,
            remove,
            this_tailnet,
            force,
            consent,
        }) => {
            let change = PolicyChange { mode, allow, deny, remove, this_tailnet, force };
            out.result(&tailpost_admin::policy::set_policy(here, change, consent.into()).await?, plan);
        }
        policy::Policy::Explain(args) => {
            let zone =
                here.config().quiet_hours.as_ref().map_or_else(jiff::tz::TimeZone::system, QuietHours::zone);
            let at = args.at.map_or(Ok(Time::now()), |text| moment(&text, &zone, Time::now()))?;
            out.result(&explain::explain(here, &args.peer, args.agent, at).await?, explain);
        }
    }
    Ok(())
}

fn show(out: &mut Printer, policy: &Policy) {
    if let Some(tailnet) = &policy.tailnet {
        out.field("tailnet", tailnet);
    }
    out.field("mode", policy.access_policy);
    for rule in &policy.deny {
        out.field("deny", rule);
    }
    for rule in &policy.allow {
        out.field("allow", rule);
    }
    for (rule, max) in &policy.wake_policy.peers {
        out.field("wake", format_args!("{max:<5}  {rule}"));
    }
    out.field("wake", format_args!("{:<5}  (anyone else)", policy.wake_policy.default_max));
    if let Some(quiet) = &policy.quiet_hours {
        out.field("quiet", quiet);
    }
    out.field(
        "rate",
        format_args!("{} an hour for each sender and agent", text::count(policy.wake_rate, "wake")),
    );
    if policy.wake_policy.catch_up {
        out.field("catch up", "one wake for what quiet hours or the rate held back");
    }
    if !policy.agents.is_empty() {
        say!(out, "");
        for agent in &policy.agents {
            agent_row(out, agent);
        }
    }
    warnings(out, &policy.warnings);
    if !policy.refusals.is_empty() || !policy.unidentified.is_empty() {
        say!(out, "");
        say!(out, "Recently refused:");
    }
    for refusal in &policy.refusals {
        say!(out, "  {}  {}", local(refusal.at), refusal.peer.name());
        let remedy =
            refusal.admitted_by.as_ref().map_or_default(|rule| format!("; \"{rule}\" would admit it"));
        say!(out, "    {}{remedy}", refusal.reason);
    }
    for refusal in &policy.unidentified {
        say!(out, "  {}  {}, which Tailscale did not identify", local(refusal.at), refusal.ip);
        say!(out, "    {}", refusal.reason);
    }
}

fn explain(out: &mut Printer, it: &Explanation) {
    let peer = &it.peer;
    out.field("peer", format_args!("{}, {}", peer.name(), peer.membership));
    out.field("stable", &it.stable_name);
    out.field("address", peer.ip);
    out.field("user", &peer.user);
    for (label, values) in [("tags", &peer.tags), ("grants", &peer.caps)] {
        out.field(label, if values.is_empty() { "none".into() } else { text::list(values) });
    }
    say!(out, "");
    for tried in &it.rules {
        let level = tried.level.map_or_default(|level| format!(" = {level}"));
        say!(out, "{}: \"{}\"{level}", tried.list, tried.rule);
        say!(out, "    {}", tried.miss.as_ref().map_or("matches".into(), |miss| format!("no: {miss}")));
    }
    if !it.rules.is_empty() {
        say!(out, "");
    }
    let verdict = if it.access.admitted { "admitted" } else { "refused" };
    out.field("access", format_args!("{verdict}: {}", it.access.reason));
    if let Some(rule) = &it.access.would_admit {
        out.field("", format_args!("the rule \"{rule}\" would admit it"));
    }
    let Some(wake) = &it.wake else { return };
    let whom = it.agent.as_ref().map_or_default(|agent| format!(" for @{agent}"));
    out.field("wake", format_args!("{}{whom}, if it asks for now at {}", wake.effective, local(it.at)));
    let rule =
        it.wake_rule.as_ref().map_or("default_max".into(), |rule: &Rule| format!("the rule \"{rule}\""));
    out.field("", format_args!("{}; its cap is set by {rule}", wake.reason));
    match it.adapter.filter(|_| wake.effective == WakeLevel::Now) {
        Some(kind) => out.field(
            "",
            format_args!("the {kind} adapter runs, at most {} an hour", text::count(it.wake_rate, "time")),
        ),
        None if wake.effective == WakeLevel::Now => {
            out.field("", "but there is no wake adapter, so nothing runs")
        }
        None => {}
    }
}
