//! Ends a daemon that tailscaled has left behind in another network, so that its supervisor starts it in the new one.

use std::sync::Arc;
use std::time::Duration;

use tailpost_node::LocalNode;
use tailpost_node::way_in::{self, WayIn};
use tailpost_protocol::{Code, Result};
use tokio::sync::Notify;
use tokio::time::sleep;

const PAUSE: Duration = Duration::from_secs(1);
/// A tailscaled that has just started may need a moment to give its interface an address.
const TRIES: u32 = 10;

/// It looks only when tailscaled has come back, so a daemon that was started apart from it does not end again and again.
pub(super) async fn run(here: LocalNode, came_back: Arc<Notify>) -> Result<()> {
    loop {
        came_back.notified().await;
        let mut failures = 0;
        loop {
            sleep(PAUSE).await;
            let way_in = match here.tailscaled().me().await {
                Ok(me) => way_in::way_in(&here, &me, &here.signals.health.report()).await,
                Err(_) => WayIn::NotYet,
            };
            match way_in {
                WayIn::OtherNetwork(address) if failures + 1 == TRIES => {
                    return Err(Code::Unreachable
                        .because(format!(
                            "tailscaled has come back in another network namespace, so nothing sent to {address} arrives here"
                        ))
                        .hint("start the daemon again in tailscaled's network, as a container's restart policy does"));
                }
                WayIn::OtherNetwork(_) => failures += 1,
                WayIn::NotYet => failures = 0,
                WayIn::Open | WayIn::Untestable | WayIn::Blocked(..) => break,
            }
        }
    }
}
