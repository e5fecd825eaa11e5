//! The duty to run an agent's adapter, and the count behind the rate limit.

mod bridges;
mod report;

use std::time::Duration;

pub use report::{WakeReport, nearest_agent};
use rusqlite::params;
use serde::Serialize;
use tailpost_config::wake::PeerCap;
use tailpost_config::{Adapter, Config, Time, WakeLevel, access};

use crate::aside::Kind;
use crate::history::Event;
use crate::inbox::{Message, State};
use crate::store::{Json, Row};
use crate::{Code, Db, Envelope, Result, Sender, Tx};

const RATE_WINDOW: Duration = Duration::from_hours(1);
/// The longest wait for a bridge whose program is away.
const LONGEST_WAIT: Duration = Duration::from_mins(1);

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum WakeState {
    /// Not yet tried.
    Due,
    /// Stored before the adapter starts.
    Running,
    /// It failed, and will be tried again.
    Retry,
    /// Held back by quiet hours or the rate limit, until `catch_up` may have it.
    Deferred,
    /// A bridge has a receipt for it, but has not yet seen it arrive.
    Enqueued,
    Delivered,
    Failed,
    /// It may or may not have run, so it is not run again.
    Uncertain,
    /// The message no longer needed it.
    Skipped,
    /// The store has been restored, so it may have run. It waits to be released.
    Held,
}

impl WakeState {
    /// Whether a person should look.
    pub fn is_trouble(self) -> bool {
        matches!(self, Self::Failed | Self::Uncertain)
    }

    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Due | Self::Running | Self::Retry)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Wake {
    pub state: WakeState,
    pub adapter: String,
    pub attempts: u32,
    pub at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
}

impl Wake {
    /// Reads six columns, starting at `first`.
    pub(crate) fn read(row: &Row<'_>, first: usize) -> Result<Option<Self>> {
        let Some(state) = row.maybe(first)? else { return Ok(None) };
        let (adapter, attempts) = (row.get(first + 1)?, row.get(first + 2)?);
        Ok(Some(Self {
            state,
            adapter,
            attempts,
            at: row.time(first + 3)?,
            error: row.get(first + 4)?,
            receipt: row.get(first + 5)?,
        }))
    }
}

/// How one run of an adapter ended. Its text is ours, never the adapter's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Delivered,
    /// `wait` is what the other end asked for.
    Failed {
        error: String,
        wait: Option<Duration>,
    },
    Uncertain(String),
    /// Certainly unsent. It is tried again for as long as the message waits.
    Later(String),
    /// With the receipt.
    Enqueued(String),
}

impl Outcome {
    pub fn failed(error: impl Into<String>) -> Self {
        Self::Failed { error: error.into(), wait: None }
    }
}

/// Whose wakes the rate limit counts together. A peer cannot earn more by changing `from_agent`.
pub(crate) fn rate_key(sender: &Sender, envelope: &Envelope) -> String {
    match (sender, &envelope.from_agent) {
        (Sender::Local, Some(agent)) => format!("{}/{agent}", sender.key()),
        _ => sender.key(),
    }
}

/// Whether the sender's or the agent's cap is below `now`. Either may have been lowered since the arrival.
fn is_capped(config: &Config, message: &Message) -> bool {
    let peer = message.sender.peer().map(|peer| PeerCap::of(config, peer).max);
    let agent = config.agent(message.to.agent.as_ref()).wake_max;
    peer.into_iter().chain(agent).any(|max| max < WakeLevel::Now)
}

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
                "SELECT * FROM (SELECT seq, agent, iif(state = 'retry' AND at > ?4, 0, due_at) AS due FROM wakes WHERE state = '{state}'
                AND agent NOT IN (SELECT value FROM json_each(?1))
                AND NOT (adapter = 'claude' AND agent IN (SELECT value FROM json_each(?3))) ORDER BY due_at, seq LIMIT ?2)"
            )
        };
        let sql = format!(
            "{} ORDER BY due, seq LIMIT ?2",
            ["due", "retry", "deferred"].map(of).join(" UNION ALL ")
        );
        self.all_readable(&sql, (Json(busy), limit, Json(monitored), now.millis()), |row| {
            Ok(Owed { seq: row.get(0)?, agent: row.get(1)?, due_at: row.time(2)? })
        })
    }

    /// When a sender may next wake an agent. `None` is never.
    pub fn next_wake_allowed(&self, sender: &str, agent: &str, per_hour: u32) -> Result<Option<Time>> {
        let oldest_counted = self.one(
            "SELECT at FROM wake_grants WHERE sender = ?1 AND agent = ?2
                AND n = (SELECT max(n) FROM wake_grants WHERE sender = ?1 AND agent = ?2) - ?3 + 1",
            (sender, agent, per_hour),
            |row| row.time(0),
        )?;
        Ok((per_hour > 0).then(|| oldest_counted.map_or(Time::from_millis(0), |at| at + RATE_WINDOW)))
    }
}

