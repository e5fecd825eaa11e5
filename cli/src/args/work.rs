//! Arguments of the work queue's commands.

use std::num::NonZeroUsize;

use clap::{ArgGroup, Args};
use tailpost_config::{AgentName, Invalid, Period};
use tailpost_node::api::work::DEFAULT_LEASE;
use tailpost_protocol::work::HandoffState;

use super::mail::Files;
use super::{Token, message_text, not_blank};

pub(super) fn lease(text: &str) -> Result<Period, Invalid> {
    let lease: Period = text.parse()?;
    if lease.0.as_millis() < 100 { Err(Invalid::new("a lease is at least 100ms")) } else { Ok(lease) }
}

#[derive(Args)]
pub struct Watch {
    /// Only one agent's mail
    #[arg(long, value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
    /// Go on from the `cursor` of a line seen before
    #[arg(long, value_name = "CURSOR")]
    pub after: Option<u64>,
}

#[derive(Args)]
pub struct Claim {
    /// The message to claim [default: the next one, `now` first and then the oldest]
    #[arg(allow_hyphen_values = true)]
    pub id: Option<String>,
    /// Whose mail to take [default: self_agent, else default_agent]
    #[arg(long, value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
    /// How long the claim lasts without a heartbeat
    #[arg(long, value_name = "DURATION", default_value_t = DEFAULT_LEASE, value_parser = lease)]
    pub lease: Period,
    /// Wait until there is something to claim
    #[arg(long)]
    pub wait: bool,
    /// Give up waiting after this long
    #[arg(long, value_name = "DURATION", requires = "wait")]
    pub timeout: Option<Period>,
    /// Claim only if no other claim, or outcome-unknown hold, has this key
    #[arg(long, value_name = "KEY", value_parser = not_blank)]
    pub resource_key: Option<String>,
}

// A claim. Inside a worker's command, both parts come from the environment.
#[derive(Args)]
pub struct Held {
    /// The message's id [default: $TAILPOST_CLAIM_ID]
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub id: Option<String>,
    #[command(flatten)]
    pub token: Token,
}

#[derive(Args)]
pub struct Heartbeat {
    #[command(flatten)]
    pub claim: Held,
    /// A new length for the lease
    #[arg(long, value_name = "DURATION", value_parser = lease)]
    pub lease: Option<Period>,
}

#[derive(Args)]
pub struct Complete {
    #[command(flatten)]
    pub claim: Held,
    /// The result, or - to read it from standard input
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub text: Option<String>,
    /// A link to the result (repeats)
    #[arg(long = "link", value_name = "URL")]
    pub links: Vec<String>,
    #[command(flatten)]
    pub files: Files,
}

#[derive(Args)]
pub struct Fail {
    #[command(flatten)]
    pub claim: Held,
    /// What went wrong, or - to read it from standard input
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub text: Option<String>,
    /// Have it tried again after a backoff, until max_attempts
    #[arg(long)]
    pub retry: bool,
}

#[derive(Args)]
pub struct Handoff {
    #[command(flatten)]
    pub claim: Held,
    /// dispatching before the dispatch; afterwards dispatched, or dispatch_uncertain
    #[arg(long)]
    pub state: HandoffState,
    /// Who sees the work through
    #[arg(long, value_parser = not_blank)]
    pub owner: Option<String>,
    /// The owner's thread or session
    #[arg(long, alias = "target-thread")]
    pub thread: Option<String>,
    /// The owner's machine
    #[arg(long, alias = "target-host")]
    pub host: Option<String>,
    /// The project's folder there
    #[arg(long, value_name = "PATH")]
    pub project_path: Option<String>,
    /// The project's id there
    #[arg(long, value_name = "ID")]
    pub project_id: Option<String>,
    /// A text by which the dispatch can be found at its target [default: a new one]
    #[arg(long, alias = "dispatch-marker", value_parser = not_blank)]
    pub marker: Option<String>,
    /// Free JSON, such as authority, acceptance criteria and result paths
    #[arg(long, value_name = "JSON|@FILE")]
    pub notes: Option<String>,
}

#[derive(Args)]
#[command(group = ArgGroup::new("decision").required(true))]
pub struct Resolve {
    /// A message's id, or a unique start of it
    #[arg(allow_hyphen_values = true, required_unless_present = "restored", conflicts_with = "restored")]
    pub id: Option<String>,
    /// The result, or why it failed
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub text: Option<String>,
    /// Make it ready again. An overdue request is then done late
    #[arg(long, group = "decision")]
    pub requeue: bool,
    /// Record that it was done
    #[arg(long, group = "decision")]
    pub completed: bool,
    /// Record that it failed
    #[arg(long, group = "decision")]
    pub failed: bool,
    /// Release all that has been held since the store was restored, or lost commits
    #[arg(long, group = "decision")]
    pub restored: bool,
    /// With --restored: do it. Without this, only the plan is printed
    #[arg(long, conflicts_with = "id")]
    pub apply: bool,
}

#[derive(Args)]
pub struct Work {
    /// Whose mail to work on
    #[arg(long, value_parser = super::agent_name)]
    pub agent: AgentName,
    /// Stop when nothing is left to claim
    #[arg(long)]
    pub drain: bool,
    /// How many runs at once
    #[arg(long, value_name = "N", default_value = "1")]
    pub concurrency: NonZeroUsize,
    /// Kill a run, and all that it started, after this long
    #[arg(long, value_name = "DURATION")]
    pub run_timeout: Option<Period>,
    /// Exit 0 completes the message, with standard output as its result. Any other exit fails it
    #[arg(long)]
    pub complete_on_exit: bool,
    /// Take only mail whose wake level is now
    #[arg(long)]
    pub wake_only: bool,
    /// How long each claim lasts without a heartbeat
    #[arg(long, value_name = "DURATION", default_value_t = DEFAULT_LEASE, value_parser = lease)]
    pub lease: Period,
    /// The command. No shell runs it
    #[arg(last = true, required = true, value_name = "CMD")]
    pub command: Vec<String>,
}
