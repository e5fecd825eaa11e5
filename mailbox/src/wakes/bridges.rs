//! What only the bridges need: wakes that wait to be sighted, and the cap on launches.

use std::time::Duration;

use tailpost_config::Time;

use super::WakeState;
use crate::inbox::Message;
use crate::{Db, Result, Tx};

/// How long a handed-over wake is looked for.
const SOUGHT_FOR: Duration = Duration::from_hours(24);
/// A session that has just been launched gets this long to start its monitor, before another is.
const STARTING_UP: Duration = Duration::from_secs(30);
const LAUNCHES: &str = "launch";

impl Db<'_> {
    /// The next bridge wake to look for, and when.
    pub fn next_unsighted(&self) -> Result<Option<(i64, Time)>> {
        let sql = "SELECT seq, due_at FROM wakes WHERE state IN ('enqueued', 'uncertain') AND due_at >= 0
            AND adapter IN ('codex', 'claude') ORDER BY due_at LIMIT 1";
        self.one(sql, [], |row| Ok((row.get(0)?, row.time(1)?)))
    }

    /// The next wake for an open session, and when. One that was waiting to launch need wait no longer.
    pub fn next_for_monitor(&self, agent: &str) -> Result<Option<(i64, Time)>> {
        let sql = "SELECT seq, iif(state = 'deferred' OR error = 'quiet hours', due_at, 0) AS at FROM wakes
            WHERE state IN ('due', 'retry', 'deferred') AND agent = ?1 AND adapter = 'claude' ORDER BY at, seq LIMIT 1";
        self.one(sql, [agent], |row| Ok((row.get(0)?, row.time(1)?)))
    }

    /// The messages of an agent's latest wakes, newest first.
    pub fn latest_wakes(&self, agent: &str, limit: u32) -> Result<Vec<Message>> {
        let seqs = self.all(
            "SELECT seq FROM wakes WHERE agent = ?1 ORDER BY seq DESC LIMIT ?2",
            (agent, limit),
            |row| row.get(0),
        )?;
        seqs.into_iter().map(|seq| self.message_at(seq)).collect()
    }
}

impl Tx<'_> {
    /// Records one look for a wake at its target. Looks grow rarer, and end after a day.
    pub fn looked_for_wake(&mut self, message: &Message, seen: bool, now: Time) -> Result<()> {
        let current = self.message_at(message.seq)?.wake_delivery;
        let Some(wake) =
            current.filter(|wake| matches!(wake.state, WakeState::Enqueued | WakeState::Uncertain))
        else {
            return Ok(());
        };
        if seen {
            return self.set_wake(message, WakeState::Delivered, None, now, now);
        }
        let age = now.since(wake.at);
        let next = if age < SOUGHT_FOR {
            (now + (age / 2).clamp(Duration::from_millis(200), Duration::from_mins(5))).millis()
        } else {
            -1
        };
        self.run("UPDATE wakes SET due_at = ?2 WHERE seq = ?1", (message.seq, next)).map(drop)
    }

    /// Counts a launch that is about to happen, or says why it must wait.
    pub fn intend_launch(&mut self, agent: &str, per_hour: u32, now: Time) -> Result<Option<&'static str>> {
        let last = self.next_wake_allowed(LAUNCHES, agent, 1)?.map(|at| at - super::RATE_WINDOW);
        if last.is_some_and(|at| now < at + STARTING_UP) {
            return Ok(Some("session_starting"));
        }
        if self.next_wake_allowed(LAUNCHES, agent, per_hour)?.is_none_or(|at| at > now) {
            return Ok(Some("launch_limit"));
        }
        self.grant_wake(LAUNCHES, agent, now).map(|()| None)
    }
}
