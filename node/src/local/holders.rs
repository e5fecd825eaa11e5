//! Where Tailscale's ids become ours. Every WhoIs answer and every status passes through here.

use std::net::SocketAddr;

use tailpost_config::{Holder, Principal, Time};
use tailpost_protocol::Result;
use tailpost_tailnet::{Me, Node};

use super::directory::unavailable;
use crate::LocalNode;

impl LocalNode {
    /// Who is at an address, if Tailscale vouches for anyone there.
    pub async fn who_is_at(&self, me: &Me, address: SocketAddr) -> Result<Option<Principal>> {
        let Some(whois) = self.tailscaled().whois(address).await.map_err(unavailable)? else {
            return Ok(None);
        };
        let (seen, mut news) = (whois.holder(), Vec::new());
        let Some(peer) = whois.principal(me) else { return Ok(None) };
        let known = self.read(|db| db.holders_of(&seen.id))?;
        let id = recognise(seen, &known, &mut news).id;
        self.remember(news);
        Ok(Some(Principal { id, ..peer }))
    }

    /// Gives nodes from a status our ids for them, and the owners that it left out.
    pub(crate) async fn recognise_nodes(&self, nodes: Vec<&mut Node>) -> Result<()> {
        let (mut news, mut doubtful) = (Vec::new(), Vec::new());
        let mut settle = |node: &mut Node, seen: Holder, known: &[Holder]| {
            let holder = recognise(seen, known, &mut news);
            (node.id, node.user) = (holder.id, holder.user);
        };
        self.read(|db| {
            for node in nodes {
                let (seen, known) = (node.holder(), db.holders_of(&node.id)?);
                if leaves_doubt(&seen, &known) {
                    doubtful.push((node, known));
                } else {
                    settle(node, seen, &known);
                }
            }
            Ok(())
        })?;
        for (node, known) in doubtful {
            let seen = self.look_closer(node).await?.unwrap_or_else(|| node.holder());
            settle(node, seen, &known);
        }
        self.remember(news);
        Ok(())
    }

    async fn look_closer(&self, node: &Node) -> Result<Option<Holder>> {
        let Some(ip) = node.ips.first() else { return Ok(None) };
        let whois = self.tailscaled().whois(SocketAddr::new(*ip, 0)).await.map_err(unavailable)?;
        let seen = whois.map(|whois| whois.holder()).filter(|seen| seen.id == node.id);
        Ok(seen.map(|seen| Holder { created: seen.created.or(node.created), ..seen }))
    }

    /// Writes commit in order, so this is on disk before anything that is stored under these ids.
    fn remember(&self, news: Vec<Holder>) {
        if !news.is_empty() {
            drop(self.write(move |tx| news.iter().try_for_each(|holder| tx.remember_holder(holder))));
        }
    }
}

/// Whether WhoIs must be asked as well. Before 1.100 a short status has no users, a full one may lack a user
/// who has only just joined, and none has a machine key.
fn leaves_doubt(seen: &Holder, known: &[Holder]) -> bool {
    let is_as_before = known.first().is_some_and(|latest| latest.changes_in(seen) == 0);
    seen.user.is_empty() || (seen.created.is_none() && !is_as_before)
}

/// Adds the node to `news`, unless it is remembered just as it is.
fn recognise(seen: Holder, known: &[Holder], news: &mut Vec<Holder>) -> Holder {
    let holder = seen.recognised(known, Time::now());
    if let Some(before) = known.first().filter(|before| before.id != holder.id) {
        let (id, was, is) = (before.id.wire_name(), before.name(), holder.name());
        tracing::warn!(
            id,
            was,
            is,
            "an id has passed to another node, which gets none of its mail or rights"
        );
    }
    if known.first() != Some(&holder) {
        news.push(holder.clone());
    }
    holder
}
