//! What tailpost asks of Tailscale: who is calling, who is there, and a connection to them.

mod api;
mod client;
mod dial;
mod dns;
mod locate;
mod netmap;
#[cfg(all(unix, feature = "sim"))]
pub mod sim;

pub use api::Whois;
pub use client::{Bus, Error, LocalApi, http_client, root_cause};
pub use dial::{DialError, Stream};
pub use netmap::{Ambiguous, Me, Netmap, Node, TailnetName, is_tailnet_address};
