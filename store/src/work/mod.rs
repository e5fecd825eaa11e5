//! The inbox as a work queue: the state machine, applied to stored messages.

mod claim;
#[cfg(test)]
mod tests;
mod workers;

pub use claim::{Claim, Claimant, Search};

use tailpost_config::{Agent, Config, Time};
use tailpost_protocol::envelope::RequestState;
use tailpost_protocol::work::{Act, Authority, HoldReason, Outcome, Run, RunStatus, State, Work};
use tailpost_protocol::{Code, Hint, Result, bug};

use crate::Tx;
use crate::aside::Kind;
use crate::db::Json;
use crate::inbox::Message;
use crate::request::{Answer, Responded};

pub use workers::PassedOver;

impl Tx<'_> {
    /// Consumes a message with no outcome. Gives `false` if it was already done.
    pub fn ack(
        &mut self,
        config: &Config,
        message: &Message,
        token: Option<&str>,
        now: Time,
    ) -> Result<bool> {
        let request = self.incoming(message);
        let is_set_aside =
            message.set_aside().is_some() || request.as_ref().is_err_and(|error| error.is_isolated());
        if is_set_aside {
            return self.ack_set_aside(message, now);
        }
        if request?.is_some_and(|request| !request.progress.has_ended()) {
            let id = message.id();
            return Err(Code::WrongState
                .because(format!("{id} is a tracked request, and its asker is waiting for a result"))
                .hint(Hint::Respond(id.clone())));
        }
        self.step(config, message, now, |work, state, _| work.handle_finish(state, token, None, now))?;
        Ok(message.state != State::Done)
    }

    /// No rule can be applied to what cannot be read, so this only ends it.
    fn ack_set_aside(&mut self, message: &Message, now: Time) -> Result<bool> {
        let why = tailpost_protocol::Cause::Row
            .because(message.set_aside().unwrap_or("its request cannot be read"));
        self.put_aside(Kind::Message, message.seq, &why, now)?;
        self.dismiss_all(message.id())?;
        self.run("UPDATE work SET token = NULL, resource = NULL WHERE seq = ?1", [message.seq])?;
        let message = self.message_at(message.seq)?;
        let is_open = message.state.is_pending() || message.state == State::Archived;
        if is_open {
            self.move_to(&message, State::Done, now)?;
        }
        Ok(is_open)
    }

    /// Gives a message its outcome. A request's final response is part of the same transaction.
    pub(crate) fn finish(
        &mut self,
        config: &Config,
        message: &Message,
        by: &Authority,
        answer: &Answer,
        now: Time,
    ) -> Result<Option<Responded>> {
        let outcome = Outcome {
            state: answer.state,
            text: answer.text.clone(),
            links: answer.links.clone(),
            files: answer.kept.clone(),
            at: now,
        };
        let is_request = message.envelope.request.is_some();
        let end = |work: &mut Work, state: State, _: &Agent| match by {
            // A request that was acked after its timeout still takes a late result.
            Authority::Token(_) if is_request && state == State::Done && work.outcome.is_none() => {
                work.outcome = Some(outcome.clone());
                Ok(state)
            }
            Authority::Token(token) => {
                work.handle_finish(state, token.as_deref(), Some(outcome.clone()), now)
            }
            Authority::Person => work.handle_resolve(state, Some(outcome.clone()), now),
        };
        // Tried first, so that a stale token sends nothing.
        end(&mut message.work.clone().unwrap_or_default(), message.state, &Agent::default())
            .map_err(|error| about(message, &error))?;
        let responded = is_request.then(|| self.answer(config, message, answer, now)).transpose()?;
        self.step(config, message, now, end)?;
        Ok(responded)
    }

    /// Records what is said of a message: progress on a request, or an outcome. Gives a request's response.
    pub fn say(
        &mut self,
        config: &Config,
        message: &Message,
        by: &Authority,
        answer: &Answer,
        now: Time,
    ) -> Result<Option<Responded>> {
        if answer.state.is_final() {
            return self.finish(config, message, by, answer, now);
        }
        if let Authority::Token(Some(token)) = by
            && !message.work.as_ref().is_some_and(|work| work.holds(token))
        {
            return Err(about(message, &tailpost_protocol::work::stale()));
        }
        self.answer(config, message, answer, now).map(Some)
    }

    pub fn act(
        &mut self,
        config: &Config,
        message: &Message,
        token: &str,
        act: Act,
        now: Time,
    ) -> Result<Message> {
        if let Act::Handoff(handoff, _) = &act {
            tailpost_protocol::json::check(&serde_json::to_string(&handoff.notes).map_err(bug)?)
                .map_err(|why| Code::Usage.because(format!("the notes cannot be kept: {why}")))?;
        }
        self.step(config, message, now, |work, state, agent| work.handle_act(state, token, act, agent, now))
    }

    pub(crate) fn requeue(&mut self, config: &Config, message: &Message, now: Time) -> Result<Message> {
        self.step(config, message, now, |work, state, _| work.handle_resolve(state, None, now))
    }

    /// A person's decision that one message is to be done again. For a request it outweighs the deadline.
    pub fn run_again(&mut self, config: &Config, message: &Message, now: Time) -> Result<Message> {
        let request = self.incoming(message)?;
        self.step(config, message, now, |work, state, _| {
            let state = work.handle_resolve(state, None, now)?;
            if request.as_ref().is_some_and(|request| request.progress.state.is_final()) {
                return Err(Code::WrongState.because("it already has its result"));
            }
            work.outlasts_deadline = request.is_some();
            Ok(state)
        })
    }

    /// Takes back a claim whose run never began, through no fault of the message.
    pub fn unclaim(&mut self, config: &Config, message: &Message, token: &str, now: Time) -> Result<Message> {
        self.step(config, message, now, |work, state, _| Ok(work.handle_unclaim(state, token)))
    }

    /// Holds work that was started with no claim here, so that nobody is given it again. It tells nobody.
    pub(crate) fn hold_started(&mut self, message: &Message, why: &str, now: Time) -> Result<()> {
        let mut work = message.work.clone().unwrap_or_default();
        let state = work.put_on_hold(HoldReason::OutcomeUnknown, why.into(), now);
        self.save_work(message.seq, &work, state)?;
        self.move_to(message, state, now).map(drop)
    }

    /// Holds work after a restore. It tells nobody, since a notice would be more work.
    pub(crate) fn hold_restored(&mut self, seq: i64, now: Time) -> Result<()> {
        let message = self.message_at(seq)?;
        message.require_whole()?;
        let before = message.work.clone().unwrap_or_default();
        let mut work = before.clone();
        let state = work.handle_restore(message.state, now);
        if work == before {
            return Ok(());
        }
        self.save_work(seq, &work, state)?;
        self.move_to(&message, state, now)
    }

    /// Records how a run stands. Its start, and nothing sooner, makes a request `running`.
    pub fn record_run(
        &mut self,
        config: &Config,
        message: &Message,
        token: &str,
        run: Run,
        now: Time,
    ) -> Result<Message> {
        if run.status == RunStatus::Running
            && self.incoming(message)?.is_some_and(|r| !r.progress.has_ended() && now < r.deadline)
        {
            self.answer(
                config,
                message,
                &Answer::new(RequestState::Running, "A worker has started on it."),
                now,
            )?;
        }
        self.step(config, message, now, |work, state, agent| {
            Ok(work.handle_run(state, token, run, agent, now))
        })
    }

    /// Lapses the first leases that have run out, and readies the retries that are due.
    pub(crate) fn advance_work(&mut self, config: &Config, most: u32, now: Time) -> Result<()> {
        let sql = "SELECT seq FROM work WHERE due_at <= ?1 ORDER BY due_at LIMIT ?2";
        for seq in self.all(sql, (now.millis(), most), |row| row.get(0))? {
            self.advance((Kind::Message, seq), now, |tx| {
                tx.step(config, &tx.message_at(seq)?, now, |work, state, agent| {
                    Ok(work.handle_tick(state, agent, now))
                })
            })?;
        }
        Ok(())
    }

    /// Applies one transition, and gives the message as it then is.
    fn step(
        &mut self,
        config: &Config,
        message: &Message,
        now: Time,
        transition: impl FnOnce(&mut Work, State, &Agent) -> Result<State>,
    ) -> Result<Message> {
        message.require_whole()?;
        if !State::LISTED.contains(&message.state) {
            return Err(Code::WrongState.because(format!(
                "{} is a {}, which is not work",
                message.id(),
                message.state
            )));
        }
        let (agent, before) =
            (config.agent(message.to.agent.as_ref()), message.work.clone().unwrap_or_default());
        let mut work = before.clone();
        let state = transition(&mut work, message.state, &agent).map_err(|error| about(message, &error))?;
        if work != before {
            self.save_work(message.seq, &work, state)?;
        }
        if state != message.state {
            self.move_to(message, state, now)?;
        }
        if state == State::Ready {
            self.note_return(message)?;
        }
        if message.stuck.is_some() {
            self.run("DELETE FROM set_aside WHERE id = ?1 AND kind = 'message'", [message.id()])?;
        }
        // A notice that fails must not breed another.
        if let Some(whom) = agent.escalate_to.as_ref().filter(|_| !message.is_notice())
            && let Some(trouble) = new_trouble(&before, &work)
        {
            let id = message.id();
            let text = format!("Message {id} for @{} {trouble}. See `tailpost why {id}`.", message.agent());
            self.give_notice(config, Some(whom.to_string()), id, text, now)?;
        }
        self.message_at(message.seq)
    }

    fn save_work(&mut self, seq: i64, work: &Work, state: State) -> Result<()> {
        let (resource, attempt) = (work.resource(state), work.attempt());
        let marker = attempt.and_then(|attempt| attempt.handoff.as_ref()?.marker.as_deref());
        if let Some(key) = resource {
            self.check_resource(key, seq)?;
        }
        let sql = "SELECT m.id FROM work w JOIN messages m USING (seq) WHERE w.marker = ?1 AND seq != ?2";
        if let Some(other) = marker
            .map(|marker| self.one(sql, (marker, seq), |row| row.get::<String>(0)))
            .transpose()?
            .flatten()
        {
            return Err(Code::Conflict.because(format!("the handoff of {other} has that marker")));
        }
        let worker = attempt
            .and_then(|attempt| attempt.run.as_ref())
            .filter(|run| run.ended_at.is_none())
            .map(|run| &run.worker);
        self.effects.requests = true;
        self.run(
            "INSERT INTO work VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
            ON CONFLICT (seq) DO UPDATE SET token = ?2, due_at = ?3, resource = ?4, marker = ?5, worker = ?6, record = ?7",
            (seq, &work.token, work.due_at.map(Time::millis), resource, marker, worker, Json(work)),
        )
        .map(drop)
    }
}

fn about(message: &Message, error: &tailpost_protocol::Error) -> tailpost_protocol::Error {
    error.clone().reworded(format!("{}: {error}", message.id()))
}

/// A hold or a failure that a transition has just brought.
fn new_trouble(before: &Work, after: &Work) -> Option<String> {
    match (&after.hold, &after.outcome) {
        (Some(hold), _) if before.hold.is_none() => Some(format!("is held: {}", hold.reason)),
        (_, Some(outcome)) if before.outcome.is_none() && outcome.state == RequestState::Failed => {
            Some("has failed".into())
        }
        _ => None,
    }
}
