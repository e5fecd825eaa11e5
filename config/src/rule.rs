//! Rules: terms separated by spaces, all of which must match a peer.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::{Invalid, Membership, NodeId, Principal, json_string, text};

/// One condition on a peer. Its text is in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Term {
    /// A MagicDNS name in our own tailnet.
    Label(String),
    FullName(String),
    Node(NodeId),
    /// With its `tag:` prefix, as WhoIs gives it.
    Tag(String),
    User(String),
    Cap(String),
}

/// Why a rule does not match a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Miss {
    #[error("it has another name")]
    Name,
    #[error("it is another node")]
    Node,
    #[error("it does not have that tag")]
    Tag,
    #[error("it belongs to another user")]
    User,
    #[error("no grant gives it that capability")]
    Cap,
    #[error("the node is tagged, and user: matches only untagged nodes")]
    Tagged,
    #[error("it is from another tailnet, whose names and tags are not ours")]
    Foreign,
    #[error("this node's own address matches only a rule that names it")]
    ThisNode,
}

impl Term {
    /// `foreign_too` lets names and tags match nodes of other tailnets.
    pub(crate) fn check(&self, peer: &Principal, foreign_too: bool) -> Result<(), Miss> {
        let has = |list: &[String], wanted: &str| list.iter().any(|item| item.eq_ignore_ascii_case(wanted));
        let (found, miss) = match self {
            Self::Label(label) => (peer.label() == label, Miss::Name),
            Self::FullName(name) => (peer.dns_name == *name, Miss::Name),
            Self::Node(id) => (peer.id == *id, Miss::Node),
            Self::Tag(tag) => (has(&peer.tags, tag), Miss::Tag),
            // Some control servers report the registering user for a tagged node.
            Self::User(_) if !peer.tags.is_empty() => (false, Miss::Tagged),
            Self::User(login) => (is_same_login(&peer.user, login), Miss::User),
            Self::Cap(cap) => (has(&peer.caps, cap), Miss::Cap),
        };
        if !found {
            Err(miss)
        } else if matches!(self, Self::Label(_) | Self::Tag(_)) && !foreign_too && !peer.is_ours() {
            Err(Miss::Foreign)
        } else {
            Ok(())
        }
    }

    pub(crate) fn names_a_node(&self) -> bool {
        matches!(self, Self::Label(_) | Self::FullName(_) | Self::Node(_))
    }
}

/// Headscale's policy spells the login `bob` as `bob@`.
fn is_same_login(a: &str, b: &str) -> bool {
    a.trim_end_matches('@').eq_ignore_ascii_case(b.trim_end_matches('@'))
}

impl FromStr for Term {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let bad = |why: &str| Err(Invalid(format!("'{typed}' {why}")));
        let text = typed.to_ascii_lowercase();
        if text.trim_end_matches('.').parse::<IpAddr>().is_ok() {
            return bad("is an address, which can pass to another node; use the node's name or node:HEX");
        }
        if text.contains(['*', ',']) || text.contains(text::is_active) {
            return bad("is not a rule: there are no wildcards or lists, so write one rule for each");
        }
        let Some((kind, value)) = text.split_once(':') else {
            let name = text.trim_end_matches('.');
            let is_label = |label: &str| {
                !label.is_empty()
                    && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
            };
            return match name {
                _ if name.contains('@') => bad(&format!("looks like a login; write user:{name}")),
                _ if !name.split('.').all(is_label) => bad("is not a MagicDNS name"),
                _ if name.contains('.') => Ok(Self::FullName(name.into())),
                _ => Ok(Self::Label(name.into())),
            };
        };
        match kind {
            "group" | "autogroup" => bad(
                "cannot be checked, because WhoIs does not report groups; give the group a capability with a \
                 grant in the tailnet's policy, and write cap:example.com/cap/NAME",
            ),
            "tag" | "user" | "cap" | "node" if value.is_empty() => bad("needs a value right after the colon"),
            "tag" => Ok(Self::Tag(text)),
            "user" => Ok(Self::User(value.into())),
            "cap" => Ok(Self::Cap(value.into())),
            "node" => NodeId::from_hex(value).map(Self::Node),
            _ => match text::nearest(kind, ["tag", "user", "node", "cap"]) {
                Some(near) => bad(&format!("is not a rule; did you mean {near}:{value}?")),
                None => bad("is not a rule; use a name, tag:, user:, node: or cap:"),
            },
        }
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(text) | Self::FullName(text) | Self::Tag(text) => f.write_str(text),
            Self::Node(id) => f.write_str(&id.stable_name()),
            Self::User(login) => write!(f, "user:{login}"),
            Self::Cap(cap) => write!(f, "cap:{cap}"),
        }
    }
}

/// Terms separated by spaces, all of which must match: NAME, tag:NAME, user:LOGIN, node:HEX, cap:NAME.
#[derive(Clone, Debug, PartialEq, Eq, Hash, schemars::JsonSchema)]
#[schemars(with = "String")]
pub struct Rule(Vec<Term>);

impl Rule {
    /// Sorted, so that two spellings of one rule are equal.
    pub(crate) fn new(mut terms: Vec<Term>) -> Self {
        terms.sort();
        terms.dedup();
        Self(terms)
    }

    /// The rule for this node and no other, whatever it is renamed to.
    pub fn for_node(id: &NodeId) -> Self {
        Self(vec![Term::Node(id.clone())])
    }

    /// The most readable rule that grants to this peer, and not to a later holder of its name.
    pub fn granting(peer: &Principal) -> Self {
        if peer.is_ours() {
            Self(vec![Term::Label(peer.label().into())]).pinned_to(peer)
        } else {
            Self::for_node(&peer.id)
        }
    }

