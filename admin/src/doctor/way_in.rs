//! Whether peers could reach the daemon, found out by connecting to it as they would.

use tailpost_node::LocalNode;
use tailpost_node::way_in::WayIn;
use tailpost_store::mailbox::health::DaemonReport;
use tailpost_tailnet::Me;

use super::Findings;

pub(super) async fn check_way_in(here: &LocalNode, me: &Me, found: &mut Findings) {
    let Ok(Some(daemon)) = DaemonReport::of(&here.home) else { return };
    let (address, why, fix) = match tailpost_node::way_in::way_in(here, me, &daemon).await {
        WayIn::Open | WayIn::NotYet | WayIn::Untestable => return,
        WayIn::OtherNetwork(address) => (
            address,
            "tailscaled is in another network namespace".into(),
            "restart the daemon, or its container, in the network that tailscaled has now",
        ),
        WayIn::Blocked(address, why) => (
            address,
            why,
            "allow the port in this machine's firewall, and restart the daemon if it is stopped or its network has changed",
        ),
    };
    found.error("not_reachable", format!("the daemon runs, but cannot be reached at {address}: {why}"), fix);
}
