//! Follows tailscaled: its coming and going, our own name and addresses, and peers that return.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailpost_config::NodeId;
use tailpost_protocol::Result;
use tailpost_tailnet::Me;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::server::Server;

/// How often to look for a tailscaled that is away, and at one that says nothing.
const WHILE_DOWN: Duration = Duration::from_millis(500);
const WHILE_QUIET: Duration = Duration::from_mins(1);

/// `came_back` is told when tailscaled answers after it has been away.
pub(super) async fn run(server: Server, me: watch::Sender<Option<Me>>, came_back: Arc<Notify>) -> Result<()> {
    let rung = Notify::new();
    tokio::select! {
        result = refresh(&server, &me, &rung) => result,
        () = listen(&server, &rung, &came_back) => Ok(()),
    }
}

/// Any line on the bus, and its opening and closing, may mean that identities have changed.
async fn listen(server: &Server, rung: &Notify, came_back: &Notify) {
    let here = &server.here;
    let stir = || {
        server.identities.forget();
        rung.notify_one();
    };
    let mut config = here.signals.config.subscribe();
    let mut has_been_away = false;
    loop {
        let api = here.tailscaled();
        if let Ok(mut bus) = api.bus().await {
            if has_been_away {
                came_back.notify_one();
            }
            stir();
            tokio::select! {
                () = async { while bus.rings().await { stir() } } => {}
                _ = config.wait_for(|()| !Arc::ptr_eq(&api, &here.tailscaled())) => {}
            }
            stir();
        }
        has_been_away = true;
        sleep(WHILE_DOWN).await;
    }
}

async fn refresh(server: &Server, me: &watch::Sender<Option<Me>>, rung: &Notify) -> Result<()> {
    let signals = &server.here.signals;
    let mut reachable: Option<HashMap<NodeId, Vec<IpAddr>>> = None;
    let mut is_first_look = true;
    loop {
        let started = Instant::now();
        let netmap = server.here.netmap().await;
        signals.health.set("tailscale", netmap.as_ref().err().map(ToString::to_string));
        let before = reachable.take();
        // With a store that takes no writes, callers must still be answered.
        if netmap.as_ref().is_err_and(|error| error.may_pass()) && me.borrow().is_none() {
            me.send_replace(server.here.me().await.ok());
        }
        if let Ok(netmap) = netmap {
            let moved = me.send_if_modified(|me| me.replace(netmap.me.clone()).as_ref() != Some(&netmap.me));
            let online = netmap.peers.into_iter().filter(|node| node.online);
            let now = reachable.insert(online.map(|node| (node.id, node.ips)).collect());
            match before.filter(|_| !moved) {
                Some(before) => {
                    for (id, _) in now.iter().filter(|(id, ips)| before.get(id) != Some(ips)) {
                        drop(signals.returned.send(Some(id.clone())));
                    }
                }
                // Nothing has returned at a start, and the news would make every courier stop and wait.
                None if is_first_look => {}
                None => drop(signals.returned.send(None)),
            }
        }
        is_first_look = false;
        // On a large and busy tailnet, status must not take up more than a sliver of tailscaled's time.
        sleep((started.elapsed() * 10).min(Duration::from_secs(1))).await;
        let _ = timeout(if reachable.is_some() { WHILE_QUIET } else { WHILE_DOWN }, rung.notified()).await;
    }
}
