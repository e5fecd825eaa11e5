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
use tailpost_mailbox::inbox::State;
use tailpost_mailbox::request::RequestState;
use tailpost_mailbox::work::{Claimant, Run, RunStatus, Worker};
use tailpost_mailbox::{Code, Error, MessageId, Result};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use self::passed::Passed;
use crate::App;
use crate::ops::work::{Lookout, Standing};
use crate::serve::interruption;

/// How long runs may go on after Ctrl-C, before they are killed and held.
const GRACE: Duration = Duration::from_secs(10);

/// A write blocks the worker, so it waits only briefly for the store, and then tries again.
const STORE_PATIENCE: Duration = Duration::from_millis(500);
/// Longer than a run waits before its next try, so that a result is stored before its lease is judged.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Shift {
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
pub struct Summary {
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
pub enum Report<'a> {
    Note(String),
    Ended(&'a Standing),
}

impl App {
    /// Works until the queue is drained or a signal comes. No run is ever dropped: each is finished or held.
    pub async fn work(&self, shift: &Shift, report: impl Fn(Report<'_>)) -> Result<Summary> {
        self.require_inbox(&shift.agent)?;
        run::check_program(shift)?;
        let mut interrupted = pin!(interruption()?);
        let worker = Worker {
            id: MessageId::new(Time::now()).to_string(),
            agent: shift.agent.clone(),
            pid: std::process::id(),
            lease: shift.lease,
            wake_only: shift.wake_only,
        };
        let lock = self.home.lock(&worker.lock_name())?;
        let registered = worker.clone();
        self.write(move |tx| tx.add_worker(&registered)).await?;
        self.tick().await?;
        self.opening_notes(&shift.agent)?.into_iter().for_each(|note| report(Report::Note(note)));

        let passed = Passed::new(self, &shift.agent);
        passed.name_new(&report);
        let mut naming = pin!(passed.keep_naming(&report));

        self.set_patience(STORE_PATIENCE);
        let (abort, mut runs) = (CancellationToken::new(), FuturesUnordered::new());
        let (mut tally, mut lookout, mut rest) = (Tally::default(), Lookout::default(), None);
        // After a failure nothing more is claimed, but what is under way may finish.
        while tally.failure.is_none() || !runs.is_empty() {
            // While runs are under way, a drain keeps looking: they may make more work.
            let wait = (!shift.drain || !runs.is_empty()).then_some(Duration::MAX);
            let claimant = claimant(shift, &worker);
            let claim = async {
                if let Some(until) = rest {
                    sleep_until(until).await;
                }
                self.claim_with(&mut lookout, None, &claimant, wait).await
            };
            tokio::select! {
                biased;
                () = &mut interrupted => break,
                never = &mut naming => match never {},
                Some(ended) = runs.next() => tally.handle_end(ended, &report),
                claim = claim, if runs.len() < shift.concurrency && tally.failure.is_none() => match claim {
                    Ok(claim) => {
                        rest = None;
                        runs.push(run::run(self, shift, claim, &abort));
                    }
                    Err(error) if error.code == Code::NothingToClaim => break,
                    Err(error) if error.may_pass() => {
                        if rest.replace(Instant::now() + AFTER_FAILURE).is_none() {
                            report(Report::Note(format!("Waiting, because {error}.")));
                        }
                    }
                    Err(error) => tally.failure = Some(error),
                },
            }
        }
        passed.name_new(&report);
        if !runs.is_empty() {
            report(Report::Note(format!(
                "Stopping. Runs get {} to finish; Ctrl-C again holds them now.",
                Period(GRACE)
            )));
        }
        let mut out_of_time = pin!(tokio::time::timeout(GRACE, interruption()?));
        while !runs.is_empty() {
            tokio::select! {
                Some(ended) = runs.next() => tally.handle_end(ended, &report),
                _ = &mut out_of_time, if !abort.is_cancelled() => abort.cancel(),
            }
        }
        // If this fails, whoever next finds the lock free does it.
        if self.change(move |tx, config, now| tx.remove_worker(config, &worker.id, now)).await.is_ok() {
            lock.remove();
        }
        match tally.failure {
            Some(failure) => Err(failure),
            None => Ok(Summary { unresolved: self.holds_of(&shift.agent)?, ..tally.summary }),
        }
    }

    fn holds_of(&self, agent: &AgentName) -> Result<u64> {
        let counts = self.read(|db| db.inbox_counts())?;
        Ok(counts
            .iter()
            .filter(|count| count.state == State::Held && count.agent.as_ref() == Some(agent))
            .map(|c| c.count)
            .sum())
    }

    fn opening_notes(&self, agent: &AgentName) -> Result<Vec<String>> {
        let held = self.holds_of(agent)?;
        let closed = self.config().agent(Some(agent)).accept_from.is_none();
        let notes = [
            (held > 0).then(|| format!("@{agent} has {held} held; see `tailpost inbox --unresolved`.")),
            closed.then(|| format!("Peers' messages are left alone until @{agent} has accept_from: `tailpost agents add {agent} --accept-from RULE --apply`.")),
        ];
        Ok(notes.into_iter().flatten().collect())
    }
}

fn claimant(shift: &Shift, worker: &Worker) -> Claimant {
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
        agent: Some(shift.agent.clone()),
        lease: shift.lease,
        resource_key: None,
        wake_only: shift.wake_only,
        run: Some(run),
    }
}

/// How the shift has gone so far.
#[derive(Default)]
struct Tally {
    summary: Summary,
    /// Why it must end.
    failure: Option<Error>,
}

impl Tally {
    fn handle_end(&mut self, ended: Result<run::Ended>, report: &impl Fn(Report<'_>)) {
        match ended {
            Ok(run::Ended::Ran(standing)) => {
                self.summary.count(&standing);
                report(Report::Ended(&standing));
            }
            Ok(run::Ended::GivenBack(why)) => self.failure = self.failure.take().or(why),
            Err(error) => report(Report::Note(format!("a run's end could not be recorded: {error}"))),
        }
    }
}

impl Summary {
    fn count(&mut self, standing: &Standing) {
        self.runs += 1;
        *match (standing.state, &standing.outcome) {
            (State::Done, Some(outcome)) if outcome.state != RequestState::Completed => &mut self.failed,
            (State::Done, _) => &mut self.completed,
            (State::Held, _) => &mut self.held,
            _ => &mut self.open,
        } += 1;
    }
}
