//! The command line's shape. Doc comments here are the help text.

pub mod agents;
pub mod ingest;
pub mod machine;
pub mod mail;
pub mod policy;
pub mod request;
pub mod work;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use tailpost_config::Period;
use tailpost_node::api::work::DEFAULT_LEASE;
use tailpost_protocol::{Code, MessageId};

use crate::print::{Format, Printer};

/// Durable messages and work between agents and scripts on a Tailscale tailnet
#[derive(Parser)]
#[command(name = "tailpost", version, max_term_width = 100)]
pub struct Cli {
    /// The folder with the config and the store [default: ~/.tailpost]
    #[arg(long, global = true, env = "TAILPOST_HOME", hide_env_values = true, value_name = "DIR", help_heading = GLOBAL)]
    pub home: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = GLOBAL)]
    json: bool,
    /// Print {ok:true,data} or {ok:false,error}
    #[arg(long, global = true, help_heading = GLOBAL)]
    json_envelope: bool,
    #[command(subcommand)]
    pub command: Command,
}

pub const GLOBAL: &str = "Global options";

// Deferred, since building every command's arguments takes longer than most commands do. So a doc comment on a
// struct of arguments would replace its command's description.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Send a message
    Send(Box<mail::Send>),
    /// Answer a message
    Reply(mail::Reply),
    /// List received messages, oldest first
    ///
    /// Marks: * not acked, ! its wake failed, @name? unknown agent.
    Inbox(mail::Inbox),
    /// Show one received message
    Show(mail::Id),
    /// Download a message's files, check them, and print their paths
    Fetch(mail::Id),
    /// Mark messages as dealt with
    Ack(mail::Ids),
    /// Print pending messages, then each new one, as lines of JSON. It consumes nothing
    Watch(work::Watch),
    /// List sent messages, or act on those that wait
    Outbox(mail::Outbox),
    /// Ask for work, answer, and learn what became of it
    #[command(subcommand)]
    Request(request::Request),
    /// Take the next pending message, under a lease. Exits 3 if there is none
    Claim(work::Claim),
    /// Renew a claim's lease
    Heartbeat(work::Heartbeat),
    /// Pass a claim to the one owner who sees the work through
    Handoff(work::Handoff),
    /// Finish a claim with a result
    Complete(work::Complete),
    /// Finish a claim as failed, or ask for a retry
    Fail(work::Fail),
    /// Give a claim back
    Release(work::Held),
    /// Decide what becomes of a held message
    Resolve(work::Resolve),
    /// Run a command for each of an agent's messages
    Work(work::Work),
    /// Show, change or explain who is admitted
    #[command(subcommand)]
    Policy(policy::Policy),
    /// Change who may wake which agent, and how
    WakeConfig(Box<policy::WakeConfig>),
    /// Run a message's wake adapter again
    Wake(mail::Id),
    /// Check or restore config.json, or print its schema
    #[command(subcommand)]
    Config(policy::Config),
    /// List, add or remove agents
    Agents(policy::Agents),
    /// Record which session an agent is
    #[command(subcommand)]
    Session(agents::Session),
    /// Serve one agent's mail as MCP tools, over standard input and output
    Mcp {
        /// The agent to act as [default: the one whose bridge fits the client, else self_agent]
        #[arg(long, env = "TAILPOST_AGENT", hide_env_values = true, value_parser = agent_name)]
        agent: Option<tailpost_config::AgentName>,
        /// How long its claims outlast the session
        #[arg(long, value_name = "DURATION", default_value_t = DEFAULT_LEASE, value_parser = work::lease)]
        lease: Period,
    },
    /// Wake a Codex thread
    #[command(subcommand)]
    CodexBridge(agents::Codex),
    /// Wake Claude Code
    #[command(subcommand)]
    ClaudeBridge(agents::Claude),
    /// Add, list or remove sources of work from outside
    #[command(subcommand)]
    Source(ingest::Source),
    /// List the routes for their events, or try them
    #[command(subcommand)]
    Route(ingest::Route),
    /// List their events, newest first, or replay one
    Events(ingest::Events),
    /// Write a first config, and print the next steps
    Init(machine::Init),
    /// Run the daemon under systemd or launchd
    Service(machine::Service),
    /// Run the daemon
    Serve,
    /// Watch three daemons talk on a simulated tailnet
    #[cfg(unix)]
    Demo,
    /// Show this machine's tailnet identity
    Whoami,
    /// List the tailnet's machines, and which run tailpost or Yobiru
    Peers,
    /// Show all that happened to a message, and what to do if it is stuck
    Why(mail::Id),
    /// Show the daemon, the tailnet, and everything that waits
    Status,
    /// Check this machine, and the way to a peer. Exits 1 if it finds an error
    Doctor {
        /// A machine to check too
        peer: Option<tailpost_config::Dest>,
    },
    /// Remove finished mail and its files
    Prune(machine::Prune),
    /// Write the store, the config and all files as one tar archive
    Backup {
        /// The archive, which must not exist
        file: PathBuf,
        /// Save what can still be read of a damaged store
        #[arg(long)]
        salvage: bool,
    },
    /// Print a shell's completions
    Completions {
        /// bash, zsh, fish, elvish or powershell
        shell: clap_complete::Shell,
    },
    #[command(subcommand, hide = true)]
    Generate(machine::Generate),
    /// Try routes on events, for the daemon
    #[command(hide = true)]
    RouteEngine,
    /// Bring over a Yobiru home, without changing it
    Import {
        /// Its folder, usually ~/.tailmsg
        dir: PathBuf,
    },
}

