//! Tracked requests, as the asker and the answerer each store them.

mod clock;
mod incoming;
mod outgoing;
mod refusal;
mod staging;
mod view;

pub use incoming::{Answer, Responded};

use serde_json::value::RawValue;
use tailpost_config::{Config, Time};
use tailpost_protocol::outbox::LineId;
use tailpost_protocol::request::{Direction, Request};
use tailpost_protocol::{Cause, Code, Hint, MessageId, Result};

use crate::aside::Kind;
use crate::db::{Json, PAGE_ROWS, Row};
use crate::restore::unused_number;
use crate::{Db, Tx};

pub use staging::Prepared;
pub use view::{Submission, View};

const SELECT: &str =
    "SELECT rowid, id, direction, deadline, progress, latest, notes, due_at, poll, ask_until FROM requests";

fn read_request(row: &Row<'_>) -> Result<Request> {
    Ok(Request {
        row: row.get(0)?,
        id: row.parse(1)?,
        direction: row.parse(2)?,
        deadline: row.time(3)?,
        progress: row.json(4)?,
        latest: row.json(5)?,
        notes: row.json(6)?,
        due_at: row.maybe_time(7)?,
        poll: row.get::<Option<i64>>(8)?.map(LineId),
        ask_until: row.maybe_time(9)?,
    })
}

impl Db<'_> {
    pub fn request(&self, id: &MessageId, direction: Direction) -> Result<Option<Request>> {
        self.one(
            &format!("{SELECT} WHERE id = ?1 AND direction = ?2"),
            (id, <&str>::from(direction)),
            |row| read_request(&row),
        )
    }

    pub(crate) fn request_at(&self, row: i64) -> Result<Request> {
        self.one(&format!("{SELECT} WHERE rowid = ?1"), [row], |row| read_request(&row))?
            .ok_or_else(|| Cause::Row.because("the request is missing from the store"))
    }

    /// The request whose id is `typed`, or starts with it. Given no direction, our own comes first.
    pub fn find_request(&self, typed: &str, direction: Option<Direction>) -> Result<Request> {
        let directions = direction.map_or(vec![Direction::Outgoing, Direction::Incoming], |only| vec![only]);
        let id = self.complete_id("requests", typed)?;
        let found =
            directions.into_iter().find_map(|direction| self.request(id.as_ref()?, direction).transpose());
        found.unwrap_or_else(|| {
            let which = direction.map_or("tracked".into(), |only| only.to_string());
            Err(Code::NotFound
                .because(format!("no {which} request has the id '{typed}'"))
                .hint(Hint::ListRequests))
        })
    }

    /// The next requests before the cursor, newest first, each with its own cursor. An empty page is the end.
    pub fn request_page(&self, before: i64, limit: u32, now: Time) -> Result<Vec<(i64, View)>> {
        let mut room = limit.min(PAGE_ROWS / 8);
        let sql = format!("{SELECT} WHERE rowid < ?1 AND ?2 > 0 ORDER BY rowid DESC");
        let read = |row: Row<'_>| Ok((row.get(0)?, self.view(read_request(&row)?, now)?));
        self.readable_until(&sql, (before, room), read, |_| {
            room -= 1;
            room == 0
        })
    }
}

impl Tx<'_> {
    /// Stores the first timeouts that are due, and tells askers of endings.
    pub(crate) fn advance_requests(&mut self, config: &Config, most: u32, now: Time) -> Result<()> {
        let sql = "SELECT rowid FROM requests WHERE due_at <= ?1 ORDER BY due_at LIMIT ?2";
        for row in self.all(sql, (now.millis(), most), |row| row.get(0))? {
            self.advance((Kind::Request, row), now, |tx| {
                let mut request = tx.request_at(row)?;
                match request.direction {
                    Direction::Incoming => tx.incoming_due(config, &mut request, now)?,
                    Direction::Outgoing => tx.outgoing_due(config, &mut request, now)?,
                }
                tx.save_request(&request)
            })?;
        }
        Ok(())
    }

    /// The store has gone back, so a request that was open may have had any number of responses since.
    pub(crate) fn doubt_request(&mut self, row: i64, now: Time) -> Result<()> {
        let mut request = self.request_at(row)?;
        match request.direction {
            Direction::Incoming => request.notes.least_seq = Some(unused_number(request.next_seq(), now)),
            Direction::Outgoing => request.handle_restore(self.find_entry(request.id.as_str())?.outbound()),
        }
        self.save_request(&request)
    }

    pub(crate) fn save_request(&mut self, request: &Request) -> Result<()> {
        self.effects.requests = true;
        if request.row == 0 && request.due_at.is_some() {
            let sql = "UPDATE open_requests SET count = count + 1 WHERE direction = ?1";
            self.run(sql, [<&str>::from(request.direction)])?;
        }
        let sql = if request.row == 0 {
            "INSERT INTO requests VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)"
        } else {
            "UPDATE requests SET progress = ?4, latest = ?5, notes = ?6, due_at = ?7, poll = ?8, ask_until = ?9 WHERE id = ?1 AND direction = ?2"
        };
        self.run(
            sql,
            (
                &request.id,
                <&str>::from(request.direction),
                request.deadline.millis(),
                Json(&request.progress),
                request.latest.as_deref().map(RawValue::get),
                Json(&request.notes),
                request.due_at.map(Time::millis),
                request.poll.map(|line| line.0),
                request.ask_until.map(Time::millis),
            ),
        )
        .map(drop)
    }
}
