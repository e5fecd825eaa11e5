//! The operations that every door calls. Each takes owned values, gives owned views, and prints nothing.
//!
//! An [`Api`] acts for the operator or for one agent, and `scope.rs` has all that follows from that. A peer gets a
//! [`PeerApi`], which has only what a peer may do.

pub mod await_work;
pub mod changes;
mod chat;
pub mod content;
pub mod draft;
pub mod inbox;
mod order;
pub mod outbox;
pub mod outcome;
pub mod page;
pub mod peer;
pub mod peers;
pub mod requests;
pub mod roles;
mod scope;
pub mod send;
pub mod why;
pub mod work;

pub use peer::PeerApi;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tailpost_config::AgentName;
use tailpost_protocol::MessageId;

use crate::LocalNode;

/// On whose behalf an operation is done.
#[derive(Clone, Debug)]
pub enum Actor {
    /// The home's owner, who may do anything.
    Operator {
        /// The agent in whose run or session this is. It is the sender, unless another is named.
        run_agent: Option<AgentName>,
    },
    /// A model. It sees only its own mail and requests, and attaches files only from `workdir` and its `file_roots`.
    Agent { name: AgentName, workdir: PathBuf },
}

/// One actor's operations on an open home. It remembers the claims made through it, and so do its clones.
#[derive(Clone)]
pub struct Api {
    here: LocalNode,
    actor: Actor,
    tokens: Arc<Mutex<HashMap<MessageId, String>>>,
}

impl LocalNode {
    pub fn api(&self, actor: Actor) -> Api {
        Api { here: self.clone(), actor, tokens: Arc::default() }
    }

    pub fn as_operator(&self) -> Api {
        self.api(Actor::Operator { run_agent: None })
    }
}

impl Api {
    /// The same session, with its claims, for another actor.
    pub fn acting_as(&self, actor: Actor) -> Self {
        Self { actor, ..self.clone() }
    }
}
