//! Arguments of the commands that read and change the config.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use tailpost_admin::plan;
use tailpost_admin::wake_config::Quiet;
use tailpost_config::{AccessMode, AgentName, ClockTime, Dest, Invalid, Rule, Time, WakeLevel, Zone};

#[derive(Args, Clone, Copy)]
pub struct Consent {
    /// Make the changes. Without this, only the plan is printed
    #[arg(long)]
    pub apply: bool,
    /// Allow a value that is already set to be overwritten
    #[arg(long)]
    pub replace: bool,
}

impl From<Consent> for plan::Consent {
    fn from(Consent { apply, replace }: Consent) -> Self {
        Self { apply, replace }
    }
}

#[derive(Args, Clone, Copy)]
pub struct Apply {
    /// Make the changes. Without this, only the plan is printed
    #[arg(long)]
    pub apply: bool,
}

impl From<Apply> for plan::Consent {
    fn from(Apply { apply }: Apply) -> Self {
        Self { apply, replace: false }
    }
}

#[derive(Subcommand)]
pub enum Policy {
    /// Show the rules in force, and who was refused lately
    Show,
    /// Change who is admitted
    Set(PolicySet),
    /// Show a peer's identity, each rule tried on it, and the result
    Explain(Explain),
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct PolicySet {
    /// tailnet admits this tailnet's nodes; allowlist admits only what --allow names
    #[arg(long, group = "change")]
    pub mode: Option<AccessMode>,
    /// Admit the peers that match (repeats)
    #[arg(long, value_name = "RULE", group = "change")]
    pub allow: Vec<Rule>,
    /// Refuse the peers that match (repeats)
    #[arg(long, value_name = "RULE", group = "change")]
    pub deny: Vec<Rule>,
    /// Take a rule out of allow and deny (repeats)
    #[arg(long, value_name = "RULE", group = "change")]
    pub remove: Vec<Rule>,
    /// Accept that the rules now apply to the tailnet that Tailscale has switched to
    #[arg(long, group = "change")]
    pub this_tailnet: bool,
    /// Take a --deny rule that matches nobody, although it nearly matches someone
    #[arg(long, requires = "deny")]
    pub force: bool,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct Explain {
    /// The peer's name or address
    pub peer: Dest,
    /// The agent that it writes to [default: default_agent]
    #[arg(long, value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
    /// When: 23:30, 2027-03-01T23:30 or 2027-03-01T22:30:00Z, in the quiet hours' zone unless it says [default: now]
    #[arg(long, value_name = "TIME")]
    pub at: Option<String>,
}

/// Reads `--at`.
pub fn moment(text: &str, zone: &jiff::tz::TimeZone, now: Time) -> Result<Time, Invalid> {
    let today = |clock: ClockTime| zone.to_datetime(now.timestamp()).date().to_datetime(clock.0);
    let civil = text.parse().map(today).ok().or_else(|| text.parse::<jiff::civil::DateTime>().ok());
    let at = text.parse::<jiff::Timestamp>().ok().or_else(|| zone.to_timestamp(civil?).ok());
    at.map(Time::from)
        .ok_or_else(|| Invalid(format!("'{text}' is not a time such as 23:30 or 2027-03-01T23:30")))
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
#[command(group = ArgGroup::new("adapter").args(["exec", "webhook", "remove_adapter"]))]
#[command(group = ArgGroup::new("url").args(["url_file", "url_env"]))]
pub struct WakeConfig {
    /// Cap the peers that match at none, batch or now (repeats). The first rule that matches wins
    #[arg(long, value_name = "RULE=LEVEL", value_parser = peer_cap, group = "change")]
    pub peer_max: Vec<(Rule, WakeLevel)>,
    /// Put the --peer-max rules before this one, instead of last
    #[arg(long, value_name = "RULE", requires = "peer_max")]
    pub before: Option<Rule>,
    /// Remove a peer rule (repeats)
    #[arg(long, value_name = "RULE", group = "change")]
    pub remove_peer: Vec<Rule>,
    /// The cap for peers that no rule matches
    #[arg(long, value_name = "LEVEL", group = "change")]
    pub default_max: Option<WakeLevel>,
    /// When nobody is woken, such as 22:00-07:00, or off
    #[arg(long, value_name = "START-END", value_parser = quiet_hours, group = "change")]
    pub quiet_hours: Option<Quiet>,
    /// The IANA zone of the quiet hours [default: this machine's]
    #[arg(long, value_name = "ZONE", group = "change")]
    pub tz: Option<Zone>,
    /// Apply --rate, --wake-max and the adapter options to this agent
    #[arg(long, value_parser = super::agent_name)]
    pub agent: Option<AgentName>,
    /// How often one sender may wake one agent in an hour
    #[arg(long, value_name = "N", group = "change")]
    pub rate: Option<u32>,
    /// The most that anyone may disturb the agent
    #[arg(long, value_name = "LEVEL", requires = "agent", group = "change")]
    pub wake_max: Option<WakeLevel>,
    /// Wake by running a program with the record's path. Quote it if it has options; no shell runs it
    #[arg(long, value_name = "COMMAND", num_args = 1.., group = "change")]
    pub exec: Option<Vec<String>>,
    /// Wake by posting to a URL
    #[arg(long, requires = "url", group = "change")]
    pub webhook: bool,
    /// The owner-only file that holds the webhook's URL
    #[arg(long, value_name = "FILE", requires = "webhook")]
    pub url_file: Option<PathBuf>,
    /// The daemon's variable that holds the webhook's URL
    #[arg(long, value_name = "NAME", requires = "webhook")]
    pub url_env: Option<String>,
    /// The owner-only file that holds the webhook's key
    #[arg(long, value_name = "FILE", requires = "webhook")]
    pub secret_file: Option<PathBuf>,
    /// The daemon's variable that holds the webhook's key
    #[arg(long, value_name = "NAME", requires = "webhook", conflicts_with = "secret_file")]
    pub secret_env: Option<String>,
    /// Remove the adapter, and say what wakes the agent afterwards
    #[arg(long, group = "change")]
    pub remove_adapter: bool,
    #[command(flatten)]
    pub consent: Consent,
}

fn peer_cap(text: &str) -> Result<(Rule, WakeLevel), Invalid> {
    let (rule, level) =
        text.rsplit_once('=').ok_or_else(|| Invalid::new("write RULE=LEVEL, as in tag:ci=now"))?;
    Ok((rule.parse()?, level.trim().parse()?))
}

fn quiet_hours(text: &str) -> Result<Quiet, Invalid> {
    match text.split_once(['-', '–']) {
        Some((start, end)) => Ok(Quiet::Between(start.parse()?, end.parse()?)),
        None if ["off", "none"].contains(&text) => Ok(Quiet::Off),
        None => Err(Invalid::new("write START-END, as in 22:00-07:00, or off")),
    }
}

#[derive(Subcommand)]
pub enum Config {
    /// Check the file, and warn of rules that cannot do what they seem to
    Check,
    /// Print the file's JSON Schema
    Schema,
    /// Replace a broken file with the last good one, or undo the last applied change
    Rollback(Apply),
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Agents {
    /// A machine to ask [default: this one]
    pub peer: Option<Dest>,
    #[command(subcommand)]
    pub action: Option<AgentsAction>,
}

#[derive(Subcommand)]
pub enum AgentsAction {
    /// List this machine's agents, which is the default
    List,
    /// Add an agent, or add to one that exists
    Add(AddAgent),
    /// Remove an agent. Its mail stays
    Remove {
        /// The agent's name
        #[arg(value_parser = super::agent_name)]
        name: AgentName,
        #[command(flatten)]
        consent: Apply,
    },
}

#[derive(Args)]
pub struct AddAgent {
    /// The agent's name
    #[arg(value_parser = super::agent_name)]
    pub name: AgentName,
    /// Give it the mail that names no agent
    #[arg(long)]
    pub default: bool,
    /// Let only the peers that match write to it (repeats)
    #[arg(long, value_name = "RULE")]
    pub accept_from: Vec<Rule>,
    /// A role that `send --role` finds it by (repeats)
    #[arg(long = "role", value_name = "ROLE", value_parser = super::not_blank)]
    pub roles: Vec<String>,
    #[command(flatten)]
    pub consent: Consent,
}