impl Cli {
    pub fn format(&self) -> Format {
        match (self.json_envelope, self.json) {
            (true, _) => Format::Envelope,
            (false, true) => Format::Json,
            (false, false) => Format::Text,
        }
    }
}

/// Reads the arguments, or prints why not and gives the exit code.
pub fn parse() -> Result<Cli, ExitCode> {
    let arguments = with_ids_last(std::env::args_os().collect());
    Cli::try_parse_from(&arguments).map_err(|error| {
        if error.use_stderr() && arguments.iter().any(|argument| argument == "--json-envelope") {
            let text = error.render().to_string();
            let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            Printer::new(Format::Envelope).finish(Err(Code::Usage.because(cause)));
        } else {
            let _ = error.print();
        }
        ExitCode::from(if error.use_stderr() { 2 } else { 0 })
    })
}

/// A peer's id may start with `-`. In a list clap cannot tell it from a flag, so it goes behind `--`.
fn with_ids_last(arguments: Vec<OsString>) -> Vec<OsString> {
    let is_odd_id = |argument: &OsString| {
        argument.to_str().is_some_and(|id| {
            id.starts_with('-') && id != "--json-envelope" && id.parse::<MessageId>().is_ok()
        })
    };
    let command = arguments.iter().enumerate().skip(1).find(|(index, argument)| {
        !argument.to_string_lossy().starts_with('-') && arguments[index - 1] != "--home"
    });
    if command.is_none_or(|(_, name)| name != "ack") || arguments.iter().any(|argument| argument == "--") {
        return arguments;
    }
    let (ids, others): (Vec<_>, Vec<_>) = arguments.into_iter().partition(is_odd_id);
    [others, vec!["--".into()], ids].concat()
}

/// Text may start with `-`, as a list item does. A mistyped flag must not be sent as the message.
fn message_text(text: &str) -> Result<String, String> {
    let name = text.split('=').next().unwrap_or_default();
    let is_flag = name.len() > 2
        && name.starts_with("--")
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    if is_flag && name.contains(char::is_alphabetic) && !std::env::args_os().any(|argument| argument == "--")
    {
        return Err("there is no such option; to send this as text, put `--` before it".into());
    }
    Ok(text.into())
}

/// Listings write an agent as `@NAME`, so people type that too.
fn agent_name(text: &str) -> Result<tailpost_config::AgentName, tailpost_config::Invalid> {
    text.strip_prefix('@').unwrap_or(text).parse()
}

#[derive(Args)]
pub struct Token {
    /// The claim's token [default: $TAILPOST_CLAIM_TOKEN]
    #[arg(long)]
    pub token: Option<String>,
}

pub fn not_blank(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("it must not be blank") } else { Ok(text.into()) }
}
