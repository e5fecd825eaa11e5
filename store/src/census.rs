//! Counts for `status`, `doctor` and `/metrics`. They read what is open or has failed, never all the mail.

use serde::Serialize;
use tailpost_protocol::Result;

use crate::Db;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Census {
    pub open_requests_incoming: u64,
    pub open_requests_outgoing: u64,
    /// Of messages that are still ready.
    pub wakes_failed: u64,
    /// By quiet hours or the rate limit, among the latest 1,000 messages.
    pub wakes_held_back: u64,
    /// Sent messages that were refused or have expired.
    pub undelivered: u64,
    /// Quarantined, or failed.
    pub events_waiting: u64,
    /// Rows that cannot be read or advanced, and have not been acked.
    pub set_aside: u64,
}

impl Db<'_> {
    pub fn census(&self) -> Result<Census> {
        let count = |rest: &str| self.number(&format!("SELECT count(*) FROM {rest}"));
        let open = |direction| {
            let sql = "SELECT count FROM open_requests WHERE direction = ?1";
            self.one(sql, [direction], |row| row.count(0)).map(Option::unwrap_or_default)
        };
        let ready = "CROSS JOIN lanes l ON l.id = m.lane WHERE l.state = 'ready'";
        Ok(Census {
            open_requests_incoming: open("incoming")?,
            open_requests_outgoing: open("outgoing")?,
            wakes_failed: count(&format!(
                "wakes w CROSS JOIN messages m USING (seq) {ready} AND w.state IN ('failed', 'uncertain')"
            ))?,
            wakes_held_back: count(&format!(
                "(SELECT seq, lane, held_back FROM messages ORDER BY seq DESC LIMIT 1000) m {ready}
                AND held_back IS NOT NULL
                AND NOT EXISTS (SELECT 1 FROM wakes w WHERE w.seq = m.seq AND w.state != 'deferred')"
            ))?,
            undelivered: count("outbox WHERE state IN ('refused', 'expired')")?,
            events_waiting: count("events WHERE state IN ('quarantined', 'failed')")?,
            set_aside: count("(SELECT DISTINCT id FROM set_aside WHERE NOT acked)")?,
        })
    }

    /// Messages and responses in all, pruned ones included.
    pub fn received_total(&self) -> Result<u64> {
        self.number("SELECT sum(count) FROM lanes")
    }

    /// Fails if SQLite finds the store damaged. It reads all of it, and if `thorough` compares each index too.
    pub fn check_pages(&self, thorough: bool) -> Result<()> {
        let sql = if thorough { "PRAGMA integrity_check(1)" } else { "PRAGMA quick_check(1)" };
        match self.one(sql, [], |row| row.get::<String>(0))? {
            Some(verdict) if verdict != "ok" => {
                Err(tailpost_protocol::damaged(verdict.lines().last().unwrap_or_default()))
            }
            _ => Ok(()),
        }
    }
}
