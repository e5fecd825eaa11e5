//! From an address to the lines that it leads to, and back.

use tailpost_config::{Dest, Place, text};
use tailpost_protocol::outbox::{Route, Target};
use tailpost_protocol::{Code, Hint, Result};
use tailpost_tailnet::Node;

use crate::LocalNode;

impl LocalNode {
    pub async fn routes(&self, dest: &Dest) -> Result<Vec<Route>> {
        let nodes = match &dest.place {
            Place::Local => return Ok(vec![Route::LOCAL]),
            Place::Source(name) => return Ok(vec![Route { target: Target::Source(name.clone()), port: 0 }]),
            Place::Host(host) => vec![self.resolve(host).await?],
            Place::Tag(tag) => self.tagged(tag).await?,
        };
        nodes.iter().map(|node| self.route_to(&node.id, dest.port)).collect()
    }

    pub(crate) fn route_to(&self, node: &tailpost_config::NodeId, port: Option<u16>) -> Result<Route> {
        let own_port = self.config().port.get();
        let port = port.unwrap_or(own_port);
        let is_me = port == own_port && self.last_me()?.is_some_and(|me| me.node.id == *node);
        Ok(if is_me { Route::LOCAL } else { Route { target: Target::Node(node.clone()), port } })
    }

    /// Another tailnet's `tag:ci` is not ours, so shared-in nodes are left out.
    async fn tagged(&self, tag: &str) -> Result<Vec<Node>> {
        let netmap = self.last_netmap().await?;
        let ours = || {
            netmap.peers.iter().chain([&netmap.me.node]).filter(|node| netmap.me.tailnet.owns(&node.dns_name))
        };
        let has_tag = |node: &&Node| node.tags.iter().any(|own| own.eq_ignore_ascii_case(tag));
        let nodes: Vec<Node> = ours().filter(has_tag).cloned().collect();
        if nodes.is_empty() {
            let near = text::nearest(tag, ours().flat_map(|node| &node.tags).map(String::as_str));
            let hint = match near {
                Some(near) => Hint::Words(format!("did you mean '{near}'?")),
                None => Hint::ForOwner("`tailpost peers` shows each machine's tags".into()),
            };
            return Err(Code::UnknownPeer
                .because(format!("no machine on this tailnet has {tag}, unless its policy hides them"))
                .hint(hint));
        }
        Ok(nodes)
    }

    /// Whether an address is this machine. It fails if it is no machine at all.
    pub async fn is_local(&self, dest: &Dest) -> Result<bool> {
        Ok(self.routes(dest).await? == [Route::LOCAL])
    }
}
