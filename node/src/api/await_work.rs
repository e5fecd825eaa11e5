//! `send --wait`: following one message until it is delivered, claimed or run.

use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;
use tailpost_config::Time;
use tailpost_protocol::envelope::RequestState;
use tailpost_protocol::outbox::{Delivery, Route};
use tailpost_protocol::request::Direction;
use tailpost_protocol::work::{Ending, HandoffState, HoldReason, RunStatus, State, Work, Worker};
use tailpost_protocol::{Code, Error, Hint, MessageId, Result};
use tailpost_store::inbox::Message;
use tailpost_store::request::View;
use tokio::time::timeout;

use super::outbox::{OutboxRow, outbox_row};
use super::outcome::Standing;
use super::requests::{self, shortfall};
use super::send::{Sent, Until, Wait};
use super::work::DEFAULT_LEASE;
use crate::{Api, clock, courier};

/// A worker's death rings no bell.
const LOOK_FOR_WORKERS: Duration = Duration::from_millis(200);

#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Waited {
    /// The point that was reached, however the work went.
    pub satisfied: Option<Until>,
    /// How it stands on this machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub work: Option<Standing>,
    /// How it stands with a peer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<View>,
    /// The message has gone as far as it will, and that is not what was waited for.
    #[serde(skip)]
    pub failure: Option<Error>,
}

impl Waited {
    fn ended(until: Until, failure: Option<Error>) -> Self {
        let is_reached = failure.is_none() || until == Until::InvokeExit;
        Self { satisfied: is_reached.then_some(until), failure, ..Self::default() }
    }
}

/// Whether a result shows that someone took the work up, though no start was seen.
fn was_taken_up(state: RequestState) -> bool {
    matches!(state, RequestState::Completed | RequestState::Failed)
}

/// Whether nothing more happens to a message unless a person steps in.
fn has_ended(state: State, work: &Work) -> bool {
    let run = work.attempt().and_then(|attempt| attempt.run.as_ref());
    let is_at_rest = state == State::Done || (state == State::Held && work.retry_at.is_none());
    is_at_rest && run.is_none_or(|run| run.ended_at.is_some())
}

/// Why work that has ended on this machine is not what was waited for.
fn failure_of(message: &Message, work: &Work, until: Until) -> Option<Error> {
    // With no outcome, only an ack by whoever had claimed it vouches for the work.
    let was_seen_through = message.envelope.request.is_none()
        && work.attempt().is_some_and(|attempt| {
            attempt.ending == Some(Ending::Finished)
                && attempt.run.as_ref().is_none_or(|run| run.status == RunStatus::Succeeded)
        });
    let why = match (&work.outcome, &work.hold) {
        (Some(outcome), _) if outcome.state == RequestState::Completed => return None,
        (Some(outcome), _) if until == Until::Injected && was_taken_up(outcome.state) => return None,
        (Some(outcome), _) => format!("the work ended as {}", outcome.state),
        (None, Some(hold)) => format!("the work is held, as {}: {}", hold.reason, hold.error),
        (None, None) if until == Until::Injected || was_seen_through => return None,
        (None, None) => "it was acked with no outcome, so nothing shows that the work succeeded".into(),
    };
    Some(Code::NotCompleted.because(why).hint(Hint::Why(message.id().clone())))
}

impl Api {
    /// How something that was sent stands now.
    pub fn sent_row(&self, id: &MessageId) -> Result<OutboxRow> {
        self.require_operator()?;
        Ok(outbox_row(&self.here, self.here.read(|db| db.find_entry(id.as_str()))?))
    }

    /// Follows a message that was sent with this `wait`. It stays sent, whatever the error.
    pub async fn await_sent(&self, sent: &Sent, Wait { until, timeout: limit }: Wait) -> Result<Waited> {
        self.require_operator()?;
        let (id, workers, limit) = (&sent.row.id, &sent.workers, limit.map(|limit| limit.0));
        let entry = self.here.read(|db| db.find_entry(id.as_str()))?;
        let wait = async {
            if entry.line.route == Route::LOCAL {
                let (message, failure) = self.await_local(id, until, workers).await?;
                return Ok(Waited { work: Some(message.into()), ..Waited::ended(until, failure) });
            }
            if until == Until::Delivered {
                let entry = courier::deliver(&self.here, id.as_str()).await?;
                let failed = || {
                    Code::Refused.because(format!(
                        "it was {}: {}",
                        entry.state,
                        entry.error.as_deref().unwrap_or_default()
                    ))
                };
                return (entry.state == Delivery::Delivered)
                    .then(|| Waited::ended(until, None))
                    .ok_or_else(failed);
            }
            let is_met =
                |view: &View| until == Until::Injected && (view.start_confirmed || was_taken_up(view.state));
            let view = requests::follow(&self.here, id, None, is_met).await?;
            match shortfall(&view).filter(|_| !is_met(&view)) {
                Some(error) if error.code == Code::TimedOut => Err(Error::recoded(error, Code::Timeout)),
                Some(error) if !view.outcome_known => Err(error),
                failure => Ok(Waited { request: Some(view), ..Waited::ended(until, failure) }),
            }
        };
        let gave_up = |_| {
            Err(Code::Timeout.because(format!("gave up waiting for {until}")).hint(Hint::Why(id.clone())))
        };
        timeout(limit.unwrap_or(Duration::MAX), wait).await.unwrap_or_else(gave_up)
    }

