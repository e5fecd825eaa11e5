//! Rows that cannot be read or advanced. Each is set aside, with its duties, so that all else goes on.

use serde::Serialize;
use tailpost_config::{Time, text};
use tailpost_protocol::deadline::Due;
use tailpost_protocol::work::State;
use tailpost_protocol::{Cause, Error, MessageId, Result};

use crate::db::PAGE_ROWS;
use crate::{Db, Tx};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    /// In the inbox.
    Message,
    /// In the outbox.
    Sent,
    Request,
    Event,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Message, Self::Sent, Self::Request, Self::Event];

    fn table(self) -> &'static str {
        match self {
            Self::Message => "messages",
            Self::Sent => "outbox",
            Self::Request => "requests",
            Self::Event => "events",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct SetAside {
    pub kind: Kind,
    pub id: String,
    pub why: String,
}

/// What one look through a table has found.
#[derive(Debug, Default)]
pub struct Searched {
    /// The rows that cannot be read and are not yet set aside, each with the reason.
    pub unreadable: Vec<(i64, Error)>,
    /// Where to go on from, unless this was the end.
    pub next: Option<i64>,
}

/// Collects why parts of a row cannot be read, so that the rest can still be shown.
#[derive(Default)]
pub(crate) struct Faults(pub Option<String>);

impl Faults {
    pub fn or_none<T>(&mut self, read: Result<T>) -> Option<T> {
        read.inspect_err(|error| _ = self.0.get_or_insert_with(|| reason(error))).ok()
    }
}

/// A parser's error may quote any amount of what it was reading.
fn reason(error: &Error) -> String {
    text::prefix(&error.message, 200).into()
}

impl Db<'_> {
    /// Those that nobody has acked.
    pub fn set_aside(&self) -> Result<Vec<SetAside>> {
        self.all_readable("SELECT kind, id, why FROM set_aside WHERE NOT acked", [], |row| {
            Ok(SetAside { kind: row.parse(0)?, id: row.get(1)?, why: row.get(2)? })
        })
    }

    /// Reads the next rows of one kind after the cursor, as a listing would.
    pub fn search_unreadable(&self, kind: Kind, after: i64) -> Result<Searched> {
        let sql = format!(
            "SELECT rowid FROM {} t WHERE rowid > ?1 AND NOT EXISTS (SELECT 1 FROM set_aside WHERE id = t.id AND kind = ?2)
             ORDER BY rowid LIMIT {PAGE_ROWS}",
            kind.table()
        );
        let mut searched = Searched::default();
        for row in self.all(&sql, (after, <&str>::from(kind)), |row| row.get(0))? {
            searched.next = Some(row);
            let fault = match kind {
                Kind::Message => self.message_at(row).map(|message| message.fault),
                Kind::Sent => self.entry_at(row).map(|entry| entry.fault),
                Kind::Request => {
                    self.request_at(row).and_then(|it| self.view(it, Time::from_millis(0))).map(|_| None)
                }
                Kind::Event => self.event_at(row).map(|_| None),
            };
            match fault {
                Ok(fault) => searched.unreadable.extend(fault.map(|why| (row, Cause::Row.because(why)))),
                Err(error) if error.is_isolated() => searched.unreadable.push((row, error)),
                Err(error) => return Err(error),
            }
        }
        Ok(searched)
    }
}

impl Tx<'_> {
    /// Takes one step with one row. If the row itself makes that fail, it is set aside instead.
    pub(crate) fn advance<T>(
        &mut self,
        (kind, row): (Kind, i64),
        now: Time,
        step: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.attempt(step)? {
            Err(error) if error.is_isolated() => self.put_aside(kind, row, &error, now).map(|()| None),
            result => result.map(Some),
        }
    }

    /// Ends all that the row has waiting to be done. It reads none of the row's JSON, and changes none.
    pub fn put_aside(&mut self, kind: Kind, row: i64, error: &Error, now: Time) -> Result<()> {
        let why = reason(error);
        let sql = format!(
            "INSERT OR IGNORE INTO set_aside SELECT id, ?2, ?3, 0 FROM {} WHERE rowid = ?1",
            kind.table()
        );
        self.run(&sql, (row, <&str>::from(kind), &why))?;
        let why = format!("it was set aside: {why}");
        match kind {
            Kind::Message => self.shelve_message(row),
            Kind::Sent => {
                let sql = "UPDATE outbox SET state = 'refused', error = ?2, ended_at = ?3 WHERE seq = ?1 AND state = 'queued'";
                self.run(sql, (row, why, now.millis())).map(drop)
            }
            Kind::Request => {
                self.run(
                    "UPDATE requests SET due_at = NULL, poll = NULL, ask_until = NULL WHERE rowid = ?1",
                    [row],
                )?;
                let sql = "SELECT m.seq FROM requests r JOIN messages m USING (id) WHERE r.rowid = ?1 AND direction = 'incoming'";
                match self.one(sql, [row], |row| row.get(0))? {
                    Some(seq) => self.put_aside(Kind::Message, seq, error, now),
                    None => Ok(()),
                }
            }
            Kind::Event => {
                let sql = "UPDATE events SET state = 'failed', routing = json_object('reason', ?2) WHERE seq = ?1 AND state = 'new'";
                self.run(sql, (row, why)).map(drop)
            }
        }
    }

    fn shelve_message(&mut self, seq: i64) -> Result<()> {
        self.run("UPDATE work SET due_at = NULL, worker = NULL WHERE seq = ?1", [seq])?;
        self.run("UPDATE downloads SET due_at = ?2 WHERE seq = ?1", (seq, Due::Never))?;
        self.run(
            "UPDATE wakes SET due_at = ?2, error = iif(state IN ('due', 'retry', 'deferred'), 'it was set aside', error),
                state = CASE WHEN state IN ('due', 'retry', 'deferred') THEN 'skipped' WHEN state = 'running' THEN 'uncertain' ELSE state END
             WHERE seq = ?1",
            (seq, Due::Never),
        )?;
        let sql = "SELECT l.agent, l.state, l.wake FROM messages m CROSS JOIN lanes l ON l.id = m.lane
            WHERE m.seq = ?1 AND l.state IN ('ready', 'claimed')";
        let tray = self.one(sql, [seq], |row| Ok((row.maybe(0)?, row.parse(1)?, row.parse(2)?)))?;
        match tray {
            Some((agent, state, wake)) => {
                self.change_tray(seq, (agent.as_ref(), wake), (state, State::Held), None)
            }
            None => Ok(()),
        }
    }

    /// Takes what is set aside under an id, or the only start of one, off the list. Gives the whole id.
    pub fn dismiss(&mut self, typed: &str) -> Result<Option<MessageId>> {
        let Some(id) = self.complete_id("set_aside", typed)? else { return Ok(None) };
        self.dismiss_all(&id).map(|()| Some(id))
    }

    pub fn dismiss_all(&mut self, id: &MessageId) -> Result<()> {
        self.run("UPDATE set_aside SET acked = 1 WHERE id = ?1", [id]).map(drop)
    }
}
