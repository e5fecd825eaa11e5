//! The inbox as a work queue: the state machine, applied to stored messages.

mod claim;
mod machine;
mod model;
#[cfg(test)]
mod tests;
mod workers;

pub use claim::{Claim, Claimant, Search};
pub use machine::{Act, Work};
pub use model::{Attempt, Ending, Handoff, HandoffState, Hold, HoldReason, Outcome, Run, RunStatus};
use rusqlite::params;
use tailpost_config::{Agent, Config, Time};
pub use workers::{Bar, PassedOver, Worker};

use crate::aside::Kind;
use crate::inbox::{Message, State};
use crate::request::{Answer, RequestState, Responded};
use crate::store::{Json, Row};
use crate::{Code, Db, Result, Tx};

/// Whose word ends a piece of work.
#[derive(Clone, Copy, Debug)]
pub enum Authority<'a> {
    /// The holder of this token, or with `None` anyone, as long as it is not claimed.
    Token(Option<&'a str>),
    Person,
}

impl Work {
    /// Reads three columns, starting at `first`.
    pub(crate) fn read(row: &Row<'_>, first: usize) -> Result<Option<Self>> {
        let Some(work) = row.json::<Option<Self>>(first)? else { return Ok(None) };
        Ok(Some(Self { token: row.get(first + 1)?, due_at: row.maybe_time(first + 2)?, ..work }))
    }

    /// With its paths in the message's present folder, since a home may be moved or restored elsewhere.
    pub(crate) fn in_folder(mut self, folder: &std::path::Path) -> Self {
        let outputs = self.attempts.iter_mut().flat_map(|it| &mut it.run).flat_map(|run| &mut run.artifacts);
        for path in outputs.chain(self.outcome.iter_mut().flat_map(|outcome| &mut outcome.files)) {
            // Each is in a run's or a result's folder, directly below the message's.
            let inner = path.ancestors().nth(2).and_then(|old| path.strip_prefix(old).ok());
            *path = folder.join(inner.unwrap_or(path));
        }
        self
    }
}

impl Db<'_> {
    /// When a lease next lapses, or a retry is due.
    pub fn next_work_due(&self) -> Result<Option<Time>> {
        self.one("SELECT due_at FROM work WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1", [], |row| {
            row.time(0)
        })
    }
}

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
                .hint(format!("answer it with `tailpost request respond {id} TEXT`")));
        }
        self.step(config, message, now, |work, state, _| work.handle_finish(state, token, None, now))?;
        Ok(message.state != State::Done)
    }

    /// No rule can be applied to what cannot be read, so this only ends it.
    fn ack_set_aside(&mut self, message: &Message, now: Time) -> Result<bool> {
        let why = crate::Cause::Row.because(message.set_aside().unwrap_or("its request cannot be read"));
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
    pub fn finish(
        &mut self,
        config: &Config,
        message: &Message,
        by: Authority<'_>,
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
            Authority::Token(token) => work.handle_finish(state, token, Some(outcome.clone()), now),
            Authority::Person => work.handle_resolve(state, Some(outcome.clone()), now),
        };
        // Tried first, so that a stale token sends nothing.
        end(&mut message.work.clone().unwrap_or_default(), message.state, &Agent::default())
            .map_err(|error| about(message, &error))?;
        let responded = is_request.then(|| self.answer(config, message, answer, now)).transpose()?;
        self.step(config, message, now, end)?;
        Ok(responded)
    }

    /// Answers a tracked request. A final answer is also its outcome.
    pub fn respond(
        &mut self,
        config: &Config,
        message: &Message,
        token: Option<&str>,
        answer: &Answer,
        now: Time,
    ) -> Result<Responded> {
        if answer.state.is_final()
            && message.envelope.request.is_some()
            && let Some(responded) = self.finish(config, message, Authority::Token(token), answer, now)?
        {
            return Ok(responded);
        }
        if token.is_some_and(|token| !message.work.as_ref().is_some_and(|work| work.holds(token))) {
            return Err(about(message, &machine::stale()));
        }
        self.answer(config, message, answer, now)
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
            crate::json::check(&serde_json::to_string(&handoff.notes)?)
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

    /// Lapses the leases that have run out, and readies the retries that are due.
    pub fn tick_work(&mut self, config: &Config, now: Time) -> Result<()> {
        for seq in self.all("SELECT seq FROM work WHERE due_at <= ?1", [now.millis()], |row| row.get(0))? {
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
            params![seq, work.token, work.due_at.map(Time::millis), resource, marker, worker, Json(work)],
        )
        .map(drop)
    }
}

fn about(message: &Message, error: &crate::Error) -> crate::Error {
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
