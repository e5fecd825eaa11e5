//! Everything that has been sent, or waits to be: one ordered line for each destination.

mod delivery;
mod queue;
#[cfg(test)]
mod tests;
mod transit;

use tailpost_config::Time;
use tailpost_protocol::outbox::{ArrivalEvidence, Delivery, LineId, LineKind, Route};
use tailpost_protocol::wake::WakeReport;
use tailpost_protocol::{Cause, Code, Envelope, MessageId, Result};

use crate::Db;
use crate::aside::Faults;
use crate::db::{Json, PAGE_BYTES, PAGE_ROWS, Row};

pub use delivery::{Parcel, Pick};
pub use queue::Letter;

#[derive(Clone, Debug)]
pub struct Line {
    pub id: LineId,
    pub route: Route,
    /// The target's name, or the last that it had.
    pub name: String,
    /// Grows whenever someone wants an attempt now.
    pub kicks: i64,
    /// Why and when the last attempt failed, unless one has worked since.
    pub failure: Option<(String, Time)>,
    /// It carries responses, so the peer chose its port.
    pub is_for_responses: bool,
}

const LINE_COLUMNS: &str = "l.id, l.target, l.port, coalesce(nullif(h.dns_name, ''), l.target), l.kicks, l.error, l.failed_at, l.kind";
const NAMED: &str = "LEFT JOIN holders h ON h.node = l.target";

impl Line {
    fn read(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
            id: LineId(row.get(0)?),
            route: Route { target: row.parse(1)?, port: row.get(2)? },
            name: row.get(3)?,
            kicks: row.get(4)?,
            failure: row.get::<Option<String>>(5)?.zip(row.maybe_time(6)?),
            is_for_responses: row.parse::<LineKind>(7)? == LineKind::Responses,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub seq: i64,
    pub line: Line,
    pub envelope: Envelope,
    pub state: Delivery,
    /// An attempt may have arrived. It qualifies every ending but `delivered`.
    pub maybe_delivered: bool,
    pub attempts: u32,
    /// Its own last error, or that of the line it waits in.
    pub error: Option<String>,
    pub wake: Option<WakeReport>,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    pub ended_at: Option<Time>,
    /// When the offer of its files ends, unless the addressee is known to have them.
    pub files_lapse_at: Option<Time>,
    /// Only a receipt is left, for the request key that refers to it.
    pub is_pruned: bool,
    /// Why some of it cannot be read. Those parts are blank here.
    pub fault: Option<String>,
}

fn select_entries(rest: &str) -> String {
    format!(
        "SELECT {LINE_COLUMNS}, o.seq, o.envelope, o.state, o.maybe_delivered, o.attempts,
            iif(o.state = 'queued', coalesce(o.error, l.error), o.error), o.wake, o.created_at, o.expires_at, o.ended_at,
            o.files_lapse_at, o.id, o.pruned
        FROM outbox o CROSS JOIN lines l ON l.id = o.line {NAMED} {rest}"
    )
}

impl Entry {
    fn read(row: &Row<'_>) -> Result<Self> {
        let (id, created_at, mut faults) = (row.parse(19)?, row.time(15)?, Faults::default());
        let envelope =
            faults.or_none(row.json::<Envelope>(9)).unwrap_or_else(|| Envelope::blank(id, created_at));
        Ok(Self {
            line: Line::read(row)?,
            seq: row.get(8)?,
            envelope,
            state: row.parse(10)?,
            maybe_delivered: row.get(11)?,
            attempts: row.get(12)?,
            error: faults.or_none(row.get(13)).flatten(),
            wake: faults.or_none(row.json(14)).flatten(),
            created_at,
            expires_at: row.maybe_time(16)?,
            ended_at: row.maybe_time(17)?,
            files_lapse_at: row.maybe_time(18)?,
            is_pruned: row.get(20)?,
            fault: faults.0,
        })
    }

    pub fn id(&self) -> &MessageId {
        &self.envelope.id
    }

    /// A tracked request's deadline by our clock. Its envelope may be written in the peer's time.
    pub fn deadline(&self) -> Option<Time> {
        self.envelope.deadline().map(|written| self.expires_at.unwrap_or(written))
    }

    pub fn may_have_arrived(&self) -> bool {
        self.evidence().may_have_arrived()
    }

    pub(crate) fn evidence(&self) -> ArrivalEvidence {
        ArrivalEvidence { state: self.state, maybe_delivered: self.maybe_delivered }
    }

    /// Whether the offer of its files has ended, with no sign that the addressee has them.
    pub fn files_lapsed(&self, now: Time) -> bool {
        self.files_lapse_at.is_some_and(|at| at <= now)
    }

