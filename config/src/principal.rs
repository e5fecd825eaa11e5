//! Who a peer is, as far as Tailscale vouches for it.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NodeId;

/// How a node stands to our tailnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Membership {
    #[strum(to_string = "a node of this tailnet")]
    Member,
    /// Also what traffic from Serve, Funnel or any local proxy looks like.
    #[strum(to_string = "this node itself")]
    ThisNode,
    #[strum(to_string = "a node shared in from another tailnet")]
    SharedIn,
    /// Someone this node was shared with. Such a node has no name here.
    #[strum(to_string = "a guest from another tailnet")]
    Guest,
}

/// A WhoIs answer, less everything that the peer writes about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    pub id: NodeId,
    /// The MagicDNS name, in lower case and without the final dot. Empty for a guest.
    pub dns_name: String,
    pub ip: IpAddr,
    pub membership: Membership,
    pub user: String,
    pub tags: Vec<String>,
    /// What the tailnet's grants give this peer towards us.
    pub caps: Vec<String>,
}

impl Principal {
    /// The first label of the MagicDNS name.
    pub fn label(&self) -> &str {
        self.dns_name.split('.').next().unwrap_or_default()
    }

    /// The MagicDNS name, or the stable name for a node that has none.
    pub fn name(&self) -> String {
        if self.dns_name.is_empty() { self.id.stable_name() } else { self.dns_name.clone() }
    }

    /// Its tags, or else its user, as a rule.
    pub fn owner(&self) -> String {
        owner_terms(&self.user, &self.tags).join(" ")
    }

    /// Whether its name and tags were given by our own tailnet's admins.
    pub fn is_ours(&self) -> bool {
        matches!(self.membership, Membership::Member | Membership::ThisNode)
    }
}

/// Who owns a node, as the terms of a rule: its tags, or else its user.
pub fn owner_terms(user: &str, tags: &[String]) -> Vec<String> {
    if tags.is_empty() { vec![format!("user:{user}")] } else { tags.into() }
}

#[cfg(test)]
impl Principal {
    pub(crate) fn sample(name: &str, membership: Membership, user: &str, tags: &[&str]) -> Self {
        Self {
            id: NodeId(format!("n{name}")),
            dns_name: name.into(),
            ip: [100, 64, 0, 9].into(),
            membership,
            user: user.into(),
            tags: tags.iter().map(ToString::to_string).collect(),
            caps: Vec::new(),
        }
    }
}
