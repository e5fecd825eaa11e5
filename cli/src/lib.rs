//! tailpost as a library: open a home, then send, claim and serve. `examples/agent.rs` does each.
//!
//! It installs no handler for a signal that stops a program, and changes no limit of the process.

use std::path::Path;

pub use tailpost_config::{AgentName, Dest, Host, Period, Time, WakeLevel};
pub use tailpost_daemon::serve;
pub use tailpost_node::api::changes::Since;
pub use tailpost_node::api::draft::{Draft, Tracking};
pub use tailpost_node::api::inbox::{ById, ListInbox};
pub use tailpost_node::api::outbox::{ListOutbox, OutboxRow};
pub use tailpost_node::api::outcome::{Finish, FinishWork, Respond};
pub use tailpost_node::api::page::{Cursor, Page};
pub use tailpost_node::api::send::{Reply, SendError, SendMessage, Sent};
pub use tailpost_node::api::work::{ClaimWork, Claimed};
pub use tailpost_node::api::{self, Actor};
pub use tailpost_node::{Api, LocalNode};
pub use tailpost_protocol::envelope::RequestState;
pub use tailpost_protocol::outbox::Delivery;
pub use tailpost_protocol::work::State;
pub use tailpost_protocol::{Code, Envelope, Error, MessageId, Result, Sender};
pub use tailpost_store::Home;
pub use tailpost_store::feed::{ChangedMail, Feed, FeedCursor, MailFolder};
pub use tailpost_store::inbox::Message;

/// Opens the home at `path`, or else `~/.tailpost`. It works whether or not a daemon serves it.
pub fn open(path: Option<&Path>) -> Result<LocalNode> {
    LocalNode::open(Home::open(path, false)?)
}
