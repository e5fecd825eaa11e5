//! Keeps a listener on each of this node's tailnet addresses, and on nothing else.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use tailpost_config::Config;
use tailpost_node::way_in::port_taken;
use tailpost_protocol::Result;
use tailpost_tailnet::Me;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::server::{Server, accept, bind};

const RETRY: Duration = Duration::from_millis(250);

fn wanted(me: &Me, config: &Config) -> Vec<SocketAddr> {
    let ips: Vec<IpAddr> = if me.userspace {
        vec![Ipv4Addr::LOCALHOST.into()]
    } else {
        me.node.ips.iter().copied().filter(|ip| config.bind.is_none_or(|only| only == *ip)).collect()
    };
    ips.into_iter().map(|ip| SocketAddr::new(ip, config.port.get())).collect()
}

/// Listeners stay while tailscaled is away, so that callers are told 503 and come back.
pub(super) async fn run(
    server: Server,
    mut me: watch::Receiver<Option<Me>>,
    connections: TaskTracker,
    network: Handle,
) -> Result<()> {
    let (here, stop) = (&server.here, &server.here.signals.stop);
    let mut config_changed = here.signals.config.subscribe();
    let mut listening: HashMap<SocketAddr, AbortOnDropHandle<()>> = HashMap::new();
    let mut has_listened = false;
    while !stop.is_cancelled() {
        let config = here.config();
        here.signals.health.set("config", here.config_problem().map(|problem| problem.to_string()));
        let addresses = me.borrow_and_update().as_ref().map(|me| wanted(me, &config));
        let mut problem = addresses
            .as_ref()
            .filter(|all| all.is_empty())
            .map(|_| "bind is not one of this node's addresses".into());
        let addresses = addresses.unwrap_or_default();
        listening.retain(|address, _| addresses.contains(address));
        for address in addresses {
            if listening.contains_key(&address) {
                continue;
            }
            match bind(address, &network) {
                Ok(listener) => {
                    tracing::info!(%address, "listening");
                    let task =
                        network.spawn(accept(server.clone(), listener, connections.clone(), stop.clone()));
                    listening.insert(address, AbortOnDropHandle::new(task));
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse && !has_listened => {
                    return Err(port_taken(address));
                }
                // Some machines have IPv6 switched off, and get by on IPv4.
                Err(error)
                    if error.kind() != ErrorKind::AddrInUse && address.is_ipv6() && !listening.is_empty() => {
                }
                Err(error) => problem = Some(format!("cannot listen on {address}: {error}")),
            }
        }
        has_listened |= !listening.is_empty();
        let retry = problem.is_some();
        here.signals.health.set_listening(listening.keys().copied().collect());
        here.signals.health.set("listener", problem);
        tokio::select! {
            _ = me.changed() => {}
            _ = config_changed.changed() => {}
            () = tokio::time::sleep(RETRY), if retry => {}
            () = stop.cancelled() => {}
        }
    }
    Ok(())
}
