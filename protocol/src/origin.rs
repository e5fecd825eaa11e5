//! Who a message came from, as established at the door and never from its envelope.

use serde::{Deserialize, Serialize};
use tailpost_config::Principal;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sender {
    /// A process of this machine's own user.
    Local,
    Peer(Principal),
    /// An ingest source, by its name in the config.
    Source(String),
}

impl Sender {
    /// What owns the sender's ids and quotas. It survives a rename.
    pub fn key(&self) -> String {
        match self {
            Self::Local => LOCALHOST.into(),
            Self::Source(name) => format!("source:{name}"),
            Self::Peer(peer) => peer.id.stable_name(),
        }
    }

    /// The sender as an address.
    pub fn name(&self) -> String {
        match self {
            Self::Peer(peer) => peer.name(),
            Self::Local | Self::Source(_) => self.key(),
        }
    }

    pub fn source(&self) -> Option<&str> {
        if let Self::Source(name) = self { Some(name) } else { None }
    }

    pub fn peer(&self) -> Option<&Principal> {
        match self {
            Self::Peer(peer) => Some(peer),
            Self::Local | Self::Source(_) => None,
        }
    }
}

/// The two ends of a delivery. Many messages share one, so its stored form is made once.
#[derive(Debug)]
pub struct Origin {
    pub sender: Sender,
    /// This node's name at the time.
    pub receiver: String,
    /// This node's stable name, as envelopes have it.
    pub(crate) receiver_key: String,
    pub key: String,
    /// The key, as envelopes have it.
    pub wire_key: String,
    pub json: String,
}

impl Origin {
    pub fn new(sender: Sender, receiver: String, receiver_key: String) -> Self {
        let json = serde_json::json!(sender).to_string();
        let wire_key = sender.peer().map_or_else(|| sender.key(), |peer| peer.id.wire_name());
        Self { key: sender.key(), wire_key, sender, receiver, receiver_key, json }
    }

    pub fn local() -> Self {
        Self::new(Sender::Local, LOCALHOST.into(), LOCALHOST.into())
    }

    /// Whether an envelope's `from` is the sender's name or stable name.
    pub fn is_sender(&self, from: &str) -> bool {
        same_name(from, &self.wire_key)
            || self.sender.peer().is_some_and(|peer| same_name(from, &peer.dns_name))
    }

    /// Whether an envelope's `to` is our full, short or stable name.
    pub fn is_receiver(&self, to: &str) -> bool {
        let label = self.receiver.split('.').next().unwrap_or_default();
        [&self.receiver, &self.receiver_key, label].iter().any(|name| same_name(to, name))
    }
}

pub fn same_name(written: &str, name: &str) -> bool {
    !name.is_empty() && written.trim_end_matches('.').eq_ignore_ascii_case(name)
}

/// What a message on this machine has for `from` and `to`.
pub const LOCALHOST: &str = "localhost";
