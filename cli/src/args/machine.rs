//! Arguments of the commands that set a machine up and look after it.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use tailpost_admin::service::Manager;
use tailpost_config::Period;

use super::policy::{Apply, Consent};

#[derive(Args)]
pub struct Init {
    /// tailscaled's socket, when it is not in the usual place
    #[arg(long, value_name = "PATH")]
    pub tailscale_socket: Option<PathBuf>,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct Service {
    /// systemd or launchd [default: this platform's]
    #[arg(long, global = true)]
    pub manager: Option<Manager>,
    #[command(subcommand)]
    pub action: ServiceAction,
}

#[derive(Subcommand)]
pub enum ServiceAction {
    /// Start the daemon now, and at each login
    Install(Consent),
    /// Show whether the service is installed and running
    Status,
    /// Stop the service, and remove it. The mail stays
    Uninstall(Apply),
}

#[derive(Args)]
pub struct Prune {
    /// How long ago it must have been finished, such as 30d
    #[arg(long, value_name = "DURATION")]
    pub older_than: Period,
    #[command(flatten)]
    pub consent: Apply,
}

#[derive(Subcommand)]
pub enum Generate {
    /// Write the man pages into a folder
    Man { dir: PathBuf },
    /// Print docs/cli.md
    Cli,
    /// Print docs/config.md
    Config,
}