    pub fn terms(&self) -> &[Term] {
        &self.0
    }

    /// Tries the rule as one that gives something: `allow`, `accept_from` or a wake level.
    pub fn grants(&self, peer: &Principal) -> Result<(), Miss> {
        self.0.iter().try_for_each(|term| term.check(peer, false))?;
        // Otherwise `user:me` would hand the owner's rights to Funnel traffic from the internet.
        if peer.membership == Membership::ThisNode && !self.0.iter().any(Term::names_a_node) {
            return Err(Miss::ThisNode);
        }
        Ok(())
    }

    /// Tries the rule as a `deny` rule.
    pub fn denies(&self, peer: &Principal) -> Result<(), Miss> {
        self.0.iter().try_for_each(|term| term.check(peer, true))
    }

    /// The name, if the rule is only a name, which any member could take once it is free.
    pub fn bare_name(&self) -> Option<&str> {
        match self.0.as_slice() {
            [Term::Label(name) | Term::FullName(name)] => Some(name),
            _ => None,
        }
    }

    /// This rule, narrowed to the peer's present owner: its tags, or else its user.
    pub fn pinned_to(&self, peer: &Principal) -> Self {
        match peer.owner().parse::<Self>() {
            Ok(owner) if owner.grants(peer) != Err(Miss::Foreign) => {
                Self::new([self.0.clone(), owner.0].concat())
            }
            _ => Self::for_node(&peer.id),
        }
    }

    /// Whether this rule matches every peer that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.iter().all(|term| other.0.contains(term))
    }
}

impl FromStr for Rule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let rule = Self::new(text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?);
        let count = |is: fn(&Term) -> bool| rule.0.iter().filter(|term| is(term)).count();
        let users = count(|term| matches!(term, Term::User(_)));
        let fault = if rule.0.is_empty() {
            "is empty"
        } else if users > 0 && count(|term| matches!(term, Term::Tag(_))) > 0 {
            "can never match: a node has tags or a user, not both. Write one rule for each"
        } else if users > 1 || count(|term| matches!(term, Term::Label(_))) > 1 {
            "can never match: all of a rule's terms must hold for one node. Write one rule for each"
        } else {
            return Ok(rule);
        };
        Err(Invalid(format!("the rule '{text}' {fault}")))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }
}

json_string!(Rule);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Membership::{Guest, Member, SharedIn, ThisNode};

    fn rule(text: &str) -> Rule {
        text.parse().unwrap()
    }

    #[test]
    fn spellings_of_one_rule_are_equal() {
        assert_eq!(rule(" Tag:CI  Dev-Server. "), rule("dev-server tag:ci"));
    }

    #[test]
    fn foreign_names_and_tags_deny_but_never_grant() {
        let shared = Principal::sample("dev.other.ts.net", SharedIn, "tagged-devices", &["tag:ci"]);
        for text in ["dev", "tag:ci"] {
            assert_eq!(rule(text).grants(&shared), Err(Miss::Foreign));
            assert_eq!(rule(text).denies(&shared), Ok(()));
        }
        assert_eq!(rule("dev.other.ts.net").grants(&shared), Ok(()));
    }

    #[test]
    fn user_matches_guests_but_no_tagged_node() {
        assert_eq!(rule("user:me").grants(&Principal::sample("", Guest, "Me", &[])), Ok(()));
        let tagged = Principal::sample("ci.our.ts.net", Member, "me", &["tag:ci"]);
        assert_eq!(rule("user:me").grants(&tagged), Err(Miss::Tagged));
    }

    #[test]
    fn a_login_with_no_domain_matches_with_and_without_its_at_sign() {
        let peer = |user| Principal::sample("a.our.ts.net", Member, user, &[]);
        assert_eq!(rule("user:bob@").grants(&peer("bob")), Ok(()));
        assert_eq!(rule("user:bob").denies(&peer("bob@")), Ok(()));
        assert_eq!(rule("user:bob@").grants(&peer("bob@example.com")), Err(Miss::User));
    }

    #[test]
    fn our_own_address_must_be_named() {
        let me = Principal::sample("laptop.our.ts.net", ThisNode, "me", &[]);
        assert_eq!(rule("user:me").grants(&me), Err(Miss::ThisNode));
        assert_eq!(rule("laptop user:me").grants(&me), Ok(()));
    }

    #[test]
    fn the_suggested_rule_admits_its_peer() {
        for (peer, expected) in [
            (Principal::sample("a.our.ts.net", Member, "me", &[]), "a user:me"),
            (Principal::sample("a.our.ts.net", Member, "x", &["tag:b", "tag:a"]), "a tag:a tag:b"),
            (Principal::sample("a.our.ts.net", ThisNode, "me", &[]), "a user:me"),
            (Principal::sample("", Guest, "sam", &[]), "node:6e"),
        ] {
            assert_eq!(Rule::granting(&peer).to_string(), expected);
            assert_eq!(Rule::granting(&peer).grants(&peer), Ok(()));
        }
    }

    #[test]
    fn bad_rules_name_the_remedy() {
        for (text, advice) in [
            ("group:eng", "cap:"),
            ("me@example.com", "user:me@example.com"),
            ("tags:ci", "tag:ci"),
            ("tag: ci", "right after the colon"),
            ("100.64.0.1", "node:HEX"),
            ("100.64.0.1.", "node:HEX"),
            ("a b", "one rule for each"),
            ("tag:a,tag:b", "one rule for each"),
            ("", "empty"),
        ] {
            let error = text.parse::<Rule>().unwrap_err().0;
            assert!(error.contains(advice), "{text}: {error}");
        }
    }
}
