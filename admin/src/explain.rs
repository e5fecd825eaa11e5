//! `policy explain`: the rules tried on one peer, with the same functions that judge its mail.

use serde::Serialize;
use tailpost_config::access::{self, Admitted};
use tailpost_config::wake::{Decision, PeerCap, Recipient};
use tailpost_config::{AccessMode, AgentName, Config, Dest, Miss, Place, Principal, Rule, Time, WakeLevel};
use tailpost_node::LocalNode;
use tailpost_protocol::{Code, Result};

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub peer: Principal,
    pub stable_name: String,
    pub agent: Option<AgentName>,
    pub at: Time,
    pub mode: AccessMode,
    pub rules: Vec<TriedRule>,
    pub access: Access,
    /// What a request for `now` would get, unless the peer is refused.
    pub wake: Option<Decision>,
    pub wake_rule: Option<Rule>,
    pub adapter: Option<&'static str>,
    /// How many of those the rate limit allows in an hour.
    pub wake_rate: u32,
}

#[derive(Debug, Serialize)]
pub struct Access {
    pub admitted: bool,
    pub reason: String,
    /// The rule that would admit a refused peer.
    pub would_admit: Option<Rule>,
}

#[derive(Debug, Serialize)]
pub struct TriedRule {
    /// The config key that holds the rule.
    pub list: &'static str,
    pub rule: Rule,
    pub level: Option<WakeLevel>,
    pub matched: bool,
    /// Why not.
    pub miss: Option<String>,
}

pub async fn explain(
    here: &LocalNode,
    peer: &Dest,
    agent: Option<AgentName>,
    at: Time,
) -> Result<Explanation> {
    let Place::Host(host) = &peer.place else {
        return Err(Code::Usage
            .because(format!("'{peer}' is not one peer"))
            .hint("give a machine's name or address"));
    };
    let me = here.me().await?;
    let principal = here.whois(&me, &here.resolve(host).await?).await?;
    let (config, sender) = (here.config(), principal.id.stable_name());
    let mut found = try_rules(&config, principal, agent.or_else(|| peer.agent.clone()), at);
    let agent = found.agent.as_ref().map_or("", AgentName::as_str);
    let next_wake = here.read(|db| db.next_wake_allowed(&sender, agent, found.wake_rate))?;
    if let Some(wake) = found.wake.as_mut().filter(|_| next_wake.is_none_or(|next| next > at)) {
        wake.rate_limit(found.wake_rate);
    }
    Ok(found)
}

fn try_rules(config: &Config, peer: Principal, agent: Option<AgentName>, at: Time) -> Explanation {
    let to = Recipient::find(config, agent);
    let agent = to.agent.as_ref();
    let mut rules = Vec::new();
    let mut try_list = |list, entries: &mut dyn Iterator<Item = (&Rule, Option<WakeLevel>)>| {
        for (rule, level) in entries {
            let result = if list == "deny" { rule.denies(&peer) } else { rule.grants(&peer) };
            let miss = result.err().as_ref().map(Miss::to_string);
            if rules
                .push_mut(TriedRule { list, rule: rule.clone(), level, matched: miss.is_none(), miss })
                .matched
            {
                break;
            }
        }
    };
    let accept_from =
        agent.and_then(|name| config.agents.get(name)?.accept_from.as_deref()).unwrap_or_default();
    for (list, entries) in [("deny", &*config.deny), ("allow", &config.allow), ("accept_from", accept_from)] {
        try_list(list, &mut entries.iter().map(|rule| (rule, None)));
    }
    try_list("wake_policy.peers", &mut config.wake_policy.peers.iter().map(|(rule, max)| (rule, Some(*max))));

    let verdict =
        access::admit(config, &peer).and_then(|why| access::accept(config, &peer, agent).map(|()| why));
    let reason = match &verdict {
        Ok(Admitted::AsMember) => "tailnet mode admits this tailnet's nodes".into(),
        Ok(Admitted::By(rule)) => format!("allow has \"{rule}\""),
        Err(refused) => refused.to_string(),
    };
    let would_admit = verdict.as_ref().err().and_then(|refused| refused.admitting_rule(&peer));
    let (cap, wake_rate) = (PeerCap::of(config, &peer), config.wake_rate_for(None, agent));
    let wake = Decision::new(config, cap, &to, WakeLevel::Now, at);
    Explanation {
        stable_name: peer.id.stable_name(),
        at,
        mode: config.access_mode(),
        rules,
        access: Access { admitted: verdict.is_ok(), reason, would_admit },
        wake: verdict.is_ok().then_some(wake),
        wake_rule: cap.rule.cloned(),
        adapter: config.adapter_for(agent).map(tailpost_config::Adapter::kind),
        wake_rate,
        agent: to.agent,
        peer,
    }
}
