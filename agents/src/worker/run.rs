//! One run of a worker's command, from its claim to its record.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_node::api::inbox::ById;
use tailpost_node::api::outcome::Standing;
use tailpost_node::process::Group;
use tailpost_node::tasks::blocking;
use tailpost_node::{LocalNode, files};
use tailpost_protocol::work::{Run, RunStatus, State};
use tailpost_protocol::{Code, Error, Result, bug};
use tailpost_store::Mailbox;
use tailpost_store::home::{make_dir, private};
use tailpost_store::work::Claim;
use tokio::process::Command;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::WorkerOptions;
use crate::handover;

/// How long a run waits before it tries the store again.
const RETRY: Duration = Duration::from_millis(500);

pub(super) enum Ended {
    Ran(Box<Standing>),
    /// The command never started, and no message would have fared better. With an error, the worker must stop.
    GivenBack(Option<Error>),
}

/// Why a command did not start.
enum Unstarted {
    /// Something about this message, such as files that cannot be fetched.
    Message(Error),
    Program(Error),
    Stopped,
}

fn cannot_start(options: &WorkerOptions, why: impl std::fmt::Display) -> Error {
    Code::WakeFailed
        .because(format!("could not start {}: {why}", options.command[0]))
        .hint("correct the command; no message has been charged an attempt for this")
}

/// So that a typo shows at once, and not when the first message comes.
pub(super) fn check_program(options: &WorkerOptions) -> Result<()> {
    which::which_in(&options.command[0], Some(search_path()), std::env::current_dir()?)
        .map(drop)
        .map_err(|_| cannot_start(options, "it is missing, or not executable"))
}

/// So that a bare `tailpost complete` is found, also under a service manager's short PATH.
fn search_path() -> std::ffi::OsString {
    let own_folder = std::env::current_exe().ok().and_then(|program| program.parent().map(Path::to_owned));
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::join_paths(std::env::split_paths(&path).chain(own_folder)).unwrap_or(path)
}

pub(super) async fn run(
    here: &LocalNode,
    options: &WorkerOptions,
    claim: Claim,
    abort: &CancellationToken,
) -> Result<Ended> {
    let heartbeats = async {
        loop {
            sleep(options.lease.0 / 3).await;
            // A claim that was finished, handed off or lost needs no more of them, and that is no error.
            let _ = patiently(abort, async || {
                let held = ById { id: claim.message.id().to_string(), token: Some(claim.token.clone()) };
                here.as_operator().heartbeat(held, None).await
            })
            .await;
        }
    };
    tokio::select! {
        ended = see_through(here, options, &claim, abort) => ended,
        never = heartbeats => never,
    }
}

async fn see_through(
    here: &LocalNode,
    options: &WorkerOptions,
    claim: &Claim,
    abort: &CancellationToken,
) -> Result<Ended> {
    let run = claim.message.work.as_ref().and_then(|work| work.attempt()?.run.clone());
    let mut run = run.ok_or_else(|| bug("a worker's claim has no run"))?;
    let folder = here.home.message_dir(claim.message.id()).join(format!("run-{}", run.id));
    let started = abort.run_until_cancelled(start(here, options, claim, &folder, abort)).await;
    (run.status, run.error) = match started.unwrap_or(Err(Unstarted::Stopped)) {
        Ok(group) => execute(here, options, (claim, &folder), group, &mut run, abort).await,
        Err(Unstarted::Message(error)) => (RunStatus::NotStarted, Some(error.to_string())),
        Err(Unstarted::Program(error)) => {
            return give_back(here, claim, &folder, abort).await.map(|()| Ended::GivenBack(Some(error)));
        }
        Err(Unstarted::Stopped) => {
            return give_back(here, claim, &folder, abort).await.map(|()| Ended::GivenBack(None));
        }
    };
    run.ended_at = Some(Time::now());
    let message = patiently(abort, async || here.read(|db| db.message_at(claim.message.seq))).await?;
    let is_ours = message
        .work
        .is_some_and(|work| work.holds(&claim.token) && work.attempt().is_some_and(|a| a.handoff.is_none()));
    let has_exited = !matches!(run.status, RunStatus::NotStarted | RunStatus::Interrupted);
    if options.complete_on_exit && has_exited && is_ours && message.state != State::Done {
        let id = claim.message.id().as_str();
        let finish = async || {
            let (config, folder, error) = (here.config(), folder.clone(), run.error.clone());
            let result = blocking(move || super::result::collect(&config, &folder, error.as_deref())).await?;
            here.as_operator().finish_with(id, Some(claim.token.clone()), result).await
        };
        if let Err(error) = patiently(abort, finish).await {
            (run.status, run.error) =
                (RunStatus::Failed, Some(format!("its result could not be stored: {error}")));
        }
    }
    patiently(abort, async || record(here, claim, &run).await)
        .await
        .map(|standing| Ended::Ran(Box::new(standing)))
}

