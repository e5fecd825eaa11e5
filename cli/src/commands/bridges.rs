//! `codex-bridge`, `claude-bridge` and `session`.

use std::path::Path;

use tailpost_admin::bridges::codex::{self, CodexInstall};
use tailpost_agents::bridge::{self, BridgeStatus};
use tailpost_config::{AgentName, ClaudeBridge, CodexBridge, UserPath, text};
use tailpost_node::LocalNode;
use tailpost_node::sessions::{self, Session};
use tailpost_protocol::{Code, Result};
use tailpost_store::Mailbox;

use super::config::{plan, user_path};
use super::words::describe_session;
use crate::args::agents::{self, Claude, Codex, Which};
use crate::print::{Printer, note, say};

fn agent(mailbox: &Mailbox, which: Which, kind: &str) -> Result<AgentName> {
    which.agent.map_or_else(|| bridge::bridged_agent(mailbox, kind), Ok)
}

/// A bare name is left for PATH.
fn program(path: &Path) -> Result<UserPath> {
    if path.components().count() == 1 { Ok(UserPath(path.display().to_string())) } else { user_path(path) }
}

pub async fn codex(here: &LocalNode, args: Codex, out: &mut Printer) -> Result<()> {
    match args {
        Codex::Install { thread_id, codex_remote, codex_home, codex_path, common } => {
            let bridge = CodexBridge {
                thread_id: thread_id.unwrap_or_default(),
                remote: codex_remote,
                codex_home: codex_home.as_deref().map(user_path).transpose()?,
                codex_path: codex_path.as_deref().map(program).transpose()?,
            };
            let install = CodexInstall {
                agent: agent(here, common.which, "codex")?,
                bridge,
                allow_replies: common.allow_replies,
            };
            let planned =
                codex::install_codex(here, install, common.consent.into()).await.inspect_err(|error| {
                    for thread in error
                        .details
                        .iter()
                        .filter_map(|details| details["threads"].as_array())
                        .flatten()
                        .filter(|_| out.is_text())
                    {
                        note(format_args!(
                            "{}  {}",
                            thread["id"].as_str().unwrap_or_default(),
                            thread["title"].as_str().unwrap_or_default()
                        ));
                    }
                });
            out.result(&planned?, plan);
        }
        Codex::Status(which) => out.result(
            &tailpost_agents::bridge::codex::codex_status(here, &agent(here, which, "codex")?).await?,
            status,
        ),
        Codex::Rollback(args) => out.result(
            &codex::rollback_codex(here, &agent(here, args.which, "codex")?, args.consent.into())?,
            plan,
        ),
    }
    Ok(())
}

pub async fn claude(here: &LocalNode, args: Claude, out: &mut Printer) -> Result<()> {
    match args {
        Claude::Install { claude_path, workdir, common } => {
            let bridge = ClaudeBridge::new(program(&claude_path)?, user_path(&workdir)?);
            let agent = agent(here, common.which, "claude")?;
            out.result(
                &tailpost_admin::bridges::claude::install_claude(
                    here,
                    &agent,
                    bridge,
                    common.allow_replies,
                    common.consent.into(),
                )?,
                plan,
            );
        }
        Claude::Status(which) => {
            out.result(&bridge::claude::claude_status(here, &agent(here, which, "claude")?).await?, status)
        }
        Claude::Rollback(args) => out.result(
            &tailpost_admin::bridges::claude::rollback_claude(
                here,
                &agent(here, args.which, "claude")?,
                args.consent.into(),
            )?,
            plan,
        ),
        Claude::Monitor(which) => {
            let announce = |marker: &str| {
                out.line(marker);
                out.flush()
            };
            bridge::claude::monitor(here, &agent(here, which, "claude")?, announce).await?;
        }
    }
    Ok(())
}

fn status(out: &mut Printer, status: &BridgeStatus) {
    out.field(
        "agent",
        format_args!(
            "@{}, which {}",
            status.agent,
            if status.allow_replies { "may answer" } else { "only reads" }
        ),
    );
    out.field("adapter", &status.adapter);
    for (key, value) in status.session.as_object().into_iter().flatten() {
        out.field(
            "session",
            format_args!("{key}: {}", value.as_array().map_or_else(|| value.clone(), |all| all.len().into())),
        );
    }
    for wake in &status.wakes {
        say!(out, "{}  {}{}", wake.id, wake.state, text::because(wake.error.as_ref()));
        let facts = [
            wake.receipt.as_ref().map(|_| "receipt".into()),
            wake.marker_seen.then(|| "marker seen".into()),
            wake.running.then(|| "running reported".into()),
            wake.result.map(|state| format!("result {state}")),
            wake.result_delivery.map(|state| format!("its delivery {state}")),
            wake.execution_unknown.map(|why| format!("execution_unknown ({why})")),
        ];
        if facts.iter().any(Option::is_some) {
            say!(out, "    {}", text::list(facts.into_iter().flatten()));
        }
    }
    for hint in &status.hints {
        say!(out, "hint: {hint}");
    }
}

pub async fn session(here: &LocalNode, args: agents::Session, out: &mut Printer) -> Result<()> {
    let agents::Session::Bind { agent, id, runtime, name } = args;
    let agent = agent
        .or_else(|| here.config().self_agent.clone())
        .ok_or_else(|| Code::Usage.because("name the agent with --agent"))?;
    let own = [("codex", "CODEX_THREAD_ID"), ("claude", "CLAUDE_CODE_SESSION_ID")]
        .into_iter()
        .find_map(|(runtime, variable)| Some((runtime, std::env::var(variable).ok()?)));
    let (found_runtime, id) = id
        .map(|id| ("other", id))
        .or(own)
        .ok_or_else(|| Code::Usage.because("this is no session; give --id"))?;
    let session = Session { runtime: runtime.unwrap_or_else(|| found_runtime.into()), id, name };
    out.result(&sessions::bind_session(here, agent.clone(), session).await?, |out, shown| {
        say!(out, "@{agent} is the {}.", describe_session(shown))
    });
    Ok(())
}
