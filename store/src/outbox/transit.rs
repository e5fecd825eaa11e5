//! The ways out of the queue and back into it: the outbox machine, applied to stored entries.

use tailpost_config::{Config, Time};
use tailpost_protocol::outbox::{Delivery, Movement, RetryFacts, Transit};
use tailpost_protocol::wake::WakeReport;
use tailpost_protocol::{MessageId, Result};

use super::Entry;
use crate::Tx;
use crate::aside::Kind;
use crate::db::{Json, Row};
use crate::history::Occurrence;

/// Where an entry stands, and what else depends on it.
struct Loaded {
    seq: i64,
    transit: Transit,
    has_files: bool,
    /// Its row among the requests.
    request: Option<i64>,
}

impl Tx<'_> {
    /// Puts an entry that has ended back in its line, in its old place.
    pub fn retry(&mut self, config: &Config, entry: &Entry, now: Time) -> Result<()> {
        let id = entry.id();
        let Some(Loaded { seq, mut transit, .. }) = self.load_transit(id)? else { return Ok(()) };
        let before = transit.state;
        let facts = RetryFacts {
            fault: entry.fault.as_deref(),
            is_pruned: entry.is_pruned,
            deadline: entry.deadline(),
        };
        if transit.handle_retry(id, facts, config.outbox_give_up.0, now)? == Movement::Requeued {
            if entry.envelope.file_count() > 0 {
                self.stop_offer_clock(id)?;
            }
            self.save_transit(seq, &transit, None)?;
            self.note(id, Occurrence::Retried, &format!("it had been {before}"), now)?;
        }
        self.kick(Some(entry.line.id))
    }

    pub fn cancel(&mut self, entry: &Entry, now: Time) -> Result<()> {
        self.step_entry(entry.id(), None, now, |transit| Ok(transit.handle_cancel(entry.id(), now)?))
            .map(drop)
    }

    /// Gives up on all that has waited too long.
    pub fn expire_outbox(&mut self, now: Time) -> Result<()> {
        self.expire_first(usize::MAX, now)
    }

    pub(crate) fn expire_first(&mut self, most: usize, now: Time) -> Result<()> {
        let sql = "SELECT o.seq, o.id, coalesce(o.error, l.error)
                   FROM outbox o INDEXED BY outbox_expiry LEFT JOIN lines l ON l.id = o.line
                   WHERE o.state = 'queued' AND o.expires_at <= ?1";
        let read = |row: Row<'_>| {
            Ok(Some((row.get(0)?, row.parse(1), row.get::<Option<String>>(2).unwrap_or_default())))
        };
        // A bound LIMIT would make SQLite compile this anew for every attempt.
        for (seq, id, error) in self.first_wanted(sql, [now.millis()], most, read)? {
            match id {
                Ok(id) => self.end(&id, Delivery::Expired, error.as_deref(), now)?,
                Err(error) => self.put_aside(Kind::Sent, seq, &error, now)?,
            }
        }
        Ok(())
    }

    pub(crate) fn delivered(&mut self, id: &MessageId, wake: Option<&WakeReport>, now: Time) -> Result<()> {
        self.step_entry(id, wake, now, |transit| Ok(transit.handle_arrival(now))).map(drop)
    }

    pub(crate) fn end(
        &mut self,
        id: &MessageId,
        ending: Delivery,
        error: Option<&str>,
        now: Time,
    ) -> Result<()> {
        self.step_entry(id, None, now, |transit| Ok(transit.handle_end(ending, error, now))).map(drop)
    }

    /// Applies one transition, and tells the entry's files and its request if it has left the queue.
    /// It goes by the id, because the entry may have been pruned since, and its row given to another.
    pub(super) fn step_entry(
        &mut self,
        id: &MessageId,
        wake: Option<&WakeReport>,
        now: Time,
        transition: impl FnOnce(&mut Transit) -> Result<Movement>,
    ) -> Result<Movement> {
        let Some(loaded) = self.load_transit(id)? else { return Ok(Movement::Stayed) };
        let mut transit = loaded.transit.clone();
        let movement = transition(&mut transit)?;
        if transit != loaded.transit || wake.is_some() {
            self.save_transit(loaded.seq, &transit, wake)?;
        }
        if !matches!(movement, Movement::Arrived | Movement::Ended) {
            return Ok(movement);
        }
        if loaded.has_files {
            self.start_offer_clock(id, movement == Movement::Arrived, now)?;
        }
        if let Some(row) = loaded.request {
            // It writes once, and last, so a failure leaves nothing to undo.
            match self.submission_ended(id, now) {
                Err(error) if error.is_isolated() => self.put_aside(Kind::Request, row, &error, now)?,
                ended => ended?,
            }
        }
        Ok(movement)
    }

    fn load_transit(&self, id: &MessageId) -> Result<Option<Loaded>> {
        let sql = "SELECT seq, state, maybe_delivered, attempts, error, expires_at, ended_at,
                       EXISTS (SELECT 1 FROM offers WHERE id = ?1),
                       (SELECT rowid FROM requests WHERE id = ?1 AND direction = 'outgoing')
                   FROM outbox WHERE id = ?1";
        self.one(sql, [id], |row| {
            // An entry must be able to end even if its count or its error is garbled.
            let transit = Transit {
                state: row.parse(1)?,
                maybe_delivered: row.get(2)?,
                attempts: row.get(3).unwrap_or_default(),
                error: row.get(4).unwrap_or_default(),
                expires_at: row.maybe_time(5)?,
                ended_at: row.maybe_time(6)?,
            };
            Ok(Loaded { seq: row.get(0)?, transit, has_files: row.get(7)?, request: row.get(8)? })
        })
    }

    fn save_transit(&mut self, seq: i64, transit: &Transit, wake: Option<&WakeReport>) -> Result<()> {
        let Transit { state, maybe_delivered, error, expires_at, ended_at, .. } = transit;
        let (expires_at, ended_at) = (expires_at.map(Time::millis), ended_at.map(Time::millis));
        self.run(
            "UPDATE outbox SET state = ?2, maybe_delivered = ?3, error = ?4, expires_at = ?5, ended_at = ?6,
                 wake = coalesce(?7, wake)
             WHERE seq = ?1",
            (seq, <&str>::from(state), maybe_delivered, error, expires_at, ended_at, wake.map(Json)),
        )
        .map(drop)
    }
}
