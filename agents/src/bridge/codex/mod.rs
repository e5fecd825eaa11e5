//! The Codex bridge: queues a marker into one fixed thread, and watches for it there.

pub mod rpc;

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Value, json};
use tailpost_config::{Adapter, AgentName, CodexBridge};
use tailpost_protocol::wake::{WakeOutcome, WakeState};
use tailpost_protocol::{MessageId, Result};
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;
use tokio::process::Command;

use self::rpc::AppServer;
use super::{BridgeStatus, Ran, run_program, status, tag};
use crate::handover::program;

/// How many pages of a thread's newest items are searched for a marker.
const PAGES_SEARCHED: usize = 10;

fn command(bridge: &CodexBridge, home: &Path) -> Command {
    let mut command = tailpost_node::process::command(program(
        bridge.codex_path.as_ref().map_or("codex", |path| &path.0),
        home,
    ));
    command.envs(bridge.codex_home.iter().map(|path| ("CODEX_HOME", path.resolve(home))));
    command
}

pub(crate) async fn dispatch(mailbox: &Mailbox, bridge: &CodexBridge, message: &Message) -> WakeOutcome {
    if let Some(socket) = bridge.socket()
        && let Err(error) = rpc::connect(socket).await
    {
        return WakeOutcome::Later(
            if error.kind() == ErrorKind::NotFound { "socket_missing" } else { "socket_stale" }.into(),
        );
    }
    let marker = match super::marker(mailbox, message) {
        Ok(marker) => marker,
        Err(error) => return WakeOutcome::Later(format!("could not write the record: {error}")),
    };
    let mut queue = command(bridge, mailbox.home.path());
    queue.args(["queue", "--thread", &bridge.thread_id, "--message", &marker, "--resume"]);
    queue.args(bridge.remote.iter().flat_map(|remote| ["--remote", remote]));
    let output = match run_program(queue, mailbox.config().hook_timeout()).await {
        Ran::NotStarted(why) => return WakeOutcome::Later(why),
        Ran::Unfinished => return WakeOutcome::Uncertain("codex queue did not finish".into()),
        Ran::Ended(output) => output,
    };
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let receipt =
        stdout.lines().find_map(|line| line.strip_prefix("Queued message ")?.split_whitespace().next());
    // Codex does not deduplicate, so only a failure that is known to come before the queue is tried again.
    match (receipt, output.status.code()) {
        (Some(receipt), _) => WakeOutcome::Enqueued(receipt.into()),
        (None, Some(1)) if stderr.contains("failed to connect") => WakeOutcome::Later("socket_stale".into()),
        (None, Some(1)) if stderr.contains("no rollout found") => {
            WakeOutcome::Later("thread_not_found".into())
        }
        (None, Some(1)) if stderr.contains("-32600") => WakeOutcome::Later("thread_archived".into()),
        (None, Some(2)) => {
            WakeOutcome::failed("this codex does not understand `codex queue` as tailpost calls it")
        }
        _ => WakeOutcome::Uncertain(format!("codex queue gave no receipt ({})", output.status)),
    }
}

pub(super) async fn has_marker(mailbox: &Mailbox, bridge: &CodexBridge, id: &MessageId) -> bool {
    async { search(&mut AppServer::open(bridge, mailbox.home.path()).await?, bridge, id).await }
        .await
        .unwrap_or(false)
}

async fn search(server: &mut AppServer, bridge: &CodexBridge, id: &MessageId) -> Result<bool> {
    let mut params = json!({"threadId": bridge.thread_id, "limit": 100, "sortDirection": "desc"});
    for _ in 0..PAGES_SEARCHED {
        let page = server.call("thread/items/list", params.clone()).await?;
        if holds_marker(&page["data"], &tag(id)) {
            return Ok(true);
        }
        params["cursor"] = page["nextCursor"].clone();
        if params["cursor"].is_null() {
            break;
        }
    }
    Ok(false)
}

/// Only the user's side counts: a tool's output or the model may merely quote a marker.
fn holds_marker(value: &Value, tag: &str) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| holds_marker(item, tag)),
        _ if value["type"] == "userMessage" => value["content"].to_string().contains(tag),
        _ => value.get("item").is_some_and(|item| holds_marker(item, tag)),
    }
}

/// Reads the thread if its server is running. It starts nothing.
pub async fn codex_status(mailbox: &Mailbox, agent: &AgentName) -> Result<BridgeStatus> {
    let mut status = status::bridge_status(mailbox, agent, super::bridge_of(mailbox, "codex", agent)?)?;
    if let Adapter::Codex(bridge) = status.adapter.clone()
        && let Err(error) = inspect_thread(mailbox, &bridge, &mut status).await
    {
        status.session = json!({"reachable": false, "error": error.message});
        status
            .hints
            .push("Codex cannot be asked; open it, or check --codex-remote. Wakes wait for it".into());
    }
    Ok(status)
}

async fn inspect_thread(mailbox: &Mailbox, bridge: &CodexBridge, status: &mut BridgeStatus) -> Result<()> {
    let mut server = AppServer::open(bridge, mailbox.home.path()).await?;
    let thread =
        server.call("thread/read", json!({"threadId": bridge.thread_id})).await?["thread"]["status"].clone();
    let queue =
        server.call("thread/queue/list", json!({"threadId": bridge.thread_id})).await.unwrap_or_default();
    let newest = json!({"threadId": bridge.thread_id, "limit": 1, "sortDirection": "desc"});
    let last_turn =
        server.call("thread/turns/list", newest).await.unwrap_or_default()["data"][0]["status"].clone();
    let waiting = queue["data"].as_array().map_or(0, Vec::len);
    let approval_pending = thread.to_string().contains("waitingOnApproval");
    let (queue_paused, turn_failed) = (waiting > 0 && last_turn == "interrupted", last_turn == "failed");
    for (holds, hint) in [
        (approval_pending, "an approval is pending in the thread, and its queue stalls until you answer it"),
        (queue_paused, "the queue is paused, because a turn was interrupted; resume it in Codex"),
        (
            waiting > 0 && thread["type"] == "notLoaded",
            "the thread is not loaded, so its queue waits; open it in Codex",
        ),
        (turn_failed, "the last turn failed, and Codex does not run it again"),
    ] {
        status.hints.extend(holds.then(|| hint.into()));
    }
    status.session = json!({
        "reachable": true, "thread": thread["type"], "waiting": waiting, "last_turn": last_turn,
        "approval_pending": approval_pending, "queue_paused": queue_paused, "turn_failed": turn_failed,
    });
    for wake in status
        .wakes
        .iter_mut()
        .filter(|wake| matches!(wake.state, WakeState::Enqueued | WakeState::Uncertain))
    {
        wake.marker_seen = search(&mut server, bridge, &wake.id).await?;
    }
    Ok(())
}
