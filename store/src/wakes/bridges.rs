//! What only the bridges need: wakes for an open session, and those that wait to be sighted.

use tailpost_config::Time;
use tailpost_protocol::Result;
use tailpost_protocol::deadline::Due;
use tailpost_protocol::wake::WakeDuty;

use crate::db::Row;
use crate::inbox::Message;
use crate::{Db, Tx};

fn read_due(row: &Row<'_>) -> Result<Option<(i64, Time)>> {
    let seq = row.get(0)?;
    Ok(row.due(1)?.time().map(|at| (seq, at)))
}

impl Db<'_> {
    /// The next bridge wake to look for, and when.
    pub fn next_unsighted(&self) -> Result<Option<(i64, Time)>> {
        let sql =
            "SELECT seq, due_at FROM wakes WHERE state IN ('enqueued', 'uncertain') AND due_at IS NOT NULL
            AND adapter IN ('codex', 'claude') ORDER BY due_at LIMIT 1";
        Ok(self.one(sql, [], |row| read_due(&row))?.flatten())
    }

    /// The next wake for an open session, and when. One that was waiting to launch need wait no longer.
    pub fn next_for_monitor(&self, agent: &str) -> Result<Option<(i64, Time)>> {
        let sql = "SELECT seq, iif(state = 'deferred' OR waits_out_quiet, due_at, ?2) AS at FROM wakes
            WHERE state IN ('due', 'retry', 'deferred') AND agent = ?1 AND adapter = 'claude' ORDER BY at, seq LIMIT 1";
        Ok(self.one(sql, (agent, Due::Now), |row| read_due(&row))?.flatten())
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
    /// Records one look for a wake at its target.
    pub fn looked_for_wake(&mut self, message: &Message, seen: bool, now: Time) -> Result<()> {
        let Some(mut duty) = self.wake_duty(message.seq)?.filter(WakeDuty::is_sought) else { return Ok(()) };
        duty.handle_look(seen, now);
        if seen { self.report_wake(message, &duty, now) } else { self.save_wake(message.seq, &duty) }
    }
}
