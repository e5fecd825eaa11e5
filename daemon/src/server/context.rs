//! What the layers have found out, for the handlers.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use tailpost_config::Config;
use tailpost_config::wake::PeerCap;
use tailpost_node::api::peer::PeerApi;

use super::Server;
use super::allowance::Allowance;
use super::identity::{Caller, Memo};

/// A caller that the access policy admits, and the config that it was judged by.
#[derive(Clone)]
pub(super) struct Admitted {
    pub caller: Arc<Caller>,
    pub config: Arc<Config>,
    pub wake_rule: Option<usize>,
}

impl Admitted {
    pub fn cap(&self) -> PeerCap<'_> {
        PeerCap::at(&self.config, self.wake_rule)
    }
}

/// What the layers know of a request's connection.
pub(super) struct Connection {
    pub address: SocketAddr,
    pub caller: Memo<Arc<Caller>>,
    /// The last admission. It spares the rules another reading, until the caller or the config is read anew.
    pub admitted: Mutex<Option<Admitted>>,
    pub allowance: Arc<Allowance>,
}

pub(super) fn part<T: Send + Sync + 'static>(request: &Request) -> &T {
    request.extensions().get().expect("an outer layer adds it")
}

impl Server {
    pub(super) fn api_for(&self, from: &Admitted) -> PeerApi {
        self.here.as_peer(from.caller.origin.clone(), from.config.clone())
    }
}
