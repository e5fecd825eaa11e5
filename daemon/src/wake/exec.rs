//! The `exec` adapter: a program that gets the record's path, and never the text.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use tailpost_config::{Period, UserPath};
use tailpost_mailbox::inbox::Message;
use tailpost_mailbox::wakes::Outcome;

use crate::App;
use crate::process::Group;

/// A bare name is looked up in PATH, as a shell would.
pub(crate) fn program(name: &str, home: &Path) -> PathBuf {
    if name.contains(std::path::is_separator) { UserPath(name.into()).resolve(home) } else { name.into() }
}

pub(super) async fn run(app: &App, argv: &[String], message: &Message) -> Outcome {
    let home = app.home.path();
    let record = match app.write_record(message) {
        Ok(path) => path,
        Err(error) => return Outcome::failed(format!("could not write the record: {error}")),
    };
    let mut command = crate::process::command(program(&argv[0], home));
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
        Err(error) => return Outcome::failed(format!("could not start {}: {error}", argv[0])),
    };
    let limit = app.config().hook_timeout();
    match tokio::time::timeout(limit, group.wait()).await {
        Ok(Ok(status)) if status.success() => Outcome::Delivered,
        Ok(Ok(status)) => Outcome::failed(status.to_string()),
        Ok(Err(error)) => Outcome::Uncertain(error.to_string()),
        Err(_) => Outcome::failed(format!("killed after {} (hook_timeout_s)", Period(limit))),
    }
}
