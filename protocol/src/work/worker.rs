//! A `work` process, and which mail it may take.

use serde::{Deserialize, Serialize};
use tailpost_config::access::{self, Refused};
use tailpost_config::{AgentName, Config, Period, Rule, WakeLevel};

use crate::Sender;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub id: String,
    pub agent: AgentName,
    pub pid: u32,
    pub lease: Period,
    #[serde(default)]
    pub wake_only: bool,
}

impl Worker {
    pub fn lock_name(&self) -> String {
        format!("worker-{}", self.id)
    }

    /// Whether it would claim a ready message from `sender`, for `agent`, at this wake level.
    pub fn takes(
        &self,
        config: &Config,
        sender: &Sender,
        agent: Option<&AgentName>,
        level: WakeLevel,
    ) -> bool {
        let least = if self.wake_only { WakeLevel::Now } else { WakeLevel::Batch };
        agent == Some(&self.agent) && level >= least && Bar::against(config, agent, sender).is_none()
    }
}

/// What keeps a worker from a peer's mail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Bar {
    /// The agent has no `accept_from`, or that leaves the peer out. This rule would take it in.
    NotAccepted(Rule),
    /// The machine no longer admits the peer.
    Refused(Refused),
}

impl Bar {
    /// Running a command is more than storing a message, so the rules are applied again, as they are now.
    pub fn against(config: &Config, agent: Option<&AgentName>, sender: &Sender) -> Option<Self> {
        let peer = sender.peer()?;
        if let Err(refused) = access::admit(config, peer) {
            return Some(Self::Refused(refused));
        }
        let is_accepted =
            config.agent(agent).accept_from.is_some() && access::accept(config, peer, agent).is_ok();
        (!is_accepted).then(|| Self::NotAccepted(Rule::granting(peer)))
    }

    pub fn cause(&self, agent: &AgentName) -> String {
        match self {
            Self::NotAccepted(_) => format!("@{agent} has no accept_from rule for that sender"),
            Self::Refused(refused) => format!("the access policy now refuses that sender ({refused})"),
        }
    }

    pub fn remedy(&self, agent: &AgentName) -> String {
        match self {
            Self::NotAccepted(rule) => {
                // A rule may have several words, and a login may have an apostrophe.
                let rule = rule.to_string().replace('\'', r"'\''");
                format!("to have it run, use `tailpost agents add {agent} --accept-from '{rule}' --apply`")
            }
            Self::Refused(_) => "admit the sender again, or ack its mail".into(),
        }
    }
}
