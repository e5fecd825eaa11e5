//! Rules held against the nodes that are known, to catch those that can do nothing.

use crate::lint::Warning;
use crate::{Config, Miss, NodeId, Principal, Rule, Term, WakeLevel, access, text};

/// Looking for the nearest name takes time, and nobody reads more.
const MOST_NAMED: usize = 50;

/// A node that this machine has seen.
#[derive(Clone, Debug)]
pub struct Known {
    /// As it was last seen. Its grants are not known.
    pub peer: Principal,
    pub standing: Standing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Present,
    /// It has left, or the tailnet's policy hides it. Ephemeral nodes come and go.
    Absent,
    /// Its id has passed to this node.
    Replaced {
        name: String,
        id: NodeId,
    },
}

/// Why a rule matches nobody.
#[derive(Debug, PartialEq, Eq)]
pub struct Unmatched {
    pub why: String,
    /// What was probably meant.
    pub near: Option<Rule>,
}

/// Tries a rule on every known node. `denies` is whether it is a `deny` rule.
pub fn unmatched(rule: &Rule, denies: bool, known: &[Known]) -> Option<Unmatched> {
    let terms: Vec<&Term> = rule.terms().iter().filter(|term| !matches!(term, Term::Cap(_))).collect();
    let nodes = || known.iter().filter(|node| !matches!(node.standing, Standing::Replaced { .. }));
    let miss_for = |node: &Known| terms.iter().find_map(|term| term.check(&node.peer, denies).err());
    if known.is_empty() || nodes().any(|node| miss_for(node).is_none()) {
        return None;
    }
    for node in known.iter().filter(|node| terms.contains(&&Term::Node(node.peer.id.clone()))) {
        if let Standing::Replaced { name, id } = &node.standing {
            let why = format!("it was for {}, and that id now belongs to {name}", node.peer.name());
            return Some(Unmatched { why, near: Some(Rule::for_node(id)) });
        }
    }
    let is_unheard_of = |term: &Term| nodes().all(|node| term.check(&node.peer, true).is_err());
    if let Some(unheard_of) = terms.iter().find(|term| is_unheard_of(term)) {
        let corrected = |term: &Term| if is_unheard_of(term) { nearest(term, known) } else { None };
        let near =
            Rule::new(rule.terms().iter().map(|term| corrected(term).unwrap_or(term.clone())).collect());
        let why = match unheard_of {
            Term::User(login) => format!("no untagged machine known here belongs to {login}"),
            Term::Tag(tag) => format!("no machine known here has {tag}"),
            name => format!("no machine known here is {name}"),
        };
        return Some(Unmatched { why, near: Some(near).filter(|near| near != rule) });
    }
    let is_named =
        |node: &&Known| terms.iter().any(|it| it.names_a_node() && it.check(&node.peer, true).is_ok());
    Some(match nodes().find(is_named) {
        Some(node) => Unmatched {
            why: format!("as for {}, {}", node.peer.name(), miss_for(node).unwrap_or(Miss::Name)),
            near: Some(Rule::granting(&node.peer)),
        },
        None if nodes().any(|node| miss_for(node) == Some(Miss::Foreign)) => Unmatched {
            why: "only machines of another tailnet fit it, and their tags are not ours".into(),
            near: None,
        },
        None => Unmatched { why: "no one machine known here fits all its terms".into(), near: None },
    })
}

/// The known login, tag or name that a term is most likely a slip for.
fn nearest(term: &Term, known: &[Known]) -> Option<Term> {
    let peers = known.iter().map(|node| &node.peer);
    let (typed, prefix, names): (&str, &str, Vec<&str>) = match term {
        Term::User(login) => {
            (login, "user:", peers.filter(|it| it.tags.is_empty()).map(|it| &*it.user).collect())
        }
        Term::Tag(tag) => (tag, "", peers.flat_map(|it| &it.tags).map(String::as_str).collect()),
        Term::Label(label) => (label, "", peers.map(Principal::label).collect()),
        Term::FullName(name) => (name, "", peers.map(|it| &*it.dns_name).collect()),
        Term::Node(_) | Term::Cap(_) => return None,
    };
    let slips = names.into_iter().filter_map(|name| Some((slips_between(typed, name)?, name)));
    format!("{prefix}{}", slips.min()?.1).parse().ok()
}