impl Tx<'_> {
    pub(crate) fn grant_wake(&mut self, sender: &str, agent: &str, now: Time) -> Result<()> {
        self.run(
            "INSERT INTO wake_grants SELECT ?1, ?2, coalesce(max(n), 0) + 1, ?3
            FROM wake_grants WHERE sender = ?1 AND agent = ?2",
            (sender, agent, now.millis()),
        )?;
        // Two out for each one in keeps the table to about an hour's worth.
        self.run(
            "DELETE FROM wake_grants WHERE sender = ?1 AND agent = ?2 AND at < ?3
                AND n <= (SELECT min(n) + 1 FROM wake_grants WHERE sender = ?1 AND agent = ?2)",
            (sender, agent, (now - RATE_WINDOW).millis()),
        )
        .map(drop)
    }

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
            "INSERT INTO wakes (seq, agent, state, adapter, tries_left, due_at, at) VALUES (?1, ?2, 'due', ?3, ?4, 0, ?5)
            ON CONFLICT DO UPDATE SET state = 'due', adapter = ?3, tries_left = ?4, due_at = 0, at = ?5",
            (seq, agent, adapter.kind(), tries, now.millis()),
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
                .hint(format!("see `tailpost request status {id}`; to have it done again, send a new one")));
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
                .hint(format!("set one with `tailpost wake-config {flag}--exec PROGRAM --apply`")));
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
        Ok(self.advance((Kind::Message, seq), now, |tx| tx.judge_wake(config, seq, now))?.flatten())
    }

    fn judge_wake(&mut self, config: &Config, seq: i64, now: Time) -> Result<Option<(Message, Adapter)>> {
        let sql = "SELECT by_hand FROM wakes WHERE seq = ?1 AND state IN ('due', 'retry', 'deferred')";
        let Some(by_hand) = self.one(sql, [seq], |row| row.get::<bool>(0))? else { return Ok(None) };
        let message = self.message_at(seq)?;
        message.require_whole()?;
        let is_deferred =
            message.wake_delivery.as_ref().is_some_and(|wake| wake.state == WakeState::Deferred);
        let is_refused = |peer| {
            access::admit(config, peer).and(access::accept(config, peer, message.to.agent.as_ref())).is_err()
        };
        let (state, why) = match config.adapter_for_kind(message.to.agent.as_ref(), message.envelope.kind()) {
            _ if message.state != State::Ready && !by_hand => {
                (WakeState::Skipped, format!("it was already {}", message.state))
            }
            _ if by_hand && self.is_finished_request(&message)? => {
                (WakeState::Skipped, "the request was finished".into())
            }
            _ if message.is_out_of_time(now) && !by_hand => {
                (WakeState::Skipped, "the request was overdue".into())
            }
            _ if !by_hand && message.sender.peer().is_some_and(is_refused) => {
                (WakeState::Skipped, "the access policy now refuses its sender".into())
            }
            _ if !by_hand && is_capped(config, &message) => {
                (WakeState::Skipped, "the wake rules no longer allow it".into())
            }
            _ if is_deferred && !config.wake_policy.catch_up => {
                (WakeState::Skipped, "catch_up has been switched off".into())
            }
            None => (WakeState::Failed, "the agent no longer has a wake adapter".into()),
            Some(_) if is_deferred && !self.catch_up(config, &message, now)? => return Ok(None),
            Some(_)
                if let Some(quiet) =
                    config.quiet_hours.as_ref().filter(|quiet| !by_hand && quiet.contains(now)) =>
            {
                // It was granted before they began, and has waited for a daemon or a retry.
                self.set_wake(&message, WakeState::Retry, Some("quiet hours"), quiet.over_at(now), now)?;
                return Ok(None);
            }
            Some(adapter) => {
                self.run(
                    "UPDATE wakes SET state = 'running', adapter = ?2, attempts = attempts + 1,
                        tries_left = tries_left - 1, at = ?3 WHERE seq = ?1",
                    (seq, adapter.kind(), now.millis()),
                )?;
                return Ok(Some((self.message_at(seq)?, adapter.clone())));
            }
        };
        self.set_wake(&message, state, Some(&why), now, now)?;
        Ok(None)
    }

    /// Owes a wake for when quiet hours and the rate limit will allow it. Gives `false` if that is now.
    pub(crate) fn defer_wake(&mut self, config: &Config, message: &Message, now: Time) -> Result<bool> {
        let key = rate_key(&message.sender, &message.envelope);
        let allowed = self.next_wake_allowed(
            &key,
            message.agent(),
            config.wake_rate_for(message.sender.source(), message.to.agent.as_ref()),
        )?;
        let allowed = allowed.map_or(now + RATE_WINDOW, |at| at.max(now));
        let at = config.quiet_hours.as_ref().map_or(allowed, |quiet| quiet.over_at(allowed));
        self.run(
            "UPDATE wakes SET state = 'deferred', due_at = ?2 WHERE seq = ?1",
            (message.seq, at.millis()),
        )?;
        Ok(at > now)
    }

    /// Whether a deferred wake may go now. If so, it stands for all of its agent's that have its adapter.
    fn catch_up(&mut self, config: &Config, message: &Message, now: Time) -> Result<bool> {
        if self.defer_wake(config, message, now)? {
            return Ok(false);
        }
        self.grant_wake(&rate_key(&message.sender, &message.envelope), message.agent(), now)?;
        self.note(message.id(), Event::Wake, "catch_up: the rules now allow it", now)?;
        let adapter = |it: &Message| config.adapter_for_kind(it.to.agent.as_ref(), it.envelope.kind());
        let why = format!("one catch-up wake, for {}, stands for it", message.id());
        let sql = "SELECT seq FROM wakes WHERE state = 'deferred' AND agent = ?1 AND seq != ?2";
        for seq in self.all(sql, (message.agent(), message.seq), |row| row.get(0))? {
            let Ok(other) = self.message_at(seq) else { continue };
            if adapter(&other) == adapter(message) {
                self.set_wake(&other, WakeState::Skipped, Some(&why), now, now)?;
            }
        }
        Ok(true)
    }

    /// The config has changed, so deferred wakes are judged again.
    pub fn review_deferred(&mut self) -> Result<()> {
        self.effects.wakes = true;
        self.run("UPDATE wakes SET due_at = 0 WHERE state = 'deferred'", []).map(drop)
    }

    pub fn finish_wake(
        &mut self,
        config: &Config,
        message: &Message,
        outcome: &Outcome,
        now: Time,
    ) -> Result<()> {
        let sql = "SELECT attempts, tries_left FROM wakes WHERE seq = ?1";
        let counts = self.one(sql, [message.seq], |row| Ok((row.get(0)?, row.count(1)?)))?;
        let (attempts, tries_left) = counts.unwrap_or_default();
        match outcome {
            Outcome::Delivered => self.set_wake(message, WakeState::Delivered, None, now, now),
            Outcome::Enqueued(receipt) => {
                self.run("UPDATE wakes SET receipt = ?2 WHERE seq = ?1", (message.seq, receipt))?;
                self.set_wake(message, WakeState::Enqueued, None, now, now)
            }
            Outcome::Later(why) => {
                self.run("UPDATE wakes SET tries_left = tries_left + 1 WHERE seq = ?1", [message.seq])?;
                self.set_wake(
                    message,
                    WakeState::Retry,
                    Some(why),
                    now + config.wake_backoff(attempts).min(LONGEST_WAIT),
                    now,
                )
            }
            Outcome::Uncertain(why) => self.set_wake(message, WakeState::Uncertain, Some(why), now, now),
            Outcome::Failed { error, .. } if tries_left == 0 => {
                self.set_wake(message, WakeState::Failed, Some(error), now, now)
            }
            Outcome::Failed { error, wait } => {
                let wait = config.wake_backoff(attempts).max(wait.unwrap_or_default()).min(RATE_WINDOW);
                self.set_wake(message, WakeState::Retry, Some(error), now + wait, now)
            }
        }
    }

    /// After a crash: whatever was under way may have run.
    pub fn recover_wakes(&mut self, now: Time) -> Result<()> {
        for seq in self.all("SELECT seq FROM wakes WHERE state = 'running'", [], |row| row.get(0))? {
            let why = "the daemon stopped while the adapter ran";
            self.advance((Kind::Message, seq), now, |tx| {
                tx.set_wake(&tx.message_at(seq)?, WakeState::Uncertain, Some(why), now, now)
            })?;
        }
        Ok(())
    }

    fn set_wake(
        &mut self,
        message: &Message,
        state: WakeState,
        error: Option<&str>,
        due_at: Time,
        now: Time,
    ) -> Result<()> {
        self.run(
            "UPDATE wakes SET state = ?2, error = ?3, due_at = ?4, at = ?5 WHERE seq = ?1",
            params![message.seq, <&str>::from(state), error, due_at.millis(), now.millis()],
        )?;
        self.effects.wakes = true;
        let detail = error.map_or_else(|| state.to_string(), |error| format!("{state}: {error}"));
        self.note(message.id(), Event::Wake, &detail, now)
    }
}
