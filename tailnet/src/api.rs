//! LocalAPI's replies. Any field may be absent or null, and none that a peer writes is read.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use serde::{Deserialize, Deserializer};
use tailpost_config::{Holder, NodeId, Principal, Time};

use crate::{Me, Netmap, Node, TailnetName};

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(value: D) -> Result<T, D::Error> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}

/// Declares a reply whose fields all default.
macro_rules! reply {
    ($(#[$doc:meta])* $vis:vis struct $name:ident { $($key:literal $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Default, Deserialize)]
        $vis struct $name {
            $(#[serde(rename = $key, default, deserialize_with = "or_default")] pub(crate) $field: $type,)*
        }
    };
}

reply! {
    /// The answer to `whois`.
    pub struct Whois {
        "Node" node: WhoisNode,
        "UserProfile" profile: Profile,
        "CapMap" caps: BTreeMap<String, serde_json::Value>,
    }
}

reply! {
    pub(crate) struct WhoisNode {
        "StableID" id: NodeId,
        "Name" name: String,
        "Sharer" sharer: i64,
        "Created" created: String,
        "Machine" machine: String,
        "Tags" tags: Vec<String>,
        "Addresses" addresses: Vec<String>,
        "Expired" expired: bool,
        "UnsignedPeerAPIOnly" unsigned: bool,
    }
}

reply! {
    pub(crate) struct Profile {
        "LoginName" login: String,
    }
}

reply! {
    pub(crate) struct TailscaleStatus {
        "BackendState" state: String,
        "TUN" tun: bool,
        "Self" me: StatusNode,
        "Peer" peers: HashMap<String, StatusNode>,
        "User" users: HashMap<i64, Profile>,
        "CurrentTailnet" tailnet: CurrentTailnet,
        "ExtraRecords" records: Vec<DnsRecord>,
    }
}

reply! {
    pub(crate) struct StatusNode {
        "ID" id: NodeId,
        "DNSName" name: String,
        "TailscaleIPs" ips: Vec<IpAddr>,
        "Tags" tags: Vec<String>,
        "UserID" user: i64,
        "Created" created: String,
        "Online" online: bool,
        "Expired" expired: bool,
    }
}

reply! {
    pub(crate) struct CurrentTailnet {
        "Name" name: String,
        "MagicDNSSuffix" suffix: String,
    }
}

reply! {
    pub(crate) struct DnsRecord {
        "Name" name: String,
        "Value" value: String,
    }
}

reply! {
    pub(crate) struct Prefs {
        "ShieldsUp" shields_up: bool,
    }
}

fn plain(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

/// Go writes the year 1 for a time that it does not have.
fn moment(text: &str) -> Option<Time> {
    text.parse::<jiff::Timestamp>().ok().map(Time::from).filter(|at| at.millis() > 0)
}

impl Whois {
    /// The node behind the address, whether or not Tailscale vouches for it.
    pub fn holder(&self) -> Holder {
        let node = &self.node;
        // A key that is not given may be written as all zeros.
        let has_key = node.machine.trim_start_matches("mkey:").bytes().any(|digit| digit != b'0');
        Holder {
            id: node.id.clone(),
            dns_name: plain(&node.name),
            user: self.profile.login.clone(),
            tags: node.tags.clone(),
            created: moment(&node.created),
            machine: has_key.then(|| node.machine.clone()),
            met_at: None,
        }
    }

    /// The peer as rules see it, or `None` if Tailscale does not vouch for it.
    pub fn principal(self, me: &Me) -> Option<Principal> {
        let node = self.node;
        if node.expired || node.unsigned || node.id.0.is_empty() {
            return None;
        }
        let dns_name = plain(&node.name);
        let membership = me.membership_of(&node.id, &dns_name, node.sharer != 0);
        Some(Principal {
            ip: node.addresses.iter().find_map(|prefix| prefix.split('/').next()?.parse().ok())?,
            id: node.id,
            dns_name,
            membership,
            user: self.profile.login,
            tags: node.tags,
            caps: self.caps.into_keys().collect(),
        })
    }
}

impl StatusNode {
    /// Mullvad's exit nodes and Funnel's relays come by the hundred, and are nobody's machines.
    fn is_infrastructure(&self) -> bool {
        let name = plain(&self.name);
        name.ends_with(".mullvad.ts.net")
            || (name.is_empty() && self.tags.iter().any(|tag| tag == "tag:ingress"))
    }
}

impl TailscaleStatus {
    /// The tailnet, or the state that tailscaled is in instead of running.
    pub(crate) fn netmap(self) -> Result<Netmap, String> {
        if self.state != "Running" || self.me.ips.is_empty() {
            return Err(self.state);
        }
        let node = |node: StatusNode| Node {
            dns_name: plain(&node.name),
            user: self.users.get(&node.user).map_or_default(|user| user.login.clone()),
            id: node.id,
            ips: node.ips,
            tags: node.tags,
            online: node.online && !node.expired,
            expired: node.expired,
            created: moment(&node.created),
        };
        let mut peers: Vec<Node> =
            self.peers.into_values().filter(|peer| !peer.is_infrastructure()).map(node).collect();
        peers.sort_by(|a, b| (&a.dns_name, &a.id).cmp(&(&b.dns_name, &b.id)));
        let me = node(self.me);
        // Headscale without a base domain gives dotless names, and our own as the "suffix".
        let suffix = if me.dns_name.contains('.') { plain(&self.tailnet.suffix) } else { String::new() };
        let tailnet = TailnetName { name: self.tailnet.name, suffix };
        let aliases =
            self.records.iter().filter_map(|r| Some((plain(&r.name), r.value.parse().ok()?))).collect();
        Ok(Netmap { me: Me { node: me, tailnet, userspace: !self.tun }, peers, aliases })
    }
}