/// How far apart two spellings are, unless they are simply different names.
/// A shared domain makes no two logins alike, and another domain makes no one login two.
fn slips_between(typed: &str, known: &str) -> Option<usize> {
    let own_part = |name: &str| {
        let name = text::prefix(name, 200).to_lowercase().replace("tag:", "").replace("user:", "");
        let name = name.trim_matches(|c: char| !c.is_alphanumeric());
        let end = if name.contains('@') { '@' } else { '.' };
        name.split(end).next().unwrap_or_default().to_owned()
    };
    let (ours, theirs) = (own_part(typed), own_part(known));
    // As for `first.last`, typed without its domain.
    let lacks_domain = known.to_lowercase().starts_with(&format!("{}@", typed.trim_matches('@')));
    let slips = if lacks_domain { 0 } else { strsim::damerau_levenshtein(&ours, &theirs) };
    let allowed = if theirs.chars().count() > 5 { 2 } else { 1 };
    let tie_break = strsim::levenshtein(text::prefix(typed, 200), known);
    (!theirs.is_empty() && slips <= allowed).then_some(slips * 1000 + tie_break)
}

/// The rules of a config that match nobody, or only peers that are refused.
pub fn warnings(config: &Config, known: &[Known]) -> Vec<Warning> {
    let mut found = Vec::new();
    for (list, rule) in listed(config) {
        if found.len() == MOST_NAMED {
            break;
        }
        let Some(Unmatched { why, near }) = unmatched(rule, list == "deny", known) else { continue };
        let fix = match near {
            // Whoever has got a node's id was not meant by an older rule.
            Some(_) if rule.terms().iter().any(|term| matches!(term, Term::Node(_))) => {
                "write it again for the machine that you mean; `tailpost policy explain NAME` shows its id"
                    .into()
            }
            Some(near) => format!("did you mean \"{near}\"?"),
            None => "`tailpost peers` lists the machines, but the tailnet's policy may hide some".into(),
        };
        let message = format!("the rule \"{rule}\" in {list} matches nobody: {why}");
        found.push(Warning { code: "rule_matches_nobody", message, fix });
    }
    let waking = config.wake_policy.peers.iter().filter(|(_, max)| **max > WakeLevel::None);
    let accepting = config.agents.values().filter_map(|agent| agent.accept_from.as_ref()).flatten();
    for rule in waking.map(|(rule, _)| rule).chain(accepting) {
        // A rule that `deny` covers word for word has a warning of its own.
        if !config.deny.iter().any(|deny| deny.covers(rule)) {
            found.extend(only_for_refused(config, rule, known).filter(|warning| !found.contains(warning)));
        }
    }
    found
}

/// Every rule, with the config key that holds it.
fn listed(config: &Config) -> Vec<(String, &Rule)> {
    let mut lists = vec![
        ("deny".to_owned(), &config.deny),
        ("allow".into(), &config.allow),
        ("metrics_allow".into(), &config.metrics_allow),
    ];
    for (name, agent) in &config.agents {
        lists.extend(agent.accept_from.as_ref().map(|rules| (format!("agents.{name}.accept_from"), rules)));
    }
    lists
        .extend(config.sources.iter().map(|(name, source)| (format!("sources.{name}.allow"), &source.allow)));
    let waking = config.wake_policy.peers.keys().map(|rule| ("wake_policy.peers".into(), rule));
    let rules =
        lists.into_iter().flat_map(|(list, rules)| rules.iter().map(move |rule| (list.clone(), rule)));
    rules.chain(waking).collect()
}