    /// It has left the queue, and certainly did not arrive.
    pub fn never_arrived(&self) -> bool {
        self.evidence().never_arrived()
    }
}

/// A condition on the state ?1, in a form that lets SQLite use the index.
fn in_state(state: Option<Delivery>) -> &'static str {
    if state.is_some() { "o.state = ?1 AND NOT o.pruned" } else { "?1 IS NULL AND NOT o.pruned" }
}

impl Db<'_> {
    pub fn entry(&self, id: &MessageId) -> Result<Option<Entry>> {
        self.one(&select_entries("WHERE o.id = ?1"), [id], |row| Entry::read(&row))
    }

    pub(crate) fn entry_at(&self, seq: i64) -> Result<Entry> {
        self.one(&select_entries("WHERE o.seq = ?1"), [seq], |row| Entry::read(&row))?
            .ok_or_else(|| Cause::Row.because("its line is missing from the store"))
    }

    /// The entry whose id is `typed`, or starts with it.
    pub fn find_entry(&self, typed: &str) -> Result<Entry> {
        let found = self.complete_id("outbox", typed)?.map(|id| self.entry(&id)).transpose()?.flatten();
        found.ok_or_else(|| {
            Code::NotFound
                .because(format!("nothing sent from here has the id '{typed}'"))
                .owner_hint("see `tailpost outbox`")
        })
    }

    /// The next entries after the cursor, oldest first. An empty page is the end.
    pub fn outbox_page(&self, state: Option<Delivery>, after: i64) -> Result<Vec<Entry>> {
        let sql =
            select_entries(&format!("WHERE {} AND o.seq > ?2 ORDER BY o.seq LIMIT ?3", in_state(state)));
        let mut bytes = 0;
        self.readable_until(
            &sql,
            (state.map(<&str>::from), after, PAGE_ROWS),
            |row| Entry::read(&row),
            |entry| {
                bytes += entry.envelope.text().len();
                bytes > PAGE_BYTES
            },
        )
    }

    /// The cursor from which a listing shows only the newest `count`.
    pub fn outbox_tail(&self, state: Option<Delivery>, count: u32) -> Result<i64> {
        let sql =
            format!("SELECT seq FROM outbox o WHERE {} ORDER BY seq DESC LIMIT 1 OFFSET ?2", in_state(state));
        Ok(self.one(&sql, (state.map(<&str>::from), count), |row| row.get(0))?.unwrap_or(0))
    }

    /// The lines that have something queued.
    pub fn busy_lines(&self) -> Result<Vec<Line>> {
        self.lines_where("l.queued > 0")
    }

    pub(crate) fn lines_where(&self, condition: &str) -> Result<Vec<Line>> {
        self.all_readable(
            &format!("SELECT {LINE_COLUMNS} FROM lines l {NAMED} WHERE {condition}"),
            [],
            |row| Line::read(&row),
        )
    }

    /// Whether a line has anything queued, but for the strands in `except`.
    pub fn has_queued(&self, line: LineId, except: &[String]) -> Result<bool> {
        let sql = "SELECT 1 FROM outbox INDEXED BY outbox_queue WHERE line = ?1 AND state = 'queued'
            AND strand NOT IN (SELECT value FROM json_each(?2))";
        Ok(self.one(sql, (line.0, Json(except)), |_| Ok(()))?.is_some())
    }

    pub fn is_queued(&self, id: &MessageId) -> Result<bool> {
        Ok(self.one("SELECT 1 FROM outbox WHERE id = ?1 AND state = 'queued'", [id], |_| Ok(()))?.is_some())
    }

    pub fn is_cancelled(&self, id: &MessageId) -> Result<bool> {
        Ok(self
            .one("SELECT 1 FROM outbox WHERE id = ?1 AND state = 'cancelled'", [id], |_| Ok(()))?
            .is_some())
    }

    /// Whether a line has a pull request's files to upload.
    pub fn has_upload_queued(&self, line: LineId) -> Result<bool> {
        let sql = "SELECT 1 FROM outbox o INDEXED BY outbox_queue JOIN offers USING (id)
            WHERE line = ?1 AND state = 'queued' AND iif(json_valid(envelope), envelope ->> '$.request.transport', '') = 'pull'";
        Ok(self.one(sql, [line.0], |_| Ok(()))?.is_some())
    }

    /// A failure dated after `now` is from before the clock was put back.
    pub fn has_failed_since(&self, line: LineId, since: Time, now: Time) -> Result<bool> {
        let sql = "SELECT 1 FROM lines WHERE id = ?1 AND error IS NOT NULL AND failed_at BETWEEN ?2 AND ?3";
        Ok(self.one(sql, (line.0, since.millis(), now.millis()), |_| Ok(()))?.is_some())
    }

    /// How many entries wait in a line.
    pub fn queued_in(&self, line: LineId) -> Result<u64> {
        let sql = "SELECT queued FROM lines WHERE id = ?1";
        Ok(self.one(sql, [line.0], |row| row.count(0))?.unwrap_or(0))
    }
}
