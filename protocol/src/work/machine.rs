//! A message as work: claims, leases, holds and outcomes. Pure; the time is an argument.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::{Agent, OnLeaseExpiry, Period, Time};

use super::State;
use super::model::{Attempt, Ending, Handoff, HandoffState, Hold, HoldReason, Outcome, Run, RunStatus};
use crate::{Code, Error, Hint, Result};

/// Everything that has been done about one message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Work {
    /// Oldest first.
    pub attempts: Vec<Attempt>,
    pub hold: Option<Hold>,
    pub outcome: Option<Outcome>,
    /// It is not handed out before this.
    pub retry_at: Option<Time>,
    /// Attempts that have counted towards `max_attempts` since a person last requeued it.
    pub failures: u32,
    /// It is a request that a person has requeued, so it is handed out even when it is overdue.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub outlasts_deadline: bool,
    /// The one token that may act. It outlives its lease, until a new claim or a person's decision.
    #[serde(skip)]
    pub token: Option<String>,
    /// To the millisecond, which the JSON form is not.
    #[serde(skip)]
    pub due_at: Option<Time>,
}

/// Something that a claim's holder does.
#[derive(Clone, Debug)]
pub enum Act {
    /// Renews the lease, for a new length if one is given.
    Heartbeat(Option<Duration>),
    Release,
    Retry(String),
    /// `dispatched` carries the new owner's token.
    Handoff(Box<Handoff>, String),
}

pub fn stale() -> Error {
    Code::StaleToken
        .because("that token does not hold the claim: it was released, reclaimed, handed off or resolved")
}

fn wrong(why: impl std::fmt::Display) -> Error {
    Code::WrongState.because(why)
}

