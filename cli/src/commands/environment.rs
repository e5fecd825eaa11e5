//! What a worker's or an adapter's run tells the commands in it, through the environment.

use tailpost_config::AgentName;
use tailpost_node::api::Actor;
use tailpost_node::{Api, LocalNode};
use tailpost_store::Mailbox;

use crate::args::Token;

/// The claim in a worker's environment.
pub fn own_claim() -> Option<(String, String)> {
    std::env::var("TAILPOST_CLAIM_ID").ok().zip(std::env::var("TAILPOST_CLAIM_TOKEN").ok())
}

/// The token that was given, or the worker's if `id` is the worker's message.
pub fn token_for(id: &str, given: Token) -> Option<String> {
    given.token.or_else(|| {
        own_claim().filter(|(own, _)| !id.is_empty() && own.starts_with(id)).map(|(_, token)| token)
    })
}

/// The agent whose worker, adapter or session started this command, unless `--home` leads away from its home.
fn run_agent(mailbox: &Mailbox) -> Option<AgentName> {
    let home = std::env::var_os("TAILPOST_HOME").map(std::fs::canonicalize);
    if home.is_some_and(|home| home.ok() != mailbox.home.path().canonicalize().ok()) {
        return None;
    }
    ["TAILMSG_AGENT", "TAILPOST_AGENT"].into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// The operations of whoever has typed the command.
pub fn api(here: &LocalNode) -> Api {
    here.api(Actor::Operator { run_agent: run_agent(here) })
}
