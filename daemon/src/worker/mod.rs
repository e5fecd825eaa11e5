//! `work`: claims an agent's mail, and runs a command for each message.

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
use tailpost_mailbox::{Code, MessageId, Result};
use tokio_util::sync::CancellationToken;

use crate::App;
use crate::ops::work::Standing;
use crate::serve::interruption;

/// How long runs may go on after Ctrl-C, before they are killed and held.
const GRACE: Duration = Duration::from_secs(10);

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
        let mut interrupted = pin!(interruption()?);
        let worker = Worker {
            id: MessageId::new(Time::now()).to_string(),
            agent: shift.agent.clone(),
            pid: std::process::id(),
            lease: shift.lease,
        };
        let lock = self.home.lock(&worker.lock_name())?;
        let registered = worker.clone();
        self.write(move |tx| tx.add_worker(&registered)).await?;
        self.tick().await?;
        self.opening_notes(&shift.agent)?.into_iter().for_each(|note| report(Report::Note(note)));

        let (abort, mut summary, mut runs) =
            (CancellationToken::new(), Summary::default(), FuturesUnordered::new());
        let mut ended = |standing: Result<Standing>| match standing {
            Ok(standing) => {
                summary.count(&standing);
                report(Report::Ended(&standing));
            }
            Err(error) => report(Report::Note(format!("a run's end could not be recorded: {error}"))),
        };
        let mut failure = None;
        loop {
            // While runs are under way, a drain keeps looking: they may make more work.
            let wait = (!shift.drain || !runs.is_empty()).then_some(Duration::MAX);
            let claimant = claimant(shift, &worker);
            tokio::select! {
                biased;
                () = &mut interrupted => break,
                Some(standing) = runs.next() => ended(standing),
                claim = self.claim(None, &claimant, wait), if runs.len() < shift.concurrency => match claim {
                    Ok(claim) => runs.push(run::run(self, shift, claim, &abort)),
                    Err(error) => {
                        failure = Some(error).filter(|error| error.code != Code::NothingToClaim);
                        break;
                    }
                },
            }
        }
        if !runs.is_empty() {
            report(Report::Note(format!(
                "Stopping. Runs get {} to finish; Ctrl-C again holds them now.",
                Period(GRACE)
            )));
        }
        let mut out_of_time = pin!(tokio::time::timeout(GRACE, interruption()?));
        while !runs.is_empty() {
            tokio::select! {
                Some(standing) = runs.next() => ended(standing),
                _ = &mut out_of_time, if !abort.is_cancelled() => abort.cancel(),
            }
        }
        self.change(move |tx, config, now| tx.remove_worker(config, &worker.id, now)).await?;
        lock.remove();
        summary.unresolved = self.holds_of(&shift.agent)?;
        failure.map_or(Ok(summary), Err)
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
