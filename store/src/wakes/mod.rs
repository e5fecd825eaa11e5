//! The duty to run an agent's adapter: the wake machine, applied to stored wakes.

mod bridges;
mod grants;

use tailpost_config::{Adapter, Config, Time};
use tailpost_protocol::deadline::Due;
use tailpost_protocol::wake::{Wake, WakeDuty, WakeFacts, WakeOutcome, WakeTurn, rate_key};
use tailpost_protocol::work::State;
use tailpost_protocol::{Code, Result};

use crate::aside::Kind;
use crate::db::{Json, Row};
use crate::history::Occurrence;
use crate::inbox::{Message, read_wake};
use crate::{Db, Tx};

/// A wake that waits for its time.
#[derive(Clone, Debug)]
pub struct Owed {
    pub seq: i64,
    pub agent: String,
    pub due_at: Time,
}

impl Db<'_> {
    /// The earliest wakes that are owed, but for those of the agents in `busy`, and those that a session
    /// of a `monitored` agent takes itself. A retry does not wait for a clock that has since been put back.
    pub fn owed_wakes(&self, busy: &[&str], monitored: &[&str], limit: u32, now: Time) -> Result<Vec<Owed>> {
        let of = |state| {
            format!(
                "SELECT * FROM (SELECT seq, agent, iif(state = 'retry' AND at > ?4, ?5, due_at) AS due FROM wakes WHERE state = '{state}'
                AND agent NOT IN (SELECT value FROM json_each(?1))
                AND NOT (adapter = 'claude' AND agent IN (SELECT value FROM json_each(?3))) ORDER BY due_at, seq LIMIT ?2)"
            )
        };
        let sql = format!(
            "{} ORDER BY due, seq LIMIT ?2",
            ["due", "retry", "deferred"].map(of).join(" UNION ALL ")
        );
        let params = (Json(busy), limit, Json(monitored), now.millis(), Due::Now);
        self.first_wanted(&sql, params, usize::MAX, |row| {
            let (seq, agent) = (row.get(0)?, row.get(1)?);
            Ok(row.due(2)?.time().map(|due_at| Owed { seq, agent, due_at }))
        })
    }

    fn wake_duty(&self, seq: i64) -> Result<Option<WakeDuty>> {
        let sql = "SELECT tries_left, by_hand, due_at, waits_out_quiet, state, adapter, attempts, at, error, receipt
                   FROM wakes WHERE seq = ?1";
        let read = |row: Row<'_>| {
            let Some(wake) = read_wake(&row, 4)? else { return Ok(None) };
            Ok(Some(WakeDuty {
                wake,
                tries_left: row.get(0)?,
                by_hand: row.get(1)?,
                due: row.due(2)?,
                waits_out_quiet: row.get(3)?,
            }))
        };
        Ok(self.one(sql, [seq], read)?.flatten())
    }

    /// When the rate limit lets a message's sender wake its agent.
    fn grant_due_for(&self, config: &Config, message: &Message) -> Result<Due> {
        let per_hour = config.wake_rate_for(message.sender.source(), message.to.agent.as_ref());
        self.grant_due(&rate_key(&message.sender, &message.envelope), message.agent(), per_hour)
    }
}