fn only_for_refused(config: &Config, rule: &Rule, known: &[Known]) -> Option<Warning> {
    // Any peer may have the capabilities that `allow` asks for.
    let caps = config.allow.iter().flat_map(Rule::terms).filter_map(|term| match term {
        Term::Cap(cap) => Some(cap.clone()),
        _ => None,
    });
    let present = known.iter().filter(|node| node.standing == Standing::Present);
    let mut first = None;
    for node in present.filter(|node| rule.grants(&node.peer).is_ok()) {
        let refused =
            access::admit(config, &Principal { caps: caps.clone().collect(), ..node.peer.clone() }).err()?;
        first.get_or_insert((&node.peer, refused));
    }
    let (peer, refused) = first?;
    let fix = match &refused {
        access::Refused::Denied(deny) => format!("tailpost policy set --remove '{deny}' --apply"),
        _ => format!("tailpost policy set --allow '{}' --apply", Rule::granting(peer)),
    };
    let message = format!("the rule \"{rule}\" never applies, because {} is not admitted", peer.name());
    Some(Warning { code: "peer_not_admitted", message, fix })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Membership::{Member, SharedIn};

    fn known() -> Vec<Known> {
        let peers = [
            Principal::sample("laptop.our.ts.net", Member, "some-one@github", &[]),
            Principal::sample("desk.our.ts.net", Member, "alice.b@example.com", &[]),
            Principal::sample("nas.our.ts.net", Member, "sam", &[]),
            Principal::sample("ci.our.ts.net", Member, "tagged-devices", &["tag:ci"]),
            Principal::sample("box.other.ts.net", SharedIn, "tagged-devices", &["tag:theirs"]),
        ];
        peers.map(|peer| Known { peer, standing: Standing::Present }).into()
    }

    fn try_rule(rule: &str, denies: bool) -> Option<Unmatched> {
        unmatched(&rule.parse().unwrap(), denies, &known())
    }

    #[test]
    fn a_slip_gets_what_was_meant() {
        for (typed, meant) in [
            ("user:some-one", "user:some-one@github"),
            ("user:@some-one", "user:some-one@github"),
            ("user:some-one@github.com", "user:some-one@github"),
            ("user:“some-one@github”", "user:some-one@github"),
            ("user:user:sam", "user:sam"),
            ("user:alice.b", "user:alice.b@example.com"),
            ("user:ailce.b@example.com", "user:alice.b@example.com"),
            ("tag:tag:ci", "tag:ci"),
            ("ci tag:cii cap:x", "ci tag:ci cap:x"),
            ("labtop", "laptop"),
            ("laptop.ts.net", "laptop.our.ts.net"),
            ("laptop user:sam", "laptop user:some-one@github"),
        ] {
            assert_eq!(try_rule(typed, true).unwrap().near.unwrap().to_string(), meant, "{typed}");
        }
    }

    #[test]
    fn another_name_is_no_slip() {
        for typed in ["user:carol@example.com", "tag:prod", "server", "node:39", "tag:ci tag:theirs"] {
            assert_eq!(try_rule(typed, true).unwrap().near, None, "{typed}");
        }
    }

    #[test]
    fn a_rule_that_can_match_is_left_alone() {
        for typed in ["user:Sam@", "tag:CI", "laptop", "cap:example.com/cap/x", "box.other.ts.net"] {
            assert_eq!(try_rule(typed, false), None, "{typed}");
        }
        assert_eq!(try_rule("tag:theirs", true), None);
        assert!(try_rule("tag:theirs", false).unwrap().why.contains("another tailnet"));
        assert_eq!(unmatched(&"tag:any".parse().unwrap(), true, &[]), None);
    }

    #[test]
    fn a_wake_rule_is_flagged_only_if_none_of_its_peers_is_admitted() {
        let codes = |allow: &str| {
            let config =
                format!(r#"{{"allow": ["{allow}"], "wake_policy": {{"peers": {{"tag:ci": "now"}}}}}}"#);
            let found = warnings(&Config::parse(&config).unwrap(), &known());
            found.iter().map(|warning| warning.code).collect::<Vec<_>>()
        };
        assert_eq!(codes("user:sam"), ["peer_not_admitted"]);
        assert_eq!(codes("ci"), [] as [&str; 0]);
        assert_eq!(codes("cap:example.com/cap/x"), [] as [&str; 0]);
    }
}
