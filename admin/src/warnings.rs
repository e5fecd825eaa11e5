//! What is doubtful about a config, in itself and against the nodes that are known.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use tailpost_config::lint::{self, Warning};
use tailpost_config::reach::{self, Known, Standing};
use tailpost_config::{Config, Holder, NodeId, Principal};
use tailpost_node::LocalNode;
use tailpost_protocol::Result;
use tailpost_store::Mailbox;
use tailpost_tailnet::Node;

/// Goes by the stored nodes. Call [`look_around`] first, unless that was just done.
pub(crate) fn warnings(here: &LocalNode, config: &Config) -> Vec<Warning> {
    let mut found = lint::warnings(config);
    found.extend(reach::warnings(config, &known_nodes(here).unwrap_or_default()));
    found.extend(ingest_warnings(here, config));
    found
}

/// Brings the stored nodes up to date, if Tailscale is there to ask.
pub(crate) async fn look_around(here: &LocalNode) {
    let _ = here.netmap().await;
}

pub(crate) fn known_nodes(here: &LocalNode) -> Result<Vec<Known>> {
    let Some(me) = here.last_me()? else { return Ok(Vec::new()) };
    let (holders, present) = here.read(|db| Ok((db.all_holders()?, db.all_peers::<Node>()?)))?;
    let present: HashMap<NodeId, Node> = present.into_iter().map(|node| (node.id.clone(), node)).collect();
    let mut latest: HashMap<NodeId, Standing> = HashMap::new();
    let mut known = Vec::new();
    for holder in holders {
        let standing = match latest.get(&holder.id.unmarked()) {
            Some(replaced) => replaced.clone(),
            None if present.contains_key(&holder.id) => Standing::Present,
            None => Standing::Absent,
        };
        latest
            .entry(holder.id.unmarked())
            .or_insert_with(|| Standing::Replaced { name: holder.name(), id: holder.id.clone() });
        let Holder { id, dns_name, user, tags, .. } = holder;
        let ip = present.get(&id).and_then(|node| node.ips.first().copied());
        let (ip, membership) =
            (ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), me.membership_of(&id, &dns_name, false));
        known.push(Known {
            peer: Principal { id, dns_name, ip, membership, user, tags, caps: Vec::new() },
            standing,
        });
    }
    Ok(known)
}

pub(crate) fn ingest_warnings(mailbox: &Mailbox, config: &Config) -> Vec<Warning> {
    tailpost_routes::lint::warnings(config, |source| {
        mailbox.read(|db| db.seen_logins(source)).unwrap_or_default()
    })
}
