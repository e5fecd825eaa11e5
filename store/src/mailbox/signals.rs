//! How the tasks of one process stir each other.

use tailpost_config::NodeId;
use tokio::sync::{Notify, broadcast, watch};
use tokio_util::sync::CancellationToken;

use super::health::Health;
use crate::db::Effects;

/// How the tasks of one process stir each other.
pub struct Signals {
    /// After any commit, here or elsewhere.
    pub changed: watch::Sender<()>,
    pub outbox: Notify,
    pub wakes: Notify,
    pub files: Notify,
    pub events: Notify,
    pub litter: Notify,
    /// Like `wakes`, for the task that looks for handed-over wakes.
    pub sightings: watch::Sender<()>,
    pub requests: watch::Sender<()>,
    /// The daemon is stopping.
    pub stop: CancellationToken,
    /// The config file may have changed.
    pub config: watch::Sender<()>,
    /// Tailscale reports a node back, or at a new address. `None` is all of them.
    pub returned: broadcast::Sender<Option<NodeId>>,
    /// A node has opened a connection to us.
    pub called: broadcast::Sender<Option<NodeId>>,
    pub health: Health,
}

impl Signals {
    pub fn committed(&self, effects: Effects) {
        self.changed.send_replace(());
        if effects.wakes {
            self.sightings.send_replace(());
        }
        if effects.requests {
            self.requests.send_replace(());
        }
        for (happened, task) in [
            (effects.outbox, &self.outbox),
            (effects.wakes, &self.wakes),
            (effects.files, &self.files),
            (effects.events, &self.events),
            (effects.litter, &self.litter),
        ] {
            if happened {
                task.notify_one();
            }
        }
    }

    /// Another process has committed, and nobody knows what.
    pub fn stir_all(&self) {
        self.committed(Effects::ALL);
        self.config.send_replace(());
    }
}