impl Tx<'_> {
    pub(crate) fn owe_wake(
        &mut self,
        seq: i64,
        agent: &str,
        adapter: &Adapter,
        tries: u32,
        now: Time,
    ) -> Result<()> {
        self.effects.wakes = true;
        self.run(
            "INSERT INTO wakes (seq, agent, state, adapter, tries_left, due_at, at) VALUES (?1, ?2, 'due', ?3, ?4, ?6, ?5)
            ON CONFLICT DO UPDATE SET state = 'due', adapter = ?3, tries_left = ?4, due_at = ?6, at = ?5",
            (seq, agent, adapter.kind(), tries, now.millis(), Due::Now),
        )
        .map(drop)
    }

    /// Asks for one more run of the adapter, whatever the policy and the last run said.
    pub fn wake_again(&mut self, config: &Config, message: &Message, now: Time) -> Result<()> {
        message.require_whole()?;
        let id = message.id();
        if self.is_finished_request(message)? {
            return Err(Code::WrongState
                .because(format!("{id} is a request that is finished, so a wake could only repeat its work"))
                .owner_hint(format!(
                    "see `tailpost request status {id}`; to have it done again, send a new one"
                )));
        }
        if message.state == State::Response {
            return Err(Code::WrongState.because(format!("{id} is a response, which wakes nobody")));
        }
        let Some(adapter) = config.adapter_for_kind(message.to.agent.as_ref(), message.envelope.kind())
        else {
            let (whom, flag) = match &message.to.agent {
                Some(agent) => (format!("the agent '{agent}'"), format!("--agent {agent} ")),
                None => ("mail that names no agent".into(), String::new()),
            };
            return Err(Code::WakeFailed
                .because(format!("there is no wake adapter for {whom}"))
                .owner_hint(format!("set one with `tailpost wake-config {flag}--exec PROGRAM --apply`")));
        };
        self.owe_wake(message.seq, message.agent(), adapter, 1, now)?;
        self.run("UPDATE wakes SET by_hand = 1 WHERE seq = ?1", [message.seq]).map(drop)
    }

    fn is_finished_request(&self, message: &Message) -> Result<bool> {
        let request = self.incoming(message)?;
        Ok(request.is_some_and(|request| request.progress.state.is_final() || message.state == State::Done))
    }

    /// Records that an attempt is about to start. Gives `None` if none should.
    pub fn start_wake(&mut self, config: &Config, seq: i64, now: Time) -> Result<Option<(Message, Adapter)>> {
        Ok(self.advance((Kind::Message, seq), now, |tx| tx.take_turn(config, seq, now))?.flatten())
    }

    fn take_turn(&mut self, config: &Config, seq: i64, now: Time) -> Result<Option<(Message, Adapter)>> {
        let Some(mut duty) = self.wake_duty(seq)?.filter(WakeDuty::is_owed) else { return Ok(None) };
        let message = self.message_at(seq)?;
        message.require_whole()?;
        let facts = WakeFacts {
            state: message.state,
            sender: &message.sender,
            agent: message.to.agent.as_ref(),
            kind: message.envelope.kind(),
            is_out_of_time: message.is_out_of_time(now),
            is_finished_request: duty.by_hand && self.is_finished_request(&message)?,
            next_grant: self.grant_due_for(config, &message)?,
        };
        let adapter = match duty.handle_turn(config, &facts, now) {
            WakeTurn::Withheld => return self.report_wake(&message, &duty, now).map(|()| None),
            WakeTurn::StillDeferred => return self.save_wake(seq, &duty).map(|()| None),
            WakeTurn::CatchUp(adapter) => {
                self.catch_up(config, &message, adapter, now)?;
                adapter
            }
            WakeTurn::Run(adapter) => adapter,
        };
        self.save_wake(seq, &duty)?;
        Ok(Some((self.message_at(seq)?, adapter.clone())))
    }

    /// Puts a message's wake off until quiet hours and the rate limit allow it.
    pub(crate) fn defer_wake(&mut self, config: &Config, message: &Message, now: Time) -> Result<()> {
        let Some(mut duty) = self.wake_duty(message.seq)? else { return Ok(()) };
        duty.handle_deferral(config, self.grant_due_for(config, message)?, now);
        self.save_wake(message.seq, &duty)
    }

    /// Grants a deferred wake, and lets it stand for all of its agent's that have its adapter.
    fn catch_up(&mut self, config: &Config, message: &Message, adapter: &Adapter, now: Time) -> Result<()> {
        self.grant_wake(&rate_key(&message.sender, &message.envelope), message.agent(), now)?;
        self.note(message.id(), Occurrence::Wake, "catch_up: the rules now allow it", now)?;
        let why = format!("one catch-up wake, for {}, stands for it", message.id());
        let sql = "SELECT seq FROM wakes WHERE state = 'deferred' AND agent = ?1 AND seq != ?2";
        for seq in self.all(sql, (message.agent(), message.seq), |row| row.get(0))? {
            // One that cannot be read is set aside at its own turn.
            let (Ok(other), Ok(Some(mut duty))) = (self.message_at(seq), self.wake_duty(seq)) else {
                continue;
            };
            if config.adapter_for_kind(other.to.agent.as_ref(), other.envelope.kind()) == Some(adapter) {
                duty.handle_skip(&why, now);
                self.report_wake(&other, &duty, now)?;
            }
        }
        Ok(())
    }

    /// The config has changed, so deferred wakes are judged again.
    pub fn review_deferred(&mut self) -> Result<()> {
        self.effects.wakes = true;
        self.run("UPDATE wakes SET due_at = ?1 WHERE state = 'deferred'", [Due::Now]).map(drop)
    }

    pub fn finish_wake(
        &mut self,
        config: &Config,
        message: &Message,
        outcome: &WakeOutcome,
        now: Time,
    ) -> Result<()> {
        // The message may have been pruned while its adapter ran.
        let Some(mut duty) = self.wake_duty(message.seq)? else { return Ok(()) };
        duty.handle_outcome(config, outcome, now);
        self.report_wake(message, &duty, now)
    }

    /// After a crash: whatever was under way may have run.
    pub fn recover_wakes(&mut self, now: Time) -> Result<()> {
        for seq in self.all("SELECT seq FROM wakes WHERE state = 'running'", [], |row| row.get(0))? {
            self.advance((Kind::Message, seq), now, |tx| {
                let Some(mut duty) = tx.wake_duty(seq)? else { return Ok(()) };
                duty.handle_crash(now);
                tx.report_wake(&tx.message_at(seq)?, &duty, now)
            })?;
        }
        Ok(())
    }

    /// Saves a wake, and puts its new state in the message's history.
    fn report_wake(&mut self, message: &Message, duty: &WakeDuty, now: Time) -> Result<()> {
        self.save_wake(message.seq, duty)?;
        self.effects.wakes = true;
        let Wake { state, error, .. } = &duty.wake;
        let detail = error.as_ref().map_or_else(|| state.to_string(), |error| format!("{state}: {error}"));
        self.note(message.id(), Occurrence::Wake, &detail, now)
    }

    fn save_wake(&mut self, seq: i64, duty: &WakeDuty) -> Result<()> {
        let Wake { state, adapter, attempts, at, error, receipt } = &duty.wake;
        self.run(
            "UPDATE wakes SET state = ?2, adapter = ?3, attempts = ?4, at = ?5, error = ?6, receipt = ?7,
                 tries_left = ?8, due_at = ?9, waits_out_quiet = ?10
             WHERE seq = ?1",
            (
                seq,
                <&str>::from(state),
                adapter,
                attempts,
                at.millis(),
                error,
                receipt,
                duty.tries_left,
                duty.due,
                duty.waits_out_quiet,
            ),
        )
        .map(drop)
    }
}
