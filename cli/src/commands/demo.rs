//! `demo`: real daemons and real commands on the simulated tailnet. Every line shown is their output.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tailpost_protocol::{Code, Result};
use tailpost_store::home::{Keep, replace_file};
use tailpost_tailnet::sim::Tailnet;
use tokio::process::{Child, Command};

use crate::print::{Printer, say};

const PATIENCE: Duration = Duration::from_secs(20);
/// The folder holds sockets, and macOS allows a socket's whole path only 103 bytes.
const LONGEST_PARENT: usize = 70;
const MACHINES: [&str; 3] = ["laptop", "ci-runner", "dev-server"];

pub async fn run(out: &mut Printer) -> Result<()> {
    let interrupted = crate::signals::interruption()?;
    let parent = Some(std::env::temp_dir()).filter(|parent| parent.as_os_str().len() <= LONGEST_PARENT);
    let folder = tempfile::Builder::new().prefix("tailpost").tempdir_in(parent.unwrap_or("/tmp".into()))?;
    let net = Tailnet::new(folder.path(), "demo.ts.net");
    let mut demo = Demo { folder: folder.path(), net, daemons: Vec::new(), steps: Vec::new(), out };
    let result = tokio::select! {
        result = demo.story() => result,
        () = interrupted => Err(Code::Timeout.because("the demo was interrupted")),
    };
    for daemon in &mut demo.daemons {
        let _ = daemon.kill().await;
    }
    let Demo { steps, .. } = demo;
    folder.close()?;
    result?;
    out.result(&steps, |out, _| {
        say!(out, "");
        say!(out, "The daemons are stopped and their files removed. The README has the same on a");
        say!(out, "real tailnet.");
    });
    Ok(())
}

#[derive(Serialize)]
struct Step {
    machine: &'static str,
    command: String,
    output: String,
}

struct Demo<'a> {
    folder: &'a Path,
    net: Tailnet,
    daemons: Vec<Child>,
    steps: Vec<Step>,
    out: &'a mut Printer,
}

impl Demo<'_> {
    async fn story(&mut self) -> Result<()> {
        self.heading("Three tailpost daemons on a simulated tailnet: your laptop, a CI runner");
        self.tell("(tag:ci) and dev-server, where the agent codex lives. Its rules:");
        self.set_up().await?;
        self.show("dev-server", &["policy", "show"], "user:me@example.com").await?;

        self.heading("1. A wake. WhoIs says that the laptop is yours, and your rule allows now.");
        let sent = self
            .show("laptop", &["send", "dev-server/codex", "build is red", "--wake", "now"], "wake granted")
            .await?;
        let id = sent.split_whitespace().next().unwrap_or_default();
        let woken = self.home("dev-server").join("woken");
        self.until("the wake", async || Ok(fs_err::read_to_string(&woken).is_ok_and(|ids| ids.contains(id))))
            .await?;
        self.tell(&format!("codex's adapter has run, with the id {id}."));
        self.show("dev-server", &["reply", id, "on it"], "delivered").await?;
        self.show("laptop", &["inbox"], "on it").await?;

        self.heading("2. A capped wake. The CI runner may write, but may not wake anyone.");
        self.show("ci-runner", &["send", "dev-server/codex", "tests are slow", "--wake", "now"], "capped")
            .await?;

        self.heading("3. A refusal. dev-server stops admitting the CI runner.");
        self.show("dev-server", &["policy", "set", "--remove", "tag:ci", "--apply"], "Applied").await?;
        self.show("ci-runner", &["send", "dev-server/codex", "let me in"], "would admit it").await?;

        self.heading("4. An offline delivery. dev-server drops off the tailnet.");
        self.net.update("dev-server", |node| node.online = false);
        self.until_printed("laptop", &["peers"], "offline").await?;
        self.show("laptop", &["send", "dev-server/codex", "read this when you are back"], "queued").await?;
        self.tell("dev-server returns, and the message leaves by itself.");
        self.net.update("dev-server", |node| node.online = true);
        self.until_printed("dev-server", &["inbox"], "when you are back").await?;
        self.show("dev-server", &["inbox", "--pending"], "when you are back").await.map(drop)
    }

    async fn set_up(&mut self) -> Result<()> {
        for machine in MACHINES {
            let node = self
                .net
                .add(machine, |node| node.tags.extend((machine == "ci-runner").then(|| "tag:ci".into())))?;
            self.net.start(machine)?;
            let mut config = if machine == "dev-server" { server_config() } else { json!({}) };
            (config["port"], config["tailscale_socket"]) =
                (node.port.into(), json!(self.net.socket(machine)));
            replace_file(
                &self.home(machine).join("config.json"),
                config.to_string().as_bytes(),
                Keep::AsCopy,
            )?;
            self.daemons.push(self.command(machine, &["serve"])?.stderr(Stdio::null()).spawn()?);
        }
        for machine in MACHINES {
            self.until(machine, async || Ok(self.net.connect("laptop", machine).await.is_ok())).await?;
        }
        Ok(())
    }

    fn home(&self, machine: &str) -> PathBuf {
        self.folder.join(machine)
    }

    fn command(&self, machine: &str, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(args).env("TAILPOST_HOME", self.home(machine)).stdin(Stdio::null()).kill_on_drop(true);
        Ok(command)
    }

    async fn output(&self, machine: &str, args: &[&str]) -> Result<String> {
        let output = self.command(machine, args)?.output().await?;
        Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    }

    /// Runs a command in view. The demo fails unless the output has `expected` in it.
    async fn show(&mut self, machine: &'static str, args: &[&str], expected: &str) -> Result<String> {
        let words =
            args.iter().map(|word| if word.contains(' ') { format!("\"{word}\"") } else { (*word).into() });
        let command = format!("tailpost {}", words.collect::<Vec<_>>().join(" "));
        let output = self.output(machine, args).await?;
        self.tell(&format!("  {machine}$ {command}"));
        for line in output.lines() {
            self.tell(&format!("  {line}"));
        }
        if !output.contains(expected) {
            return Err(Code::WrongState.because(format!("`{command}` should have said '{expected}'")));
        }
        Ok(self.steps.push_mut(Step { machine, command, output }).output.clone())
    }

    async fn until_printed(&self, machine: &str, args: &[&str], expected: &str) -> Result<()> {
        self.until(expected, async || Ok(self.output(machine, args).await?.contains(expected))).await
    }

    async fn until(&self, what: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
        let wait = async {
            while !holds().await? {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Ok(())
        };
        let gave_up = |_| Err(Code::Timeout.because(format!("the demo gave up waiting for '{what}'")));
        tokio::time::timeout(PATIENCE, wait).await.unwrap_or_else(gave_up)
    }

    fn heading(&mut self, line: &str) {
        if !self.steps.is_empty() {
            self.tell("");
        }
        self.tell(line);
    }

    fn tell(&mut self, line: &str) {
        if self.out.is_text() {
            self.out.line(line);
            self.out.flush();
        }
    }
}

fn server_config() -> Value {
    let adapter = json!({"type": "exec", "argv": ["/bin/sh", "-c", "echo \"$TAILMSG_MSG_ID\" >> woken"]});
    json!({
        "allow": ["user:me@example.com", "tag:ci"],
        "wake_policy": {"peers": {"user:me@example.com": "now"}},
        "agents": {"codex": {"wake_adapter": adapter}},
    })
}
