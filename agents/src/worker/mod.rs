//! `work`: claims an agent's mail, and runs a command for each message.

mod passed;
mod result;
mod run;

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Serialize;
use tailpost_config::{AgentName, Period, Time};
use tailpost_node::api::outcome::Standing;
use tailpost_node::lookout::Lookout;
use tailpost_node::{LocalNode, agents, clock};
use tailpost_protocol::envelope::RequestState;
use tailpost_protocol::work::{Run, RunStatus, State, Worker};
use tailpost_protocol::{Error, MessageId, Result};
use tailpost_store::Mailbox;
use tailpost_store::work::Claimant;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use self::passed::Passed;

/// How long runs may go on after Ctrl-C, before they are killed and held.
const GRACE: Duration = Duration::from_secs(10);

/// While a write waits, so do the reads, so it waits only briefly for the store, and then tries again.
const STORE_PATIENCE: Duration = Duration::from_millis(500);
/// Longer than a run waits before its next try, so that a result is stored before its lease is judged.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct WorkerOptions {
    pub agent: AgentName,
    pub command: Vec<String>,
    /// Stop when nothing is left to claim.
    pub drain: bool,
    pub concurrency: usize,
    pub lease: Period,
    pub run_timeout: Option<Period>,
    pub complete_on_exit: bool,
    pub wake_only: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct WorkSummary {
    pub runs: u32,
    pub completed: u32,
    pub failed: u32,
    pub held: u32,
    /// Released, to be retried, or handed off.
    pub open: u32,
    /// The agent's holds in all, from earlier too.
    pub unresolved: u64,
}

/// What a worker has to tell as it goes.
pub enum WorkerNews<'a> {
    Note(String),
    Ended(&'a Standing),
}

