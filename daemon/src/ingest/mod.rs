//! Work from outside the tailnet: webhooks and Telegram in, and replies to the chat out.

mod cairn;
pub(crate) mod chat;
mod engine;
mod hooks;
mod lobby;
mod outside;
mod refusals;
mod route;
mod router;
mod telegram;
mod verify;

pub use engine::run as run_route_engine;
pub(crate) use hooks::{LARGEST_BODY, listen};
pub(crate) use refusals::Refusals;
pub use refusals::Refused;
pub use route::Routed;
pub(crate) use route::Switchboard;
pub(crate) use router::router;
use tailpost_config::Source;
use tailpost_mailbox::{Code, Result};
pub(crate) use telegram::{other_chat, poll_all};

use crate::App;
use crate::secret::read_secret;

impl App {
    pub(crate) fn source(&self, name: &str) -> Result<Source> {
        let found = self.config().sources.get(name).cloned();
        found.ok_or_else(|| {
            Code::NotFound.because(format!("there is no source '{name}'")).hint("see `tailpost source list`")
        })
    }

    /// A source's secrets that can be read right now.
    fn secrets_of(&self, source: &Source) -> Vec<String> {
        source.secrets().filter_map(|secret| read_secret(secret, self.home.path()).ok()).collect()
    }

    /// Why any of a source's secrets cannot be read.
    fn secret_faults(&self, source: &Source) -> Option<String> {
        let fault = |secret| Some(format!("{secret}: {}", read_secret(secret, self.home.path()).err()?));
        source.secrets().filter_map(fault).reduce(|all, next| format!("{all}, {next}"))
    }
}
