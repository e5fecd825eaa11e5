//! Names that only an admin's DNS records know.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use hickory_resolver::Resolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;

use crate::{Me, Netmap, Node};

const MAGIC_DNS: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 100);
const TIMEOUT: Duration = Duration::from_secs(2);

impl Netmap {
    /// The node behind a DNS alias. An answer that is no node's address does not count.
    pub async fn alias(&self, name: &str) -> Option<&Node> {
        let mut ips: Vec<IpAddr> =
            self.aliases.iter().filter(|(alias, _)| alias == name).map(|a| a.1).collect();
        if ips.is_empty() {
            ips = tokio::time::timeout(TIMEOUT, ask_magic_dns(&self.me, name)).await.ok()??;
        }
        self.peers.iter().chain([&self.me.node]).find(|node| node.ips.iter().any(|ip| ips.contains(ip)))
    }
}

async fn ask_magic_dns(me: &Me, name: &str) -> Option<Vec<IpAddr>> {
    // Without a tailnet interface the question would go out on the ordinary network.
    let own = me.node.ips.iter().find(|ip| ip.is_ipv4() && !me.userspace)?;
    let mut server = NameServerConfig::udp(MAGIC_DNS.into());
    for connection in &mut server.connections {
        connection.bind_addr = Some(SocketAddr::new(*own, 0));
    }
    let config = ResolverConfig::from_parts(None, Vec::new(), vec![server]);
    let mut resolver = Resolver::builder_with_config(config, TokioRuntimeProvider::default());
    resolver.options_mut().use_hosts_file = ResolveHosts::Never;
    let full = if name.contains('.') { format!("{name}.") } else { format!("{name}.{}.", me.tailnet.suffix) };
    Some(resolver.build().ok()?.lookup_ip(full).await.ok()?.iter().collect())
}
