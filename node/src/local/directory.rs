//! Who this node is and who else is there: from tailscaled, or as last known when it is down.

use std::net::SocketAddr;

use tailpost_config::{Host, Principal, text};
use tailpost_protocol::{Code, Error, Hint, Result};
use tailpost_store::db::Meta;
use tailpost_store::peers::KnownPeer;
use tailpost_tailnet::{Me, Netmap, Node, TailnetName};

use crate::LocalNode;

pub fn unavailable(error: impl std::fmt::Display) -> Error {
    Code::TailscaleUnavailable
        .because(error)
        .hint("start Tailscale and log in, or set tailscale_socket in the config")
}

impl LocalNode {
    /// This node, as long as it is on the tailnet that the rules were written for.
    pub async fn me(&self) -> Result<Me> {
        let mut me = self.tailscaled().me().await.map_err(unavailable)?;
        self.check_tailnet(&me.tailnet).await?;
        self.recognise_nodes(vec![&mut me.node]).await?;
        Ok(me)
    }

    /// Asks tailscaled for the whole tailnet, and remembers it.
    pub async fn netmap(&self) -> Result<Netmap> {
        let mut netmap = self.tailscaled().netmap().await.map_err(unavailable)?;
        self.check_tailnet(&netmap.me.tailnet).await?;
        self.recognise_nodes(netmap.peers.iter_mut().chain([&mut netmap.me.node]).collect()).await?;
        let me = netmap.me.clone();
        let known = |node: &Node| KnownPeer { id: node.id.clone(), name: node.name(), node: node.clone() };
        let nodes: Vec<_> = netmap.peers.iter().chain([&me.node]).map(known).collect();
        self.write(move |tx| tx.set_meta(Meta::Me, &me).and_then(|()| tx.remember_peers(&nodes))).await?;
        Ok(netmap)
    }

    /// The tailnet as it is, or else as it last was.
    pub async fn last_netmap(&self) -> Result<Netmap> {
        self.netmap().await.or_else(|down| {
            let (me, mut peers) = self.read(|db| Ok((db.meta::<Me>(Meta::Me)?, db.all_peers::<Node>()?)))?;
            let me = me.ok_or(down)?;
            peers.retain(|node| node.id != me.node.id);
            Ok(Netmap { me, peers, aliases: Vec::new() })
        })
    }

    pub fn last_me(&self) -> Result<Option<Me>> {
        self.read(|db| db.meta(Meta::Me))
    }

    /// The node that a name, address or stable name stands for. It may be this one.
    pub async fn resolve(&self, host: &Host) -> Result<Node> {
        // A daemon keeps the stored list fresh, which spares tailscaled a whole status for each command.
        if self.home.daemon_runs()? {
            let stored = self.read(|db| match host {
                Host::Name(name) => db.peers_like(name),
                Host::Node(id) => Ok(db.peer(id)?.into_iter().collect()),
                Host::Ip(_) => Ok(Vec::new()),
            })?;
            // The list lags by a moment, and the name may just have changed hands.
            if let (Ok(Some(node)), Some(me)) = (Node::pick(host, &stored), self.last_me()?)
                && self.whois(&me, node).await.is_ok_and(|peer| peer.dns_name == node.dns_name)
            {
                return Ok(node.clone());
            }
        }
        let netmap = self.last_netmap().await.map_err(|error| self.agent_hint(host, error))?;
        let found = Node::pick(host, netmap.peers.iter().chain([&netmap.me.node])).map_err(|ambiguous| {
            let details = serde_json::json!({"candidates": ambiguous.candidates});
            Code::Ambiguous.because(ambiguous).hint("use the full name").details(details)
        })?;
        let found = match (found, host) {
            (None, Host::Name(name)) => netmap.alias(name).await,
            (found, _) => found,
        };
        match found {
            Some(node) => Ok(node.clone()),
            None => Err(self.agent_hint(host, self.unknown(host, &netmap).await)),
        }
    }

    /// Why no node answers to a name.
    async fn unknown(&self, host: &Host, netmap: &Netmap) -> Error {
        if let Host::Node(id) = host
            && let Ok(Some(successor)) = self.read(|db| db.successor(id))
        {
            return Code::UnknownPeer
                .because(format!("{host} was another machine before it became {}", successor.name()))
                .hint(format!("for the new one, write its name or {}", successor.id.stable_name()));
        }
        let hint = match text::nearest(&host.to_string(), netmap.peers.iter().map(Node::label)) {
            Some(near) => Hint::Words(format!("did you mean '{near}'?")),
            None => Hint::ForOwner("`tailpost peers` lists them".into()),
        };
        let why = match self.tailscaled().me().await {
            Ok(_) => format!("no machine on the tailnet is '{host}', unless the tailnet's policy hides it"),
            Err(down) => format!("no machine that was last seen on the tailnet is '{host}': {down}"),
        };
        Code::UnknownPeer.because(why).hint(hint)
    }

    /// What WhoIs says of a node now.
    pub async fn whois(&self, me: &Me, node: &Node) -> Result<Principal> {
        let unknown = || {
            let why = if node.expired { ", whose key has expired" } else { "" };
            Code::UnknownPeer.because(format!("Tailscale does not vouch for {}{why}", node.name()))
        };
        // The address that would be dialled is the one to ask about.
        let ip = me.path_to(node).map(|(_, ip)| ip).or(node.ips.first().copied()).ok_or_else(unknown)?;
        let peer = self.who_is_at(me, SocketAddr::new(ip, 0)).await?;
        peer.filter(|peer| peer.id == node.id).ok_or_else(unknown)
    }

    /// A node's first label where that is unambiguous as an address, and otherwise its full name.
    pub fn short_name(&self, name: &str) -> String {
        match self.read(|db| db.peers_like::<Node>(name)).as_deref() {
            Ok([only]) if only.dns_name == name => only.label().into(),
            _ => name.into(),
        }
    }

    /// Someone who typed an agent's name as a machine's forgot the `@`.
    fn agent_hint(&self, host: &Host, error: Error) -> Error {
        match host.to_string().parse() {
            Ok(agent) if self.config().knows(&agent) => {
                error.hint(format!("for the agent on this machine, write @{agent}"))
            }
            _ => error,
        }
    }

    /// The first tailnet seen is pinned. In any other, `tag:ci` would be somebody else's.
    async fn check_tailnet(&self, now: &TailnetName) -> Result<()> {
        match self.read(|db| db.meta::<TailnetName>(Meta::Tailnet))? {
            Some(pinned) if pinned == *now => Ok(()),
            Some(pinned) => Err(Code::TailnetChanged
                .because(format!(
                    "Tailscale is on the tailnet {now}, but the rules here were written for {pinned}"
                ))
                .owner_hint(
                    "switch back, or review the rules and run `tailpost policy set --this-tailnet --apply`",
                )),
            None => {
                let now = now.clone();
                self.write(move |tx| tx.set_meta(Meta::Tailnet, &now)).await
            }
        }
    }
}