    /// Gives the message once it has reached `until` or ended, and in that case why it fell short, if it did.
    async fn await_local(
        &self,
        id: &MessageId,
        until: Until,
        workers: &[Worker],
    ) -> Result<(Message, Option<Error>)> {
        let agent = self.message(id.as_str())?.to.agent;
        let serves = |worker: &&Worker| Some(&worker.agent) == agent.as_ref();
        let pinned: Vec<&Worker> = workers.iter().filter(serves).collect();
        let patience = pinned.iter().map(|worker| worker.lease).max().unwrap_or(DEFAULT_LEASE);
        let is_pinned = |id: &str| pinned.iter().any(|worker| worker.id == id);
        let see_why = |code: Code, why: &str| code.because(why).hint(Hint::Why(id.clone()));
        let (mut unclaimed_since, mut changes) = ((0, Instant::now()), self.here.changes());
        loop {
            // Read before the message, so that a worker which finished it and left is not taken for gone.
            let alive = clock::live_workers(&self.here).await?;
            clock::catch_up(&self.here).await?;
            let message = self.message(id.as_str())?;
            let (state, work) = (message.state, message.work.clone().unwrap_or_default());
            let run = work.attempt().and_then(|attempt| attempt.run.as_ref());
            // Its new owner sees it through, whatever becomes of the worker that passed it on.
            let has_owner = work
                .attempt()
                .and_then(|attempt| attempt.handoff.as_ref())
                .is_some_and(|handoff| handoff.state == HandoffState::Dispatched);
            let died = state != State::Done
                && !has_owner
                && run.map_or_else(
                    || work.hold.as_ref().is_some_and(|hold| hold.reason == HoldReason::OutcomeUnknown),
                    |run| run.status == RunStatus::Interrupted,
                );
            let is_deserted =
                !pinned.is_empty() && !has_owner && !alive.iter().any(|worker| is_pinned(&worker.id));
            // An agent may say that it has started on a request, and never claim it.
            let request = self.here.read(|db| db.request(id, Direction::Incoming))?;
            let runs_unclaimed = work.attempt().is_none()
                && request.is_some_and(|request| request.progress.started_at.is_some());
            if state != State::Ready
                || runs_unclaimed
                || work.retry_at.is_some()
                || work.attempts.len() != unclaimed_since.0
            {
                unclaimed_since = (work.attempts.len(), Instant::now());
            }
            let replaced = || see_why(Code::RunReplaced, "another worker has replaced the one that was here");
            if until == Until::Delivered {
                return Ok((message, None));
            } else if !pinned.is_empty() && run.is_some_and(|run| !is_pinned(&run.worker)) {
                return Err(replaced());
            } else if until == Until::Injected && (work.attempt().is_some() || runs_unclaimed) {
                return Ok((message, None));
            } else if !died && has_ended(state, &work) {
                let failure = failure_of(&message, &work, until);
                return Ok((message, failure));
            } else if died || is_deserted {
                let has_heir = alive.iter().filter(serves).any(|worker| !is_pinned(&worker.id));
                let gone = see_why(Code::OccupantGone, "whoever was to work on it has gone");
                return Err(if has_heir { replaced() } else { gone });
            } else if state == State::Archived {
                return Err(see_why(Code::WaitStalled, "it is archived, so nobody is given it"));
            } else if state == State::Ready && message.is_out_of_time(Time::now()) {
                return Err(see_why(Code::Timeout, "the request is overdue, so nobody is given it"));
            } else if unclaimed_since.1.elapsed() >= patience.0 {
                return Err(see_why(Code::WaitStalled, &format!("nobody has claimed it in {patience}")));
            }
            let _ = timeout(LOOK_FOR_WORKERS, changes.next()).await;
        }
    }
}
