//! Keeps a listener on each of this node's tailnet addresses, and on nothing else.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use tailpost_config::Config;
use tailpost_mailbox::{Code, Error, Result};
use tailpost_tailnet::Me;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::server::{Server, accept};

const RETRY: Duration = Duration::from_millis(250);

fn wanted(me: &Me, config: &Config) -> Vec<SocketAddr> {
    let ips: Vec<IpAddr> = if me.userspace {
        vec![Ipv4Addr::LOCALHOST.into()]
    } else {
        me.node.ips.iter().copied().filter(|ip| config.bind.is_none_or(|only| only == *ip)).collect()
    };
    ips.into_iter().map(|ip| SocketAddr::new(ip, config.port.get())).collect()
}

pub(crate) fn port_taken(address: SocketAddr) -> Error {
    Code::PortTaken.because(format!("another program listens on {address}")).hint(format!(
        "stop it (`lsof -i :{}` names it; it may be Yobiru, or a daemon whose home was replaced), or set another port in the config",
        address.port()
    ))
}

/// Listeners stay while tailscaled is away, so that callers are told 503 and come back.
pub(super) async fn run(
    server: Server,
    mut me: watch::Receiver<Option<Me>>,
    connections: TaskTracker,
    stop: CancellationToken,
) -> Result<()> {
    let app = &server.app;
    let mut config_changed = app.signals.config.subscribe();
    let mut listening: HashMap<SocketAddr, AbortOnDropHandle<()>> = HashMap::new();
    let mut has_listened = false;
    while !stop.is_cancelled() {
        let config = app.config();
        app.signals.health.set("config", app.config_problem().map(|problem| problem.to_string()));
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
            match TcpListener::bind(address).await {
                Ok(listener) => {
                    tracing::info!(%address, "listening");
                    let task =
                        tokio::spawn(accept(server.clone(), listener, connections.clone(), stop.clone()));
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
        app.signals.health.set_listening(listening.keys().copied().collect());
        app.signals.health.set("listener", problem);
        tokio::select! {
            _ = me.changed() => {}
            _ = config_changed.changed() => {}
            () = tokio::time::sleep(RETRY), if retry => {}
            () = stop.cancelled() => {}
        }
    }
    Ok(())
}
