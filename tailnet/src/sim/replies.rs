//! The simulator's JSON. A test holds it to replies recorded from a real tailscaled.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value, json};

use super::{SimNode, State};

fn number(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish() >> 1
}

fn login(node: &SimNode) -> &str {
    if node.tags.is_empty() { &node.user } else { "tagged-devices" }
}

fn profile(node: &SimNode) -> Value {
    json!({"ID": number(login(node)), "LoginName": login(node), "DisplayName": login(node)})
}

fn rooted(node: &SimNode) -> String {
    if node.dns_name.is_empty() { String::new() } else { format!("{}.", node.dns_name) }
}

/// Adds the keys that tailscaled leaves out when they are empty.
fn with_optional_keys(mut value: Value, node: &SimNode) -> Value {
    if !node.tags.is_empty() {
        value["Tags"] = json!(node.tags);
    }
    if let Some(created) = &node.created {
        value["Created"] = json!(created);
    }
    if node.expired {
        value["Expired"] = json!(true);
    }
    value
}

fn full_node(node: &SimNode) -> Value {
    let addresses: Vec<_> =
        node.ips.iter().map(|ip| format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 })).collect();
    let value = json!({
        "ID": number(&node.id), "StableID": node.id, "Name": rooted(node), "User": number(login(node)),
        "Addresses": addresses, "Online": node.online,
    });
    with_optional_keys(value, node)
}

pub(super) fn whois(node: &SimNode) -> Value {
    let caps: Map<_, _> = node.caps.iter().map(|cap| (cap.clone(), json!([{}]))).collect();
    let caps = Some(caps).filter(|caps| !caps.is_empty());
    node.whois
        .clone()
        .unwrap_or_else(|| json!({"Node": full_node(node), "UserProfile": profile(node), "CapMap": caps}))
}

pub(super) fn status(state: &State, me: &SimNode, with_peers: bool) -> Value {
    if me.state != "Running" {
        return json!({"TUN": false, "BackendState": me.state, "Self": null, "Peer": null, "CurrentTailnet": null});
    }
    let entry = |node: &SimNode| {
        let value = json!({
            "ID": node.id, "DNSName": rooted(node), "UserID": number(login(node)),
            "TailscaleIPs": node.ips, "Online": node.online,
        });
        with_optional_keys(value, node)
    };
    let others = || state.nodes.values().filter(|node| with_peers && node.id != me.id);
    let peers: Map<_, _> =
        others().map(|node| (format!("nodekey:{:064x}", number(&node.id)), entry(node))).collect();
    let users: Map<_, _> =
        others().chain([me]).map(|node| (number(login(node)).to_string(), profile(node))).collect();
    let records: Vec<_> = state.aliases.iter().map(|(name, ip)| json!({"Name": name, "Value": ip})).collect();
    let suffix = me.dns_name.split_once('.').map_or(me.dns_name.as_str(), |(_, suffix)| suffix);
    json!({
        "Version": "simulated", "TUN": false, "BackendState": me.state, "TailscaleIPs": me.ips, "Self": entry(me),
        "CurrentTailnet": {"Name": suffix, "MagicDNSSuffix": suffix, "MagicDNSEnabled": true},
        "ExtraRecords": Some(records).filter(|records| !records.is_empty()),
        "Peer": Some(peers).filter(|peers| !peers.is_empty()), "User": (with_peers || !me.is_old).then_some(users),
    })
}

/// The bus's first line, or the one that follows a change. Clients take that as a doorbell only.
pub(super) fn notification(state: &State, me: &SimNode, first: bool) -> Value {
    if first {
        json!({"Version": "simulated", "State": if me.state == "Running" { 6 } else { 2 }})
    } else {
        let peers: Vec<_> =
            state.nodes.values().filter(|node| node.id != me.id).take(1).map(full_node).collect();
        json!({"Version": "simulated", "PeersChanged": peers})
    }
}
