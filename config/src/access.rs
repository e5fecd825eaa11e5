//! Who may write to this machine, and to each of its agents.

use crate::{AccessMode, AgentName, Config, Membership, Principal, Rule};

/// Why a peer is admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admitted<'a> {
    /// `tailnet` mode admits our own tailnet's nodes.
    AsMember,
    By(&'a Rule),
}

/// Why a peer is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error("peer denied by access policy")]
    Denied(Rule),
    #[error("peer not in allow list")]
    NotAllowed,
    #[error("agent '{0}' does not accept mail from this peer")]
    NotAccepted(AgentName),
}

/// Decides whether a peer may talk to this machine at all.
pub fn admit<'a>(config: &'a Config, peer: &Principal) -> Result<Admitted<'a>, Refused> {
    if let Some(rule) = config.deny.iter().find(|rule| rule.denies(peer).is_ok()) {
        return Err(Refused::Denied(rule.clone()));
    }
    if config.access_mode() == AccessMode::Tailnet && peer.membership == Membership::Member {
        return Ok(Admitted::AsMember);
    }
    config.allow.iter().find(|rule| rule.grants(peer).is_ok()).map(Admitted::By).ok_or(Refused::NotAllowed)
}

/// Decides whether an admitted peer may write to one agent.
pub fn accept(config: &Config, peer: &Principal, agent: Option<&AgentName>) -> Result<(), Refused> {
    let Some(name) = agent else { return Ok(()) };
    match config.agents.get(name).and_then(|agent| agent.accept_from.as_ref()) {
        Some(rules) if !rules.iter().any(|rule| rule.grants(peer).is_ok()) => {
            Err(Refused::NotAccepted(name.clone()))
        }
        _ => Ok(()),
    }
}

impl Refused {
    /// The rule that would admit the peer. Nothing outweighs `deny`.
    pub fn admitting_rule(&self, peer: &Principal) -> Option<Rule> {
        (!matches!(self, Self::Denied(_))).then(|| Rule::granting(peer))
    }

    /// What the sender is told. The receiver's own rules stay private.
    pub fn explain(&self, peer: &Principal) -> String {
        let list = match self {
            Self::NotAccepted(agent) => format!("agents.{agent}.accept_from"),
            _ => "allow".into(),
        };
        let (who, catch) = match peer.membership {
            Membership::Member => (String::new(), ""),
            Membership::ThisNode => {
                (format!(" (it is {})", peer.membership), ", and Serve and Funnel traffic with it")
            }
            outsider => (format!(" (it is {outsider})"), ""),
        };
        match self.admitting_rule(peer) {
            Some(rule) => format!("{self}{who}; adding \"{rule}\" to {list} there would admit it{catch}"),
            None => format!("{self}; only removing the receiver's deny rule would admit it"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tailnet_mode_admits_members_only() {
        let config = Config::default();
        let peer = |membership| Principal::sample("a.x.ts.net", membership, "me", &[]);
        assert_eq!(admit(&config, &peer(Membership::Member)), Ok(Admitted::AsMember));
        for other in [Membership::ThisNode, Membership::SharedIn, Membership::Guest] {
            assert_eq!(admit(&config, &peer(other)), Err(Refused::NotAllowed));
        }
    }

    #[test]
    fn deny_wins_and_an_allow_list_implies_its_mode() {
        let config = Config::parse(r#"{"allow": ["user:me"], "deny": ["b"]}"#).unwrap();
        let verdict = |name, user| admit(&config, &Principal::sample(name, Membership::Member, user, &[]));
        assert!(verdict("a.x.ts.net", "me").is_ok());
        assert!(matches!(verdict("b.x.ts.net", "me"), Err(Refused::Denied(_))));
        assert_eq!(verdict("c.x.ts.net", "you"), Err(Refused::NotAllowed));
    }
}
