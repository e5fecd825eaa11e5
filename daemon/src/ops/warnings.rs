//! What is doubtful about a config, in itself and against the nodes that are known.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use tailpost_config::lint::{self, Warning};
use tailpost_config::reach::{self, Known, Standing};
use tailpost_config::{Config, Holder, NodeId, Principal};
use tailpost_mailbox::Result;
use tailpost_tailnet::Node;

use crate::App;

impl App {
    /// Goes by the stored nodes. Call [`Self::look_around`] first, unless that was just done.
    pub(crate) fn warnings(&self, config: &Config) -> Vec<Warning> {
        let mut found = lint::warnings(config);
        found.extend(reach::warnings(config, &self.known_nodes().unwrap_or_default()));
        found.extend(self.ingest_warnings(config));
        found
    }

    /// Brings the stored nodes up to date, if Tailscale is there to ask.
    pub(crate) async fn look_around(&self) {
        let _ = self.netmap().await;
    }

    pub(crate) fn known_nodes(&self) -> Result<Vec<Known>> {
        let Some(me) = self.last_me()? else { return Ok(Vec::new()) };
        let (holders, present) = self.read(|db| Ok((db.all_holders()?, db.all_peers::<Node>()?)))?;
        let present: HashMap<NodeId, Node> =
            present.into_iter().map(|node| (node.id.clone(), node)).collect();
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
}
