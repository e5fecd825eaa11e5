//! Configs that are valid, but probably not what was meant.

use serde::Serialize;

use crate::{AccessMode, Config, Rule, WakeLevel};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Warning {
    pub code: &'static str,
    pub message: String,
    pub fix: String,
}

pub fn warnings(config: &Config) -> Vec<Warning> {
    let mut found = Vec::new();
    let mut warn = |code, message: String, fix: String| {
        let warning = Warning { code, message, fix };
        if !found.contains(&warning) {
            found.push(warning);
        }
    };
    let peers = &config.wake_policy.peers;
    for (index, (rule, max)) in peers.iter().enumerate() {
        if let Some(earlier) = peers.keys().take(index).find(|earlier| earlier.covers(rule)) {
            warn(
                "rule_hidden",
                format!("the wake rule \"{rule}\" never applies, because \"{earlier}\" comes first"),
                format!("tailpost wake-config --peer-max '{rule}={max}' --before '{earlier}' --apply"),
            );
        }
    }
    for rule in config.allow.iter().chain(peers.keys()) {
        if let Some(deny) = config.deny.iter().find(|deny| deny.covers(rule)) {
            warn(
                "rule_hidden",
                format!("the rule \"{rule}\" never applies, because deny has \"{deny}\""),
                format!("tailpost policy set --remove '{deny}' --apply"),
            );
        }
    }
    let waking = peers.iter().filter(|(_, max)| **max == WakeLevel::Now).map(|(rule, _)| rule);
    let accepting = config.agents.values().filter_map(|agent| agent.accept_from.as_ref()).flatten();
    for name in config.allow.iter().chain(waking).chain(accepting).filter_map(Rule::bare_name) {
        warn(
            "owner_not_pinned",
            format!(
                "the rule \"{name}\" trusts whoever holds that name, and any member can take a free name"
            ),
            format!("add its owner, as in \"{name} user:LOGIN\" or \"{name} tag:TAG\""),
        );
    }
    for rule in &config.routes {
        let local = rule
            .action
            .to
            .iter()
            .filter(|dest| dest.place == crate::Place::Local)
            .filter_map(|dest| dest.agent.as_ref());
        for agent in local.filter(|agent| !config.knows(agent)) {
            warn(
                "route_to_nobody",
                format!("the route \"{}\" sends to @{agent}, which is no agent here", rule.id),
                format!("tailpost agents add {agent} --apply"),
            );
        }
    }
    if config.access_mode() == AccessMode::Allowlist && config.allow.is_empty() {
        warn(
            "nobody_admitted",
            "the mode is allowlist and allow is empty, so every peer is refused".into(),
            "tailpost policy set --allow RULE --apply".into(),
        );
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn codes(config: &str) -> Vec<&'static str> {
        warnings(&Config::parse(config).unwrap()).iter().map(|warning| warning.code).collect()
    }

    #[test]
    fn a_narrow_rule_is_hidden_only_after_a_wide_one() {
        assert_eq!(
            codes(r#"{"wake_policy": {"peers": {"tag:ci": "now", "a tag:ci": "none"}}}"#),
            ["rule_hidden"]
        );
        assert_eq!(
            codes(r#"{"wake_policy": {"peers": {"a tag:ci": "none", "tag:ci": "now"}}}"#),
            [] as [&str; 0]
        );
    }

    #[test]
    fn a_bare_name_is_flagged_only_where_it_grants() {
        assert_eq!(codes(r#"{"allow": ["a"], "deny": ["b"]}"#), ["owner_not_pinned"]);
        assert_eq!(
            codes(r#"{"allow": ["a"], "wake_policy": {"peers": {"a": "now"}}}"#),
            ["owner_not_pinned"]
        );
    }
}
