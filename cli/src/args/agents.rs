//! Arguments of the commands that connect real agents.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use tailpost_config::AgentName;

use super::policy::{Apply, Consent};

#[derive(Args)]
pub struct Which {
    /// The agent [default: the one that has this bridge, else the program's name]
    #[arg(long, env = "TAILPOST_AGENT", hide_env_values = true, value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
}

#[derive(Args)]
#[group(skip)]
pub struct Install {
    #[command(flatten)]
    pub which: Which,
    /// Let the model answer and send. Without this it only reads; a reinstall keeps the setting
    #[arg(long)]
    pub allow_replies: bool,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct Rollback {
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub consent: Apply,
}

#[derive(Subcommand)]
pub enum Codex {
    /// Wake one Codex thread, and give it the MCP server
    Install {
        /// The thread. Without it, the threads are listed
        #[arg(long, value_name = "UUID")]
        thread_id: Option<String>,
        /// The app-server's socket [default: the daemon that Codex's sessions share]
        #[arg(long, value_name = "unix://PATH")]
        codex_remote: Option<String>,
        /// Codex's own folder [default: ~/.codex]
        #[arg(long, env = "CODEX_HOME", hide_env_values = true, value_name = "DIR")]
        codex_home: Option<PathBuf>,
        /// The program [default: codex, from the daemon's PATH]
        #[arg(long, value_name = "PATH")]
        codex_path: Option<PathBuf>,
        #[command(flatten)]
        common: Install,
    },
    /// Show the evidence for each recent wake. It starts nothing
    Status(Which),
    /// Put back what the agent had before
    Rollback(Rollback),
}

#[derive(Subcommand)]
pub enum Claude {
    /// Wake an open Claude Code session, or launch one. Installing starts nothing
    Install {
        /// The program
        #[arg(long, value_name = "PATH")]
        claude_path: PathBuf,
        /// Where launched sessions run
        #[arg(long, value_name = "DIR")]
        workdir: PathBuf,
        #[command(flatten)]
        common: Install,
    },
    /// Show the evidence for each recent wake. It starts nothing
    Status(Which),
    /// Put back what the agent had before
    Rollback(Rollback),
    /// Print a line for each wake. The plugin runs this inside a session
    Monitor(Which),
}

#[derive(Subcommand)]
pub enum Session {
    /// Record which session an agent is, for `agents` here and on peers
    Bind {
        /// The agent [default: self_agent]
        #[arg(long, env = "TAILPOST_AGENT", hide_env_values = true, value_parser = super::agent_name)]
        agent: Option<AgentName>,
        /// The session's id [default: $CODEX_THREAD_ID or $CLAUDE_CODE_SESSION_ID]
        #[arg(long, value_parser = short)]
        id: Option<String>,
        /// The program that it runs in
        #[arg(long, value_parser = ["codex", "claude", "other"])]
        runtime: Option<String>,
        /// What to call it
        #[arg(long, value_parser = short)]
        name: Option<String>,
    },
}

fn short(text: &str) -> Result<String, &'static str> {
    if (1..=200).contains(&text.len()) { Ok(text.into()) } else { Err("it must be 1 to 200 bytes") }
}
