//! The tailnet as this node sees it, and the names by which people pick a node.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tailpost_config::{Holder, Host, Membership, NodeId, Time, text};

/// Whether Tailscale hands out this address: 100.64.0.0/10 or fd7a:115c:a1e0::/48.
pub fn is_tailnet_address(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => matches!(ip.octets(), [100, 64..=127, ..]),
        IpAddr::V6(ip) => matches!(ip.segments(), [0xfd7a, 0x115c, 0xa1e0, ..]),
    }
}

/// A node in tailscaled's status. This finds an address; it proves no identity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    /// In lower case, without the final dot. Empty for a guest.
    pub dns_name: String,
    pub ips: Vec<IpAddr>,
    pub user: String,
    pub tags: Vec<String>,
    /// Connected to the control server: a hint only.
    pub online: bool,
    /// Its key has expired. It keeps its id when it logs in again.
    #[serde(default)]
    pub expired: bool,
    #[serde(skip)]
    pub created: Option<Time>,
}

impl Node {
    pub fn label(&self) -> &str {
        self.dns_name.split('.').next().unwrap_or_default()
    }

    /// The MagicDNS name, or the stable name for a node that has none.
    pub fn name(&self) -> String {
        if self.dns_name.is_empty() { self.id.stable_name() } else { self.dns_name.clone() }
    }

    pub fn holder(&self) -> Holder {
        Holder {
            id: self.id.unmarked(),
            dns_name: self.dns_name.clone(),
            user: self.user.clone(),
            tags: self.tags.clone(),
            created: self.created,
            machine: None,
            met_at: None,
        }
    }

    pub fn is(&self, host: &Host) -> bool {
        match host {
            Host::Name(name) => self.dns_name == *name || self.label() == name,
            Host::Ip(ip) => self.ips.contains(ip),
            Host::Node(id) => self.id == *id,
        }
    }
}

/// Which tailnet this is. Rules written for one mean nothing in another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TailnetName {
    pub name: String,
    /// Empty where names have no dots.
    pub suffix: String,
}

impl TailnetName {
    /// Whether a name is one label and our suffix.
    pub fn owns(&self, dns_name: &str) -> bool {
        !dns_name.is_empty() && dns_name.split_once('.').map_or("", |(_, suffix)| suffix) == self.suffix
    }
}

impl fmt::Display for TailnetName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.name.as_str(), self.suffix.as_str()) {
            (only, "") | ("", only) => f.write_str(only),
            (name, suffix) if name == suffix => f.write_str(name),
            (name, suffix) => write!(f, "{name} ({suffix})"),
        }
    }
}

/// This node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Me {
    pub node: Node,
    pub tailnet: TailnetName,
    /// tailscaled has no network interface, and relays connections itself.
    pub userspace: bool,
}

impl Me {
    pub fn membership_of(&self, id: &NodeId, dns_name: &str, is_shared: bool) -> Membership {
        match () {
            () if id.unmarked() == self.node.id.unmarked() => Membership::ThisNode,
            () if dns_name.is_empty() => Membership::Guest,
            () if !is_shared && self.tailnet.owns(dns_name) => Membership::Member,
            () => Membership::SharedIn,
        }
    }

    /// Our address and a node's, of one family.
    pub fn path_to(&self, node: &Node) -> Option<(IpAddr, IpAddr)> {
        let pair =
            |ip: &IpAddr| Some((*self.node.ips.iter().find(|own| own.is_ipv4() == ip.is_ipv4())?, *ip));
        node.ips.iter().find_map(pair)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Netmap {
    pub me: Me,
    pub peers: Vec<Node>,
    /// The admin's extra DNS records.
    pub aliases: Vec<(String, IpAddr)>,
}

/// A short name that several nodes have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("'{name}' could be any of {}", text::list(.candidates))]
pub struct Ambiguous {
    pub name: String,
    pub candidates: Vec<String>,
}

impl Node {
    /// The one node among `nodes` that `host` names.
    pub fn pick<'a>(
        host: &Host,
        nodes: impl IntoIterator<Item = &'a Self>,
    ) -> Result<Option<&'a Self>, Ambiguous> {
        let mut found: Vec<&Self> = nodes.into_iter().filter(|node| node.is(host)).collect();
        if found.len() > 1 {
            return Err(Ambiguous {
                name: host.to_string(),
                candidates: found.iter().map(|n| n.name()).collect(),
            });
        }
        Ok(found.pop())
    }
}
