//! The Claude Code bridge: an open session is woken by the plugin's monitor, and otherwise one is launched.

use std::time::Duration;

use serde_json::{Value, json};
use tailpost_config::{Adapter, AgentName, ClaudeBridge, Config, Time};
use tailpost_node::tasks::sleep_until;
use tailpost_protocol::wake::WakeOutcome;
use tailpost_protocol::{MessageId, Result};
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;
use tokio::process::Command;

use super::{BridgeStatus, Ran, run_program, status};
use crate::handover::program;

const PATIENCE: Duration = Duration::from_secs(20);

fn command(mailbox: &Mailbox, bridge: &ClaudeBridge) -> Command {
    let home = mailbox.home.path();
    let mut command = tailpost_node::process::command(program(&bridge.claude_path.0, home));
    command.current_dir(bridge.workdir.resolve(home));
    command
}

/// Names may repeat in Claude Code, so each launch has one of its own to be found by.
fn session_name(id: &MessageId) -> String {
    format!("tailpost-{id}")
}

fn monitor_lock(agent: &str) -> String {
    use sha2::Digest;
    format!("monitor-{}", data_encoding::HEXLOWER.encode(&sha2::Sha256::digest(agent)[..8]))
}

pub(crate) async fn launch(mailbox: &Mailbox, bridge: &ClaudeBridge, message: &Message) -> WakeOutcome {
    let prepared = async {
        let agent = message.to.agent.clone().unwrap_or_else(AgentName::operator);
        let (program, arguments) = super::mcp_command(mailbox, &agent)?;
        // Without `alwaysLoad` the model has to search for each tool before it can call it.
        let server = json!({"command": program, "args": arguments, "alwaysLoad": true});
        let servers = json!({"mcpServers": {"tailpost": server}});
        let marker = super::marker(mailbox, message)?;
        // This is the intent: it counts against the cap whatever happens next.
        let (name, per_hour) = (agent.clone(), bridge.launches_per_hour);
        let refusal =
            mailbox.change(move |tx, _, now| tx.intend_launch(name.as_str(), per_hour, now)).await?;
        Result::<_>::Ok((agent, servers, marker, refusal))
    };
    let (agent, servers, marker) = match prepared.await {
        Ok((agent, servers, marker, None)) => (agent, servers, marker),
        Ok((.., Some(refusal))) => return WakeOutcome::Later(refusal.into()),
        Err(error) => return WakeOutcome::Later(error.to_string()),
    };
    let mut start = command(mailbox, bridge);
    start.args(["--bg", "--remote-control", "--name", &session_name(message.id())]);
    // A background session gets the environment of Claude Code's own service, which may be running already.
    let variables =
        json!({"TAILPOST_HOME": mailbox.home.path().display().to_string(), "TAILPOST_AGENT": agent});
    start.args(["--settings", &json!({"env": variables}).to_string()]);
    start.args(["--permission-mode", "manual", "--mcp-config", &servers.to_string()]);
    start.args(["--allowedTools", "mcp__tailpost,mcp__plugin_tailpost_tailpost", "--", &marker]);
    let output = match run_program(start, mailbox.config().hook_timeout()).await {
        Ran::NotStarted(why) => return WakeOutcome::Later(why),
        Ran::Unfinished => return WakeOutcome::Uncertain("the launch did not finish".into()),
        Ran::Ended(output) => output,
    };
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    match said.split_once("backgrounded · ").and_then(|(_, rest)| rest.split_whitespace().next()) {
        Some(short_id) => WakeOutcome::Enqueued(short_id.into()),
        None if !output.status.success() && said.contains("trust") => {
            WakeOutcome::Later("workdir_not_trusted".into())
        }
        None => WakeOutcome::Uncertain(format!("the launch gave no session id ({})", output.status)),
    }
}

async fn sessions(mailbox: &Mailbox, bridge: &ClaudeBridge) -> Option<Vec<Value>> {
    let mut list = command(mailbox, bridge);
    list.args(["agents", "--json", "--all"]);
    let Ran::Ended(output) = run_program(list, PATIENCE).await else { return None };
    serde_json::from_slice(&output.stdout).ok()
}

pub(super) async fn has_session(mailbox: &Mailbox, bridge: &ClaudeBridge, id: &MessageId) -> bool {
    sessions(mailbox, bridge)
        .await
        .is_some_and(|all| all.iter().any(|session| session["name"] == session_name(id)))
}

/// The agents whose wakes an open session is taking.
pub(crate) fn monitored<'a>(mailbox: &Mailbox, config: &'a Config) -> Vec<&'a str> {
    let bridged =
        config.agents.iter().filter(|(_, agent)| matches!(agent.wake_adapter, Some(Adapter::Claude(_))));
    bridged
        .map(|(name, _)| name.as_str())
        .filter(|name| mailbox.home.is_locked(&monitor_lock(name)).unwrap_or(false))
        .collect()
}

/// Gives each of an agent's wakes to `announce`, until that gives `false`. A second monitor waits its turn.
pub async fn monitor(
    mailbox: &Mailbox,
    agent: &AgentName,
    mut announce: impl FnMut(&str) -> bool,
) -> Result<()> {
    let _only_one = loop {
        match mailbox.home.try_lock(&monitor_lock(agent.as_str()))? {
            Some(lock) => break lock,
            None => tokio::time::sleep(Duration::from_millis(500)).await,
        }
    };
    let mut changes = mailbox.changes();
    loop {
        let next = mailbox.read(|db| db.next_for_monitor(agent.as_str()))?;
        let Some((seq, _)) = next.filter(|(_, at)| *at <= Time::now()) else {
            tokio::select! {
                () = changes.next() => {}
                () = sleep_until(next.map(|(_, at)| at)) => {}
            }
            continue;
        };
        let Some((message, _)) =
            mailbox.change(move |tx, config, now| tx.start_wake(config, seq, now)).await?
        else {
            continue;
        };
        let heard = super::marker(mailbox, &message).map(|marker| announce(&marker));
        let outcome = match &heard {
            Ok(true) => WakeOutcome::Delivered,
            Ok(false) => WakeOutcome::Later("the session had closed".into()),
            Err(error) => WakeOutcome::Later(error.to_string()),
        };
        mailbox.change(move |tx, config, now| tx.finish_wake(config, &message, &outcome, now)).await?;
        if !heard? {
            return Ok(());
        }
    }
}

pub async fn claude_status(mailbox: &Mailbox, agent: &AgentName) -> Result<BridgeStatus> {
    let mut status = status::bridge_status(mailbox, agent, super::bridge_of(mailbox, "claude", agent)?)?;
    let Adapter::Claude(bridge) = &status.adapter else { return Ok(status) };
    let ours = |session: &Value| session["name"].as_str().is_some_and(|name| name.starts_with("tailpost-"));
    let listening = mailbox.home.is_locked(&monitor_lock(agent.as_str()))?;
    let all = sessions(mailbox, bridge).await;
    // The monitor may be in any session.
    if all.iter().flatten().any(|session| (listening || ours(session)) && !session["waitingFor"].is_null()) {
        status.hints.push("a session is waiting for you, and its mail with it; see `claude agents`".into());
    }
    let launched: Option<Vec<Value>> = all.map(|all| all.into_iter().filter(ours).collect());
    status.session = json!({"monitor_listening": listening, "launched": launched});
    Ok(status)
}
