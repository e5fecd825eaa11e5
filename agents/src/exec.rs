//! The `exec` adapter: a program that gets the record's path, and never the text.

use std::process::Stdio;

use tailpost_config::Period;
use tailpost_node::process::Group;
use tailpost_protocol::wake::WakeOutcome;
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;

use crate::handover::{self, program};

pub(super) async fn run(mailbox: &Mailbox, argv: &[String], message: &Message) -> WakeOutcome {
    let home = mailbox.home.path();
    let record = match handover::write_record(mailbox, message) {
        Ok(path) => path,
        Err(error) => return WakeOutcome::failed(format!("could not write the record: {error}")),
    };
    let mut command = tailpost_node::process::command(program(&argv[0], home));
    // No shell is there to expand `~/`.
    let expand = |word: &String| if word.starts_with("~/") { program(word, home) } else { word.into() };
    command.args(argv[1..].iter().map(expand)).arg(&record).current_dir(home);
    command
        .env("TAILMSG_MSG_ID", message.id().as_str())
        .env("TAILMSG_MSG_PATH", &record)
        .env("TAILPOST_HOME", home);
    match &message.to.agent {
        Some(agent) => command.env("TAILMSG_AGENT", agent.as_str()),
        None => command.env_remove("TAILMSG_AGENT"),
    };
    // What it prints may quote the message, which must not reach the daemon's log.
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut group = match Group::spawn(&mut command) {
        Ok(group) => group,
        Err(error) => return WakeOutcome::failed(format!("could not start {}: {error}", argv[0])),
    };
    let limit = mailbox.config().hook_timeout();
    match tokio::time::timeout(limit, group.wait()).await {
        Ok(Ok(status)) if status.success() => WakeOutcome::Delivered,
        Ok(Ok(status)) => WakeOutcome::failed(status.to_string()),
        Ok(Err(error)) => WakeOutcome::Uncertain(error.to_string()),
        Err(_) => WakeOutcome::failed(format!("killed after {} (hook_timeout_s)", Period(limit))),
    }
}
