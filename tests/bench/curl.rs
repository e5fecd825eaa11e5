//! `curl`, the plainest client to compare with.

use std::process::Command;

/// A command for a loopback URL that fails on a refusal, whatever the user's own settings are.
pub fn curl(port: u16, path: &str) -> Command {
    let mut command = Command::new("curl");
    command.args(["--disable", "--silent", "--show-error", "--fail", "--noproxy", "*", "--max-time", "120"]);
    command.arg(format!("http://127.0.0.1:{port}{path}"));
    command
}