impl Work {
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempts.last()
    }

    pub fn holds(&self, token: &str) -> bool {
        self.token.as_deref() == Some(token)
    }

    /// The resource that this keeps from other claims, while its work is or may be under way.
    pub fn resource(&self, state: State) -> Option<&str> {
        let may_be_running = state == State::Claimed
            || self.hold.as_ref().is_some_and(|h| h.reason == HoldReason::OutcomeUnknown);
        self.attempt()?.resource_key.as_deref().filter(|_| may_be_running)
    }

    pub fn handle_claim(
        &mut self,
        state: State,
        token: String,
        attempt: Attempt,
        now: Time,
    ) -> Result<State> {
        if state != State::Ready {
            return Err(Code::NothingToClaim.because(format!("it is {state}")));
        }
        self.attempts.push(Attempt { number: self.attempts.len() + 1, ..attempt });
        self.token = Some(token);
        Ok(self.renew(now))
    }

    /// Forgets the attempt that `token` holds, as if it had never been made.
    pub fn handle_unclaim(&mut self, state: State, token: &str) -> State {
        if !self.holds(token) || state == State::Done {
            return state;
        }
        self.attempts.pop();
        self.token = None;
        self.settle(State::Ready, None, None)
    }

    pub fn handle_act(
        &mut self,
        state: State,
        token: &str,
        act: Act,
        agent: &Agent,
        now: Time,
    ) -> Result<State> {
        if !self.holds(token) {
            return Err(stale());
        }
        let (Some(attempt), false) = (self.attempts.last_mut(), state == State::Done) else {
            return Err(wrong("it is already done"));
        };
        let in_doubt =
            attempt.handoff.as_ref().is_some_and(|handoff| handoff.state == HandoffState::DispatchUncertain);
        match act {
            Act::Handoff(handoff, owner_token) => self.hand_off(*handoff, owner_token, now),
            _ if in_doubt => {
                Err(wrong("its dispatch is uncertain, so an owner may be at work").hint(Hint::SettleDispatch))
            }
            Act::Heartbeat(lease) => {
                attempt.lease = lease.map_or(attempt.lease, Period);
                Ok(self.renew(now))
            }
            Act::Release => {
                self.end_attempt(Ending::Released, None, now);
                self.token = None;
                Ok(self.settle(State::Ready, None, None))
            }
            Act::Retry(error) => {
                self.end_attempt(Ending::Failed, Some(&error), now);
                self.token = None;
                Ok(match self.count_failure(agent, now) {
                    Some(retry_at) => self.settle(State::Ready, None, Some(retry_at)),
                    None => self.put_on_hold(HoldReason::AttemptsExhausted, error, now),
                })
            }
        }
    }

    /// `ack`, `complete`, `fail` and a final response. While it is claimed, they need the token.
    pub fn handle_finish(
        &mut self,
        state: State,
        token: Option<&str>,
        outcome: Option<Outcome>,
        now: Time,
    ) -> Result<State> {
        match token {
            Some(token) if !self.holds(token) => return Err(stale()),
            None if state == State::Claimed => {
                return Err(Code::TokenRequired.because("it is claimed").hint(Hint::GiveToken));
            }
            _ => {}
        }
        if state == State::Done {
            let same =
                outcome.is_none_or(|new| self.outcome.as_ref().is_some_and(|old| old.says_the_same(&new)));
            return if same {
                Ok(state)
            } else {
                Err(Code::Conflict.because("it is already done, with another result"))
            };
        }
        if token.is_some() {
            self.end_attempt(Ending::Finished, None, now);
        } else {
            self.token = None;
        }
        self.outcome = outcome;
        Ok(self.settle(State::Done, None, None))
    }

    /// A person's decision, which ends any token. `None` requeues it.
    pub fn handle_resolve(&mut self, state: State, outcome: Option<Outcome>, now: Time) -> Result<State> {
        if !state.is_pending() {
            return Err(wrong(format!("it is {state}, so there is nothing to resolve")));
        }
        if state == State::Claimed {
            self.end_attempt(Ending::Resolved, None, now);
        }
        (self.token, self.failures, self.outcome) = (None, 0, outcome);
        Ok(self.settle(if self.outcome.is_some() { State::Done } else { State::Ready }, None, None))
    }

    /// The clock has moved, by any amount and either way.
    pub fn handle_tick(&mut self, state: State, agent: &Agent, now: Time) -> State {
        match state {
            _ if self.due_at.is_none_or(|at| now < at) => state,
            State::Claimed => self.handle_lapse(state, "the lease lapsed", agent, now),
            _ => self.settle(State::Ready, None, None),
        }
    }

    /// The claim's holder has gone quiet or died, so the work may or may not have been done.
    pub fn handle_lapse(&mut self, state: State, why: &str, agent: &Agent, now: Time) -> State {
        let handed = self.attempt().and_then(|attempt| Some(attempt.handoff.as_ref()?.state));
        if state != State::Claimed || handed == Some(HandoffState::Dispatched) {
            return state;
        }
        self.end_attempt(Ending::Lapsed, Some(why), now);
        if agent.on_lease_expiry == OnLeaseExpiry::Hold || handed.is_some() {
            return self.put_on_hold(HoldReason::OutcomeUnknown, why.into(), now);
        }
        match self.count_failure(agent, now) {
            Some(_) => self.settle(State::Ready, None, None),
            None => self.put_on_hold(HoldReason::AttemptsExhausted, why.into(), now),
        }
    }

    /// The store has gone back, so whatever could have been handed out since may have been.
    pub fn handle_restore(&mut self, state: State, now: Time) -> State {
        let why = || super::model::WHY_HELD.to_owned();
        match state {
            State::Ready => self.put_on_hold(HoldReason::Restored, why(), now),
            State::Held if self.due_at.is_some() => self.put_on_hold(HoldReason::Restored, why(), now),
            // This had certainly begun, so it needs a decision of its own, whatever `on_lease_expiry` says.
            _ => self.handle_lapse(
                state,
                &why(),
                &Agent { on_lease_expiry: OnLeaseExpiry::Hold, ..Agent::default() },
                now,
            ),
        }
    }

    /// Records a worker's run. If it has ended without an outcome, and its claim still stands, that is a hold.
    pub fn handle_run(&mut self, state: State, token: &str, run: Run, agent: &Agent, now: Time) -> State {
        let (status, error) =
            (run.status, run.error.clone().unwrap_or_else(|| "it exited 0 and reported no outcome".into()));
        if let Some(own) =
            self.attempts.iter_mut().find_map(|attempt| attempt.run.as_mut().filter(|own| own.id == run.id))
        {
            *own = run;
        }
        let handed = self.attempt().is_some_and(|attempt| attempt.handoff.is_some());
        let reason = match status {
            _ if !self.holds(token) || state == State::Done => return state,
            RunStatus::Starting | RunStatus::Running => return state,
            _ if handed => HoldReason::OutcomeUnknown,
            RunStatus::Interrupted => HoldReason::OutcomeUnknown,
            RunStatus::Succeeded => HoldReason::RunExitOnly,
            RunStatus::NotStarted | RunStatus::Failed | RunStatus::TimedOut => HoldReason::DeliveryFailed,
        };
        self.end_attempt(Ending::Held, Some(&error), now);
        if status != RunStatus::NotStarted {
            return self.put_on_hold(reason, error, now);
        }
        self.token = None;
        match self.count_failure(agent, now) {
            Some(retry_at) => self.settle(State::Held, Some(Hold { reason, error, at: now }), Some(retry_at)),
            None => self.put_on_hold(HoldReason::AttemptsExhausted, error, now),
        }
    }

    fn hand_off(&mut self, new: Handoff, owner_token: String, now: Time) -> Result<State> {
        let Some(attempt) = self.attempts.last_mut() else { return Err(stale()) };
        let handoff = new.following(attempt.handoff.as_ref())?;
        let state = attempt.handoff.insert(handoff).state;
        if state == HandoffState::DispatchUncertain {
            return Ok(self.put_on_hold(
                HoldReason::OutcomeUnknown,
                "the dispatch may or may not have reached its owner".into(),
                now,
            ));
        }
        if state == HandoffState::Dispatched {
            self.token = Some(owner_token);
        }
        Ok(self.renew(now))
    }

    /// Also revives a lapsed claim: its holder has just shown that it is alive.
    fn renew(&mut self, now: Time) -> State {
        let until = self.attempts.last_mut().and_then(|attempt| {
            let has_owner =
                attempt.handoff.as_ref().is_some_and(|handoff| handoff.state == HandoffState::Dispatched);
            (attempt.ending, attempt.ended_at, attempt.error) = (None, None, None);
            attempt.lease_until = (!has_owner).then(|| now + attempt.lease.0);
            attempt.lease_until
        });
        self.settle(State::Claimed, None, None);
        self.due_at = until;
        State::Claimed
    }

    fn end_attempt(&mut self, ending: Ending, error: Option<&str>, now: Time) {
        if let Some(attempt) = self.attempts.last_mut() {
            (attempt.ending, attempt.ended_at, attempt.error) =
                (Some(ending), Some(now), error.map(Into::into));
        }
    }

    /// Counts the present attempt, once. Gives when the next may start, unless that was the last.
    fn count_failure(&mut self, agent: &Agent, now: Time) -> Option<Time> {
        if self.attempts.last_mut().is_some_and(|attempt| !std::mem::replace(&mut attempt.counted, true)) {
            self.failures += 1;
        }
        let wait = agent.retry_backoff.0.saturating_mul(2u32.pow(self.failures.clamp(1, 16) - 1));
        (self.failures < agent.max_attempts.get()).then(|| now + wait)
    }

    pub fn put_on_hold(&mut self, reason: HoldReason, error: String, now: Time) -> State {
        self.settle(State::Held, Some(Hold { reason, error, at: now }), None)
    }

    fn settle(&mut self, state: State, hold: Option<Hold>, retry_at: Option<Time>) -> State {
        (self.hold, self.retry_at, self.due_at) = (hold, retry_at, retry_at);
        state
    }
}

impl Work {
    /// With its paths in the message's present folder, since a home may be moved or restored elsewhere.
    pub fn in_folder(mut self, folder: &std::path::Path) -> Self {
        let outputs = self.attempts.iter_mut().flat_map(|it| &mut it.run).flat_map(|run| &mut run.artifacts);
        for path in outputs.chain(self.outcome.iter_mut().flat_map(|outcome| &mut outcome.files)) {
            // Each is in a run's or a result's folder, directly below the message's.
            let inner = path.ancestors().nth(2).and_then(|old| path.strip_prefix(old).ok());
            *path = folder.join(inner.unwrap_or(path));
        }
        self
    }
}
