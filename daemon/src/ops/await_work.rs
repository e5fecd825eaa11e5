//! `send --wait`: following one message until it is delivered, claimed or run.

use std::time::{Duration, Instant};

use serde::Serialize;
use tailpost_config::Period;
use tailpost_mailbox::inbox::{Message, State};
use tailpost_mailbox::outbox::{Delivery, Route};
use tailpost_mailbox::request::View;
use tailpost_mailbox::work::{HoldReason, RunStatus, Worker};
use tailpost_mailbox::{Code, Error, MessageId, Result};
use tokio::time::timeout;

use super::requests::shortfall;
use super::work::Standing;
use crate::App;

pub const DEFAULT_LEASE: Period = Period::seconds(300);
/// A worker's death rings no bell.
const LOOK_FOR_WORKERS: Duration = Duration::from_millis(200);

/// How far a message has got. Each implies those before it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Until {
    Delivered,
    /// Claimed, or for a peer `running`.
    Injected,
    /// Its run has ended, or for a peer it has a final result.
    InvokeExit,
}

#[derive(Debug, Default, Serialize)]
pub struct Waited {
    /// The condition that was met.
    pub satisfied: Option<Until>,
    /// How it stands on this machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub work: Option<Standing>,
    /// How it stands with a peer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<View>,
}

impl App {
    /// The workers that are here now. Take them before the send, and give them to [`Self::await_sent`].
    pub async fn occupants(&self) -> Result<Vec<Worker>> {
        self.live_workers().await
    }

    /// Waits for the first of the conditions. The message stays sent, whatever the error.
    pub async fn await_sent(
        &self,
        id: &MessageId,
        until: Until,
        limit: Option<Duration>,
        occupants: &[Worker],
    ) -> Result<Waited> {
        let entry = self.read(|db| db.find_entry(id.as_str()))?;
        let wait = async {
            if entry.line.route == Route::LOCAL {
                let work = self.await_local(id, until, occupants).await?;
                return Ok(Waited { satisfied: Some(until), work: Some(work.into()), request: None });
            }
            if until == Until::Delivered {
                let entry = self.deliver(id.as_str()).await?;
                let failed = || {
                    Code::Refused.because(format!(
                        "it was {}: {}",
                        entry.state,
                        entry.error.as_deref().unwrap_or_default()
                    ))
                };
                return (entry.state == Delivery::Delivered)
                    .then(|| Waited { satisfied: Some(until), ..Waited::default() })
                    .ok_or_else(failed);
            }
            let is_met =
                |view: &View| view.outcome_known || (until == Until::Injected && view.start_confirmed);
            let view = self.await_request(id.as_str(), None, is_met).await?;
            match shortfall(&view).filter(|_| !is_met(&view)) {
                Some(error) if error.code == Code::TimedOut => Err(Error::recoded(error, Code::Timeout)),
                Some(error) => Err(error),
                None => Ok(Waited { satisfied: Some(until), work: None, request: Some(view) }),
            }
        };
        let gave_up = |_| {
            Err(Code::Timeout
                .because(format!("gave up waiting for {until}"))
                .hint(format!("see `tailpost why {id}`")))
        };
        timeout(limit.unwrap_or(Duration::MAX), wait).await.unwrap_or_else(gave_up)
    }

    async fn await_local(&self, id: &MessageId, until: Until, occupants: &[Worker]) -> Result<Message> {
        let agent = self.message(id.as_str())?.to.agent;
        let serves = |worker: &&Worker| Some(&worker.agent) == agent.as_ref();
        let pinned: Vec<&Worker> = occupants.iter().filter(serves).collect();
        let patience = pinned.iter().map(|worker| worker.lease).max().unwrap_or(DEFAULT_LEASE);
        let is_pinned = |id: &str| pinned.iter().any(|worker| worker.id == id);
        let see_why = |code: Code, why: &str| code.because(why).hint(format!("see `tailpost why {id}`"));
        let (mut unclaimed_since, mut changes) = ((0, Instant::now()), self.changes());
        loop {
            // Read before the message, so that a worker which finished it and left is not taken for gone.
            let alive = self.live_workers().await?;
            self.tick().await?;
            let message = self.message(id.as_str())?;
            let (state, work) = (message.state, message.work.clone().unwrap_or_default());
            let run = work.attempt().and_then(|attempt| attempt.run.as_ref());
            let died = state != State::Done
                && run.map_or_else(
                    || work.hold.as_ref().is_some_and(|hold| hold.reason == HoldReason::OutcomeUnknown),
                    |run| run.status == RunStatus::Interrupted,
                );
            let ran =
                !died && run.map_or(matches!(state, State::Done | State::Held), |run| run.ended_at.is_some());
            if state != State::Ready || work.retry_at.is_some() || work.attempts.len() != unclaimed_since.0 {
                unclaimed_since = (work.attempts.len(), Instant::now());
            }
            let replaced = || see_why(Code::RunReplaced, "another worker has replaced the one that was here");
            if until == Until::Delivered {
                return Ok(message);
            } else if !pinned.is_empty() && run.is_some_and(|run| !is_pinned(&run.worker)) {
                return Err(replaced());
            } else if ran || (until == Until::Injected && work.attempt().is_some()) {
                return Ok(message);
            } else if died || (!pinned.is_empty() && !alive.iter().any(|worker| is_pinned(&worker.id))) {
                let has_heir = alive.iter().filter(serves).any(|worker| !is_pinned(&worker.id));
                let gone = see_why(Code::OccupantGone, "whoever was to work on it has gone");
                return Err(if has_heir { replaced() } else { gone });
            } else if state == State::Archived {
                return Err(see_why(Code::WaitStalled, "it is archived, so nobody is given it"));
            } else if unclaimed_since.1.elapsed() >= patience.0 {
                return Err(see_why(Code::WaitStalled, &format!("nobody has claimed it in {patience}")));
            }
            let _ = timeout(LOOK_FOR_WORKERS, changes.next()).await;
        }
    }
}
