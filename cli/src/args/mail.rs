//! Arguments of the commands that send and read mail.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use tailpost_config::{AgentName, Period, WakeLevel, text};
use tailpost_node::api::send::Until;
use tailpost_protocol::MessageId;
use tailpost_protocol::envelope::Transport;
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::work::State;

use super::{Token, message_text, not_blank};

#[derive(Args)]
pub struct Id {
    /// A message's id, or a unique start of it
    #[arg(allow_hyphen_values = true)]
    pub id: String,
}

#[derive(Args)]
pub struct Ids {
    /// Messages' ids, or unique starts of them
    #[arg(required = true, value_name = "ID")]
    pub ids: Vec<String>,
    #[command(flatten)]
    pub token: Token,
}

// What `send` and `reply` share.
#[derive(Args)]
pub struct Message {
    /// How much to disturb the agent: none, batch or now. The receiver may lower it [default: batch]
    #[arg(long, value_name = "LEVEL")]
    pub wake: Option<WakeLevel>,
    /// A label for the receiver's programs. With `send`, `request` makes it a tracked request [default: text]
    #[arg(long)]
    pub kind: Option<String>,
    /// The agent that sends it [default: inside a run its agent, else self_agent, else on this machine operator]
    #[arg(long = "as", visible_alias = "from", value_name = "AGENT", value_parser = super::agent_name)]
    pub from_agent: Option<AgentName>,
    /// The agent that it is for
    #[arg(long, visible_alias = "to", value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
    /// A line that sums it up. With one, TEXT may be left out
    #[arg(long, value_parser = not_blank)]
    pub title: Option<String>,
    /// Data for the receiver's programs
    #[arg(long, value_name = "JSON|@FILE")]
    pub payload: Option<String>,
    /// A label for the receiver's programs (repeats)
    #[arg(long = "tag", value_name = "TAG", value_parser = not_blank)]
    pub tags: Vec<String>,
    /// Your own name for this message. Sending it again gives the first receipt, and sends nothing
    #[arg(long, visible_alias = "key", value_name = "KEY", value_parser = not_blank)]
    pub request_key: Option<String>,
    /// What other content under a used key does: fail, or keep the first
    #[arg(long, value_name = "ACTION", value_parser = ["fail", "keep"], requires = "request_key")]
    pub on_conflict: Option<String>,
    #[command(flatten)]
    pub files: Files,
}

#[derive(Args)]
pub struct Files {
    /// Attach a file as it is now, or a folder as one tar archive (repeats)
    #[arg(long = "file", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// How long the files stay on offer once delivered [default: until the addressee has them]
    #[arg(long, value_name = "HOURS")]
    pub ttl_hours: Option<f64>,
}

#[derive(Args)]
pub struct Send {
    /// HOST[:PORT][/AGENT], @AGENT or localhost for this machine, or tag:NAME[/AGENT].
    /// With --to or --role it may be left out, and means this machine
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub dest: Option<String>,
    /// The text, or - to read it from standard input
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub text: Option<String>,
    #[command(flatten)]
    pub message: Message,
    /// Send it to the one agent that has this role
    #[arg(long, conflicts_with = "agent")]
    pub role: Option<String>,
    /// Follow the message until its work has ended, and exit 0 only if that succeeded. For a peer this makes it a tracked request
    #[arg(long)]
    pub wait: bool,
    /// Stop waiting at delivered, injected (claimed) or invoke-exit, whichever named comes first (repeats)
    #[arg(long, value_name = "CONDITION", requires = "wait")]
    pub until: Vec<Until>,
    /// Give up waiting after this long. The message stays sent
    #[arg(long, value_name = "DURATION", requires = "wait")]
    pub timeout: Option<Period>,
    /// The id of the message that this follows
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    pub reply_to: Option<MessageId>,
    #[command(flatten, next_help_heading = "Requests")]
    pub tracking: Tracking,
}

#[derive(Args)]
pub struct Tracking {
    /// Seconds until the request is overdue, at most a week [default: 900]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=604_800))]
    pub timeout_seconds: Option<u32>,
    /// push, or pull to have this machine open every connection [default: push]
    #[arg(long)]
    pub transport: Option<Transport>,
    /// When the request ends, put a notice in the asking agent's inbox, which may wake it
    #[arg(long)]
    pub notify: bool,
    /// Send the request as a plain message, untracked
    #[arg(long, conflicts_with_all = ["timeout_seconds", "transport", "notify"])]
    pub legacy_request: bool,
}

#[derive(Args)]
pub struct Reply {
    #[command(flatten)]
    pub to: Id,
    /// The text, or - to read it from standard input
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub text: String,
    #[command(flatten)]
    pub message: Message,
    /// The port of the sender's daemon [default: the one that it gave, else ours]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    pub port: Option<u16>,
    #[command(flatten)]
    pub token: Token,
}

#[derive(Args)]
pub struct Inbox {
    /// Only what still needs attention
    #[arg(long)]
    pub pending: bool,
    /// Only what is held, with the reason
    #[arg(long, conflicts_with = "pending")]
    pub unresolved: bool,
    /// Only ready, claimed, held, done or archived messages (repeats)
    #[arg(long, conflicts_with_all = ["pending", "unresolved"], value_parser = work_state)]
    pub state: Vec<State>,
    /// Only one agent's mail
    #[arg(long, value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
    /// Only the newest N; with --pending, the oldest N
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Outbox {
    #[command(subcommand)]
    pub action: Option<OutboxAction>,
    /// Only queued, delivered, refused, expired, cancelled or held messages
    #[arg(long)]
    pub state: Option<Delivery>,
    /// Only the newest N
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
}

#[derive(Subcommand)]
pub enum OutboxAction {
    /// Try a message again, also one that was refused, expired, cancelled or held
    Retry {
        #[command(flatten)]
        message: Id,
        /// The machine to send it to, if its own has left the tailnet or has joined anew
        #[arg(long, value_name = "MACHINE")]
        to: Option<tailpost_config::Host>,
    },
    /// Take a queued message out of its line
    Cancel(Id),
    /// Try every queued message now
    Flush,
}

fn work_state(text: &str) -> Result<State, String> {
    text.parse()
        .ok()
        .filter(|state| State::LISTED.contains(state))
        .ok_or_else(|| format!("use one of {}", text::list(State::LISTED)))
}
