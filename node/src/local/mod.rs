//! This machine as a node: its open home, and the tailnet as its tailscaled shows it.

mod directory;
mod holders;
mod routes;

pub use directory::unavailable;

use std::sync::{Arc, Mutex};

use tailpost_protocol::Result;
use tailpost_store::mailbox::lock;
use tailpost_store::{Home, Mailbox};
use tailpost_tailnet::LocalApi;

/// What needs no tailnet takes only the [`Mailbox`] that this leads to. Clones share everything.
#[derive(Clone)]
pub struct LocalNode {
    mailbox: Mailbox,
    tailscaled: Arc<Mutex<Option<Arc<LocalApi>>>>,
}

impl LocalNode {
    /// Opens a home for one command or program. It works whether or not a daemon runs.
    pub fn open(home: Home) -> Result<Self> {
        Mailbox::open(home).map(Self::from)
    }

    /// Opens a home whose config may be broken, in order to report on it or repair it.
    pub fn open_for_repair(home: Home) -> Result<Self> {
        Mailbox::open_for_repair(home).map(Self::from)
    }

    /// The tailscaled that the config now names.
    pub fn tailscaled(&self) -> Arc<LocalApi> {
        let socket = self.config().tailscale_socket.as_ref().map(|path| path.resolve(self.home.path()));
        let mut client = lock(&self.tailscaled);
        client.take_if(|client| client.socket() != socket.as_ref());
        client.get_or_insert_with(|| Arc::new(LocalApi::new(socket))).clone()
    }
}

impl From<Mailbox> for LocalNode {
    fn from(mailbox: Mailbox) -> Self {
        Self { mailbox, tailscaled: Arc::default() }
    }
}

impl std::ops::Deref for LocalNode {
    type Target = Mailbox;

    fn deref(&self) -> &Mailbox {
        &self.mailbox
    }
}
