//! Arguments of the commands for work from outside.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use tailpost_config::{AgentName, Dest, Invalid, Rule, SourceKind};
use tailpost_protocol::event::EventState;

use super::policy::{Apply, Consent};

#[derive(Subcommand)]
pub enum Source {
    /// Add a source
    Add(Box<AddSource>),
    /// List the sources, and what each has lately refused
    List,
    /// Remove a source. Its events stay
    Remove {
        /// The source's name
        name: String,
        #[command(flatten)]
        consent: Apply,
    },
}

#[derive(Args)]
pub struct AddSource {
    /// Its name, as in /hooks/NAME
    pub name: String,
    /// github, gitea, forgejo, cairn, generic or telegram
    #[arg(long = "type", value_name = "TYPE")]
    pub kind: SourceKind,
    /// The owner-only file with the secret or the bot's token (twice, during a rotation)
    #[arg(long, value_name = "FILE")]
    pub secret_file: Vec<PathBuf>,
    /// The daemon's variable with the same
    #[arg(long, value_name = "NAME")]
    pub secret_env: Vec<String>,
    /// A login, or a Telegram user's id, whose events are routed. Anyone else's are quarantined (repeats)
    #[arg(long = "author", value_name = "LOGIN", allow_negative_numbers = true)]
    pub authors: Vec<String>,
    /// A login that is one of your agents, which is not sent its own events (repeats)
    #[arg(long = "account", value_name = "LOGIN=DEST", value_parser = account)]
    pub accounts: Vec<(String, Dest)>,
    /// For generic: peers that may post without a secret (repeats)
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<Rule>,
    /// For Cairn: the server that bodies are fetched from
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
    /// For Cairn: a tag that exists, such as lane:m (repeats)
    #[arg(long = "tag", value_name = "TAG")]
    pub tags: Vec<String>,
    /// For Telegram: the one chat that is forwarded
    #[arg(long, value_name = "ID", allow_negative_numbers = true)]
    pub chat_id: Option<i64>,
    /// For Telegram: the one agent that may write to the chat
    #[arg(long, value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
    /// How often it may wake one agent in an hour [default: wake_rate]
    #[arg(long, value_name = "N")]
    pub rate: Option<u32>,
    #[command(flatten)]
    pub consent: Consent,
}

fn account(text: &str) -> Result<(String, Dest), Invalid> {
    let (login, dest) =
        text.split_once('=').ok_or_else(|| Invalid::new("write LOGIN=DEST, as in lead-bot=@lead"))?;
    Ok((login.into(), dest.parse()?))
}

#[derive(Subcommand)]
pub enum Route {
    /// List the routes, in the order in which they are tried
    List,
    /// Try the routes on an event, and send nothing
    Test {
        /// An event's id, or a file with a provider's payload
        #[arg(value_name = "EVENT|FILE")]
        what: String,
        /// Whose payload the file is [default: the only source]
        #[arg(long, value_name = "NAME")]
        source: Option<String>,
        /// The forge's name for the event, such as issues [default: by the payload's shape, if that is clear]
        #[arg(long, value_name = "NAME")]
        event: Option<String>,
    },
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Events {
    #[command(subcommand)]
    pub action: Option<EventsAction>,
    /// Only new, routed, dropped, unmatched, failed or quarantined events
    #[arg(long)]
    pub state: Option<EventState>,
    /// Only the newest N
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
}

#[derive(Subcommand)]
pub enum EventsAction {
    /// Show one event, and what became of it
    Show {
        /// The event's id, or a unique start of it
        id: String,
    },
    /// Route an event by today's rules. This releases it from quarantine
    Replay {
        /// The event's id, or a unique start of it
        id: String,
        /// Do so even if it has made messages before
        #[arg(long)]
        again: bool,
    },
}
