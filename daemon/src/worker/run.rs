//! One run of a worker's command, from its claim to its record.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_mailbox::home::{make_dir, private};
use tailpost_mailbox::inbox::State;
use tailpost_mailbox::request::RequestState;
use tailpost_mailbox::work::{Act, Claim, Run, RunStatus};
use tailpost_mailbox::{Code, Result};
use tokio::process::Command;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Shift;
use crate::App;
use crate::ops::requests::Response;
use crate::ops::work::{By, Standing};
use crate::process::Group;

pub(super) async fn run(
    app: &App,
    shift: &Shift,
    claim: Claim,
    abort: &CancellationToken,
) -> Result<Standing> {
    let id = claim.message.id().as_str();
    let run = claim.message.work.as_ref().and_then(|work| work.attempt()?.run.clone());
    let mut run = run.ok_or_else(|| Code::Storage.because("a worker's claim has no run"))?;
    let folder = app.home.message_dir(claim.message.id()).join(format!("run-{}", run.id));
    let heartbeats = async {
        loop {
            sleep(shift.lease.0 / 3).await;
            // A claim that was finished, handed off or lost needs no more of them, and that is no error.
            let _ = app.act(id, &claim.token, Act::Heartbeat(None)).await;
        }
    };
    let work = async {
        (run.status, run.error) = execute(app, shift, &claim, &folder, &mut run, abort).await;
        run.ended_at = Some(Time::now());
        let message = app.read(|db| db.message_at(claim.message.seq))?;
        let is_ours = message.work.is_some_and(|work| {
            work.holds(&claim.token) && work.attempt().is_some_and(|a| a.handoff.is_none())
        });
        let has_exited = !matches!(run.status, RunStatus::NotStarted | RunStatus::Interrupted);
        if shift.complete_on_exit && has_exited && is_ours && message.state != State::Done {
            let by = By::Token(Some(claim.token.clone()));
            let finish = async || app.finish_work(id, by.clone(), result(app, &folder, &run)?).await;
            if let Err(error) = once_there_is_room(abort, finish).await {
                (run.status, run.error) =
                    (RunStatus::Failed, Some(format!("its result could not be stored: {error}")));
            }
        }
        once_there_is_room(abort, async || record(app, &claim, &run).await).await
    };
    tokio::select! {
        standing = work => standing,
        never = heartbeats => never,
    }
}

/// The work has been done, and a full disk is no reason to forget how it ended.
async fn once_there_is_room<T>(abort: &CancellationToken, store: impl AsyncFn() -> Result<T>) -> Result<T> {
    loop {
        match store().await {
            Err(error) if error.code == Code::DiskFull && !abort.is_cancelled() => {
                sleep(Duration::from_secs(1)).await
            }
            stored => return stored,
        }
    }
}

async fn record(app: &App, claim: &Claim, run: &Run) -> Result<Standing> {
    let (seq, token, run) = (claim.message.seq, claim.token.clone(), run.clone());
    app.change(move |tx, config, now| tx.record_run(config, &tx.message_at(seq)?, &token, run.clone(), now))
        .await
        .map(Into::into)
}

async fn execute(
    app: &App,
    shift: &Shift,
    claim: &Claim,
    folder: &Path,
    run: &mut Run,
    abort: &CancellationToken,
) -> (RunStatus, Option<String>) {
    let mut group = match abort.run_until_cancelled(start(app, shift, claim, folder)).await {
        Some(Ok(group)) => group,
        Some(Err(error)) => return (RunStatus::NotStarted, Some(error.to_string())),
        None => return (RunStatus::NotStarted, Some("the worker was stopped".into())),
    };
    (run.status, run.started_at) = (RunStatus::Running, Some(Time::now()));
    run.artifacts = vec![folder.join("stdout"), folder.join("stderr")];
    // The command is running either way, and its end is recorded with the same facts.
    let _ = record(app, claim, run).await;
    let limit = shift.run_timeout.map_or(Duration::MAX, |limit| limit.0);
    match abort.run_until_cancelled(tokio::time::timeout(limit, group.wait())).await {
        Some(Ok(Ok(status))) if status.success() => (RunStatus::Succeeded, None),
        Some(Ok(Ok(status))) => (RunStatus::Failed, Some(status.to_string())),
        Some(Ok(Err(error))) => (RunStatus::Interrupted, Some(error.to_string())),
        Some(Err(_)) => (
            RunStatus::TimedOut,
            Some(format!("killed after {} (--run-timeout)", tailpost_config::Period(limit))),
        ),
        None => (RunStatus::Interrupted, Some("the worker was stopped while it ran".into())),
    }
}

async fn start(app: &App, shift: &Shift, claim: &Claim, folder: &Path) -> Result<Group> {
    let message = &claim.message;
    app.fetch(message, &|_| {}).await?;
    make_dir(&folder.join("files"))?;
    let output = |name| private().open(folder.join(name)).map(fs_err::File::into_file);
    let mut command = Command::new(&shift.command[0]);
    command
        .args(&shift.command[1..])
        .stdin(Stdio::null())
        .stdout(output("stdout")?)
        .stderr(output("stderr")?);
    command.env("TAILMSG_MSG_ID", message.id().as_str()).env("TAILMSG_MSG_PATH", app.write_record(message)?);
    command.env("TAILMSG_AGENT", shift.agent.as_str()).env("TAILPOST_HOME", app.home.path());
    command.env("TAILPOST_CLAIM_ID", message.id().as_str()).env("TAILPOST_CLAIM_TOKEN", &claim.token);
    command
        .env("TAILPOST_FILES", app.home.message_dir(message.id()).join("files"))
        .env("TAILPOST_RESULT_FILES", folder.join("files"));
    // So that a bare `tailpost complete` is found, also under a service manager's short PATH.
    let own_folder = app.program.clone()?.parent().map(Path::to_owned);
    let path = std::env::var_os("PATH").unwrap_or_default();
    command.env("PATH", std::env::join_paths(std::env::split_paths(&path).chain(own_folder)).unwrap_or(path));
    // A message that is handed out again must not meet its own earlier run.
    let requeues =
        app.config().agent(Some(&shift.agent)).on_lease_expiry == tailpost_config::OnLeaseExpiry::Requeue;
    let group = if requeues { Group::spawn_tethered(&mut command) } else { Group::spawn(&mut command) };
    group.map_err(|error| Code::WakeFailed.because(format!("could not start {}: {error}", shift.command[0])))
}

/// Standard output as the result's text. Output that is too long for a message, or not text, goes as a file.
fn result(app: &App, folder: &Path, run: &Run) -> Result<Response> {
    let stdout = folder.join("stdout");
    let mut files: Vec<PathBuf> =
        fs_err::read_dir(folder.join("files"))?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.sort();
    let room = app.config().max_msg_bytes.saturating_sub(1024 + 512 * files.len());
    let text = (fs_err::metadata(&stdout)?.len() <= room as u64)
        .then(|| fs_err::read_to_string(&stdout).ok())
        .flatten();
    let text = text.filter(|text| serde_json::json!(text).to_string().len() <= room).unwrap_or_else(|| {
        files.push(stdout);
        "The output is in the file stdout.".into()
    });
    let (state, text) = match &run.error {
        None => (RequestState::Completed, text),
        Some(error) => (RequestState::Failed, format!("{error}\n{text}").trim_end().into()),
    };
    Ok(Response { files, ..Response::new(state, text) })
}
