//! Tracked requests, as the asker and the answerer each store them.

mod clock;
mod incoming;
mod outgoing;
mod progress;
mod refusal;
mod staging;
mod view;

pub use clock::Skew;
pub use incoming::{Answer, Responded};
pub use progress::{Progress, RequestState};
pub use refusal::Refusal;
use rusqlite::params;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
pub use staging::Prepared;
use tailpost_config::{Config, Time};
pub use view::{Submission, View};

use crate::aside::Kind;
use crate::inbox::PAGE_ROWS;
use crate::outbox::LineId;
use crate::restore::unused_number;
use crate::store::{Json, Row};
use crate::{Cause, Code, Db, MessageId, Result, Tx};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Incoming,
    Outgoing,
}

/// One side's knowledge of a request. Its envelope is in the inbox or the outbox.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its place in the list of requests, or 0 if it was not read from there.
    pub row: i64,
    pub id: MessageId,
    pub direction: Direction,
    pub deadline: Time,
    pub progress: Progress,
    /// The latest response, whole.
    pub latest: Option<Box<RawValue>>,
    pub(crate) notes: Notes,
    /// When the clock next changes something about it.
    pub(crate) due_at: Option<Time>,
    /// The line whose peer should be asked for news.
    pub poll: Option<LineId>,
    /// It is overdue, and no timeout is stored until the peer has been asked, or tried in vain until this.
    pub ask_until: Option<Time>,
}

/// Bookkeeping that is no part of the request's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Notes {
    /// The asker wants a notice when it ends.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub notify: bool,
    /// The ending that the last notice told of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notified: Option<String>,
    /// That notice. It only points to the request, which is not pruned until it has been read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<MessageId>,
    /// A response has come unasked, so the way back is open.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pushed: bool,
    /// How far ahead of ours the peer's clock has shown itself to be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_ahead: Option<u64>,
    /// By how much the request's `ts` was moved to fit the peer's clock.
    #[serde(skip_serializing_if = "Skew::is_zero")]
    pub skew: Skew,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
    /// The answerer's responses that were put in the outbox.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub queued: Vec<MessageId>,
    /// The responses before the result that the asker still keeps, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<MessageId>,
    /// The first of those that came after it, so that a repeat is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub overtaken: Vec<MessageId>,
    /// The store has gone back. The answerer's next response has at least this `seq`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_seq: Option<i64>,
    /// The store has gone back, so the asker may already have been told of the ending.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub maybe_notified: bool,
}

const SELECT: &str =
    "SELECT rowid, id, direction, deadline, progress, latest, notes, due_at, poll, ask_until FROM requests";

impl Request {
    pub(crate) fn new(id: &MessageId, direction: Direction, deadline: Time) -> Self {
        let (progress, notes) = Default::default();
        Self {
            row: 0,
            id: id.clone(),
            direction,
            deadline,
            progress,
            latest: None,
            notes,
            due_at: Some(deadline),
            poll: None,
            ask_until: None,
        }
    }

    fn read(row: &Row<'_>) -> Result<Self> {
        Ok(Self {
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

    pub fn is_overdue(&self, now: Time) -> bool {
        now >= self.deadline && !self.progress.state.is_final()
    }

    /// Whether a response has come unasked.
    pub fn has_been_pushed_to(&self) -> bool {
        self.notes.pushed
    }

    fn next_seq(&self) -> i64 {
        self.progress.seq.saturating_add(1).max(self.notes.least_seq.unwrap_or(0))
    }
}

impl Db<'_> {
    pub fn request(&self, id: &MessageId, direction: Direction) -> Result<Option<Request>> {
        self.one(
            &format!("{SELECT} WHERE id = ?1 AND direction = ?2"),
            (id, <&str>::from(direction)),
            |row| Request::read(&row),
        )
    }

    pub(crate) fn request_at(&self, row: i64) -> Result<Request> {
        self.one(&format!("{SELECT} WHERE rowid = ?1"), [row], |row| Request::read(&row))?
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
                .hint("see `tailpost request list`"))
        })
    }

    /// The next requests before the cursor, newest first, each with its own cursor. An empty page is the end.
    pub fn request_page(&self, before: i64, limit: u32, now: Time) -> Result<Vec<(i64, View)>> {
        let mut room = limit.min(PAGE_ROWS / 8);
        let sql = format!("{SELECT} WHERE rowid < ?1 AND ?2 > 0 ORDER BY rowid DESC");
        let read = |row: Row<'_>| Ok((row.get(0)?, self.view(Request::read(&row)?, now)?));
        self.readable_until(&sql, (before, room), read, |_| {
            room -= 1;
            room == 0
        })
    }

    /// When [`Tx::tick_requests`] next has something to do.
    pub fn next_request_due(&self) -> Result<Option<Time>> {
        self.one("SELECT due_at FROM requests WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1", [], |row| {
            row.time(0)
        })
    }
}

impl Tx<'_> {
    /// Stores the timeouts that are due, and tells askers of endings. It does a bounded amount at a time.
    pub fn tick_requests(&mut self, config: &Config, now: Time) -> Result<()> {
        self.expire_outbox(now)?;
        let sql = format!("SELECT rowid FROM requests WHERE due_at <= ?1 ORDER BY due_at LIMIT {PAGE_ROWS}");
        for row in self.all(&sql, [now.millis()], |row| row.get(0))? {
            self.advance((Kind::Request, row), now, |tx| {
                let mut request = tx.request_at(row)?;
                match request.direction {
                    Direction::Incoming => tx.tick_incoming(config, &mut request, now)?,
                    Direction::Outgoing => tx.tick_outgoing(config, &mut request, now)?,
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
            Direction::Outgoing => self.doubt_outgoing(&mut request)?,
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
            params![
                request.id,
                <&str>::from(request.direction),
                request.deadline.millis(),
                Json(&request.progress),
                request.latest.as_deref().map(RawValue::get),
                Json(&request.notes),
                request.due_at.map(Time::millis),
                request.poll.map(|line| line.0),
                request.ask_until.map(Time::millis),
            ],
        )
        .map(drop)
    }
}