async fn give_back(mailbox: &Mailbox, claim: &Claim, folder: &Path, abort: &CancellationToken) -> Result<()> {
    let _ = fs_err::remove_dir_all(folder);
    let unclaim = async || {
        let (seq, token) = (claim.message.seq, claim.token.clone());
        mailbox.change(move |tx, config, now| tx.unclaim(config, &tx.message_at(seq)?, &token, now)).await
    };
    patiently(abort, unclaim).await.map(drop)
}

/// The work has been done, and a full disk or a busy store is no reason to forget how it ended.
async fn patiently<T>(abort: &CancellationToken, store: impl AsyncFn() -> Result<T>) -> Result<T> {
    loop {
        match store().await {
            Err(error) if error.may_pass() && !abort.is_cancelled() => sleep(RETRY).await,
            stored => return stored,
        }
    }
}

async fn record(mailbox: &Mailbox, claim: &Claim, run: &Run) -> Result<Standing> {
    let (seq, token, run) = (claim.message.seq, claim.token.clone(), run.clone());
    mailbox
        .change(move |tx, config, now| tx.record_run(config, &tx.message_at(seq)?, &token, run.clone(), now))
        .await
        .map(Into::into)
}

async fn execute(
    mailbox: &Mailbox,
    options: &WorkerOptions,
    (claim, folder): (&Claim, &Path),
    mut group: Group,
    run: &mut Run,
    abort: &CancellationToken,
) -> (RunStatus, Option<String>) {
    (run.status, run.started_at) = (RunStatus::Running, Some(Time::now()));
    run.artifacts = vec![folder.join("stdout"), folder.join("stderr")];
    // The command is running either way, and its end is recorded with the same facts.
    let _ = record(mailbox, claim, run).await;
    let limit = options.run_timeout.map_or(Duration::MAX, |limit| limit.0);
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

async fn start(
    here: &LocalNode,
    options: &WorkerOptions,
    claim: &Claim,
    folder: &Path,
    abort: &CancellationToken,
) -> Result<Group, Unstarted> {
    let fetch = async || match files::fetch(here, &claim.message, &|_| {}).await {
        // Files that do not fit may never do so, and must not keep the worker from other mail.
        Err(error) if error.code == Code::DiskFull => Ok(Err(error)),
        fetched => fetched.map(Ok),
    };
    patiently(abort, fetch).await.flatten().map_err(Unstarted::Message)?;
    let mut command =
        patiently(abort, async || command(here, options, claim, folder)).await.map_err(Unstarted::Message)?;
    // A message that is handed out again must not meet its own earlier run.
    let requeues =
        here.config().agent(Some(&options.agent)).on_lease_expiry == tailpost_config::OnLeaseExpiry::Requeue;
    let group = if requeues { Group::spawn_tethered(&mut command) } else { Group::spawn(&mut command) };
    group.map_err(|error| Unstarted::Program(cannot_start(options, error)))
}

fn command(mailbox: &Mailbox, options: &WorkerOptions, claim: &Claim, folder: &Path) -> Result<Command> {
    let message = &claim.message;
    make_dir(&folder.join("files"))?;
    let output = |name| private().open(folder.join(name)).map(fs_err::File::into_file);
    let mut command = tailpost_node::process::command(&options.command[0]);
    command
        .args(&options.command[1..])
        .stdin(Stdio::null())
        .stdout(output("stdout")?)
        .stderr(output("stderr")?);
    command
        .env("TAILMSG_MSG_ID", message.id().as_str())
        .env("TAILMSG_MSG_PATH", handover::write_record(mailbox, message)?);
    command.env("TAILMSG_AGENT", options.agent.as_str()).env("TAILPOST_HOME", mailbox.home.path());
    command.env("TAILPOST_AGENT", options.agent.as_str());
    command.env("TAILPOST_CLAIM_ID", message.id().as_str()).env("TAILPOST_CLAIM_TOKEN", &claim.token);
    command
        .env("TAILPOST_FILES", mailbox.home.message_dir(message.id()).join("files"))
        .env("TAILPOST_RESULT_FILES", folder.join("files"))
        .env("PATH", search_path());
    Ok(command)
}