/// Works until the queue is drained or it is interrupted. No run is ever dropped: each is finished or held.
/// Each call of `interruption` gives a future that ends at the next one, such as Ctrl-C.
pub async fn work<F: Future<Output = ()>>(
    here: &LocalNode,
    options: &WorkerOptions,
    interruption: impl Fn() -> Result<F>,
    report: impl Fn(WorkerNews<'_>),
) -> Result<WorkSummary> {
    agents::require_inbox(here, &options.agent)?;
    run::check_program(options)?;
    let mut interrupted = pin!(interruption()?);
    let worker = Worker {
        id: MessageId::new(Time::now()).to_string(),
        agent: options.agent.clone(),
        pid: std::process::id(),
        lease: options.lease,
        wake_only: options.wake_only,
    };
    let lock = here.home.lock(&worker.lock_name())?;
    let registered = worker.clone();
    here.write(move |tx| tx.add_worker(&registered)).await?;
    clock::catch_up(here).await?;
    for note in opening_notes(here, &options.agent)? {
        report(WorkerNews::Note(note));
    }

    let passed = Passed::new(here, &options.agent);
    passed.name_new(&report);
    let mut naming = pin!(passed.keep_naming(&report));

    here.set_patience(STORE_PATIENCE);
    let (abort, mut runs) = (CancellationToken::new(), FuturesUnordered::new());
    let (mut course, mut lookout, mut rest) = (Course::default(), Lookout::default(), None);
    // After a failure nothing more is claimed, but what is under way may finish.
    while course.failure.is_none() || !runs.is_empty() {
        // While runs are under way, a drain keeps looking: they may make more work.
        let wait = if options.drain && runs.is_empty() { Duration::ZERO } else { Duration::MAX };
        let claimant = claimant(options, &worker);
        let found = async {
            if let Some(until) = rest {
                sleep_until(until).await;
            }
            lookout.await_work(here, &claimant, Time::now() + wait).await
        };
        let found = tokio::select! {
            biased;
            () = &mut interrupted => break,
            never = &mut naming => match never {},
            Some(ended) = runs.next() => {
                course.handle_end(ended, &report);
                continue;
            }
            found = found, if runs.len() < options.concurrency && course.failure.is_none() => found,
        };
        // Outside the select, because a claim that is made must be run.
        let claimed = match found {
            Ok(true) => lookout.claim(here, &claimant).await,
            Ok(false) => break,
            Err(error) => Err(error),
        };
        match claimed {
            Ok(Some(claim)) => {
                rest = None;
                runs.push(run::run(here, options, claim, &abort));
            }
            Ok(None) => {}
            Err(error) if error.may_pass() => {
                if rest.replace(Instant::now() + AFTER_FAILURE).is_none() {
                    report(WorkerNews::Note(format!("Waiting, because {error}.")));
                }
            }
            Err(error) => course.failure = Some(error),
        }
    }
    passed.name_new(&report);
    if !runs.is_empty() {
        report(WorkerNews::Note(format!(
            "Stopping. Runs get {} to finish; Ctrl-C again holds them now.",
            Period(GRACE)
        )));
    }
    let mut out_of_time = pin!(tokio::time::timeout(GRACE, interruption()?));
    while !runs.is_empty() {
        tokio::select! {
            Some(ended) = runs.next() => course.handle_end(ended, &report),
            _ = &mut out_of_time, if !abort.is_cancelled() => abort.cancel(),
        }
    }
    // If this fails, whoever next finds the lock free does it.
    if here.change(move |tx, config, now| tx.remove_worker(config, &worker.id, now)).await.is_ok() {
        lock.remove();
    }
    match course.failure {
        Some(failure) => Err(failure),
        None => Ok(WorkSummary { unresolved: holds_of(here, &options.agent)?, ..course.summary }),
    }
}

fn holds_of(mailbox: &Mailbox, agent: &AgentName) -> Result<u64> {
    let counts = mailbox.read(|db| db.inbox_counts())?;
    Ok(counts
        .iter()
        .filter(|count| count.state == State::Held && count.agent.as_ref() == Some(agent))
        .map(|c| c.count)
        .sum())
}

fn opening_notes(mailbox: &Mailbox, agent: &AgentName) -> Result<Vec<String>> {
    let held = holds_of(mailbox, agent)?;
    let closed = mailbox.config().agent(Some(agent)).accept_from.is_none();
    let notes = [
        (held > 0).then(|| format!("@{agent} has {held} held; see `tailpost inbox --unresolved`.")),
        closed.then(|| format!("Peers' messages are left alone until @{agent} has accept_from: `tailpost agents add {agent} --accept-from RULE --apply`.")),
    ];
    Ok(notes.into_iter().flatten().collect())
}

fn claimant(options: &WorkerOptions, worker: &Worker) -> Claimant {
    let (id, worker) = (MessageId::new(Time::now()).to_string(), worker.id.clone());
    let run = Run {
        id,
        worker,
        status: RunStatus::Starting,
        started_at: None,
        ended_at: None,
        error: None,
        artifacts: Vec::new(),
    };
    Claimant {
        agent: Some(options.agent.clone()),
        lease: options.lease,
        resource_key: None,
        wake_only: options.wake_only,
        run: Some(run),
    }
}

/// How the work has gone so far.
#[derive(Default)]
struct Course {
    summary: WorkSummary,
    /// Why it must end.
    failure: Option<Error>,
}

impl Course {
    fn handle_end(&mut self, ended: Result<run::Ended>, report: &impl Fn(WorkerNews<'_>)) {
        match ended {
            Ok(run::Ended::Ran(standing)) => {
                self.summary.count(&standing);
                report(WorkerNews::Ended(&standing));
            }
            Ok(run::Ended::GivenBack(why)) => self.failure = self.failure.take().or(why),
            Err(error) => report(WorkerNews::Note(format!("a run's end could not be recorded: {error}"))),
        }
    }
}

impl WorkSummary {
    fn count(&mut self, standing: &Standing) {
        self.runs += 1;
        match (standing.state, &standing.outcome) {
            (State::Done, Some(outcome)) if outcome.state != RequestState::Completed => self.failed += 1,
            (State::Done, _) => self.completed += 1,
            (State::Held, _) => self.held += 1,
            _ => self.open += 1,
        }
    }
}
