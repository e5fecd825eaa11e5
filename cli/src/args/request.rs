//! Arguments of `request`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use strum::VariantNames;
use tailpost_config::Period;
use tailpost_node::api::outcome::GivenState;
use tailpost_protocol::request::Direction;

use super::mail::{Files, Id, Send};
use super::message_text;

#[derive(Subcommand)]
pub enum Request {
    /// Ask for work, and track it
    Send(Box<Send>),
    /// Report progress on a request, or give its result
    Respond(Respond),
    /// Show what is known of a request
    Status(Status),
    /// Wait for a request's result, and print it. Exits 0 only for completed
    Wait {
        #[command(flatten)]
        request: Id,
        /// Give up after this long, such as 30s or 5m [default: at the request's deadline]
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Period>,
    },
    /// List requests, newest first
    List {
        /// Only the newest N
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
    },
    /// Take up a pull request whose upload was cut short
    Resume(Id),
    /// Do once what the daemon does: deliver, ask for results, store timeouts and clean up
    Maintain,
}

#[derive(Args)]
pub struct Respond {
    #[command(flatten)]
    pub request: Id,
    /// The text, or - to read it from standard input
    #[arg(allow_hyphen_values = true, value_parser = message_text)]
    pub text: String,
    /// running may be repeated; any other is final
    #[arg(long, default_value = "completed", value_parser = states())]
    pub state: GivenState,
    #[command(flatten)]
    pub files: Files,
    #[command(flatten)]
    pub token: super::Token,
}

fn states() -> impl TypedValueParser<Value = GivenState> {
    PossibleValuesParser::new(GivenState::VARIANTS).try_map(|state| state.parse())
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub request: Id,
    /// outgoing or incoming [default: outgoing, if there is one]
    #[arg(long)]
    pub direction: Option<Direction>,
    /// Ask the peer first
    #[arg(long)]
    pub refresh: bool,
}
