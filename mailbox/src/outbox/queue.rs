//! Putting mail in the outbox, and the ways in which it leaves.

use rusqlite::params;
use tailpost_config::{Config, Time};

use super::{Delivery, Entry, LineId, Route, Target};
use crate::files::Attached;
use crate::history::Event;
use crate::intake::{self, Arrival, WakeReport};
use crate::store::Json;
use crate::{Code, Envelope, MessageId, Result, Tx};

/// A message about to be sent.
#[derive(Clone, Debug)]
pub struct Letter {
    /// Without its files, and with `from` and `to` left for the courier.
    pub envelope: Envelope,
    pub files: Option<Attached>,
    /// For a request: tell the asking agent when it ends.
    pub notify: bool,
}

impl From<Envelope> for Letter {
    fn from(envelope: Envelope) -> Self {
        Self { envelope, files: None, notify: false }
    }
}

impl Tx<'_> {
    /// Sends a message: into its line, or on this machine straight into the inbox.
    pub fn post(&mut self, config: &Config, route: &Route, letter: Letter, now: Time) -> Result<Entry> {
        let Letter { mut envelope, files, notify } = letter;
        let is_pull = envelope.is_pull();
        match (&files, &mut envelope.request) {
            (Some(files), Some(asking)) if is_pull => asking.uploads = Some(files.uploads()),
            _ => envelope.fetch = files.as_ref().map(Attached::offered),
        }
        let json = envelope.to_json();
        // The courier has yet to write the two machines' names into it.
        let names = if route.target == Target::Local { 0 } else { 128 * (1 + envelope.offered().len()) };
        if json.len() + names > config.max_msg_bytes {
            return Err(intake::too_large(config));
        }
        envelope.check()?;
        self.check_space(json.len() as u64, config.min_free_bytes)?;

        let line = self.line_to(route, "mail")?;
        let expires_at = envelope.deadline().unwrap_or(now + config.outbox_give_up.0);
        let seq = self.enqueue(line, &envelope.id, &json, Some(expires_at), now)?;
        if let Some(files) = &files {
            self.offer(&envelope.id, &route.target, files, false)?;
        }
        if let Some(deadline) = envelope.deadline() {
            self.open_outgoing(&envelope.id, deadline, notify)?;
        }
        if route.target == Target::Local {
            let accepted = self.accept(config, &Arrival::local(config, &envelope, now)?, now)?;
            self.delivered(seq, accepted.wake.as_ref(), now)?;
        }
        self.find_entry(envelope.id.as_str())
    }

    /// Responses have a line of their own, ignore quotas and never expire.
    pub(crate) fn queue_response(
        &mut self,
        route: &Route,
        id: &MessageId,
        json: &str,
        now: Time,
    ) -> Result<()> {
        let line = self.line_to(route, "responses")?;
        self.enqueue(line, id, json, None, now).map(drop)
    }

    pub(crate) fn enqueue(
        &mut self,
        line: LineId,
        id: &MessageId,
        json: &str,
        expires_at: Option<Time>,
        now: Time,
    ) -> Result<i64> {
        self.effects.outbox = true;
        self.run("UPDATE lines SET queued = queued + 1, kicks = kicks + 1 WHERE id = ?1", [line.0])?;
        self.run(
            "INSERT INTO outbox (id, line, state, created_at, expires_at, envelope) VALUES (?1, ?2, 'queued', ?3, ?4, ?5)",
            params![id, line.0, now.millis(), expires_at.map(Time::millis), json],
        )?;
        Ok(self.last_row())
    }

    /// Puts an entry that has ended back in its line, in its old place.
    pub fn retry(&mut self, config: &Config, entry: &Entry, now: Time) -> Result<()> {
        if entry.state == Delivery::Delivered {
            return Err(Code::WrongState.because(format!("{} was already delivered", entry.id())));
        }
        if entry.envelope.from.is_empty() {
            return Err(Code::NotFound.because(format!("{} has been pruned", entry.id())));
        }
        if entry.envelope.deadline().is_some_and(|deadline| now >= deadline) {
            return Err(Code::WrongState
                .because(format!("the deadline of {} has passed", entry.id()))
                .hint("send a new request"));
        }
        if entry.state != Delivery::Queued {
            if entry.envelope.file_count() > 0 {
                self.stop_offer_clock(entry.id())?;
            }
            let expires_at =
                entry.expires_at.map(|_| entry.envelope.deadline().unwrap_or(now + config.outbox_give_up.0));
            self.run(
                "UPDATE outbox SET state = 'queued', error = NULL, ended_at = NULL, expires_at = ?2 WHERE seq = ?1",
                (entry.seq, expires_at.map(Time::millis)),
            )?;
            self.note(entry.id(), Event::Retried, &format!("it had been {}", entry.state), now)?;
        }
        self.kick(Some(entry.line.id))
    }

    pub fn cancel(&mut self, entry: &Entry, now: Time) -> Result<()> {
        match entry.state {
            Delivery::Queued => self.end(entry.seq, Delivery::Cancelled, None, now),
            Delivery::Cancelled => Ok(()),
            state => Err(Code::WrongState.because(format!("{} is already {state}", entry.id()))),
        }
    }

    /// Asks for an attempt now, on one line or on all.
    pub fn kick(&mut self, line: Option<LineId>) -> Result<()> {
        self.effects.outbox = true;
        match line {
            Some(line) => self.run("UPDATE lines SET kicks = kicks + 1 WHERE id = ?1", [line.0]),
            None => self.run("UPDATE lines SET kicks = kicks + 1", []),
        }
        .map(drop)
    }

    /// Gives up on what has waited too long.
    pub fn expire_outbox(&mut self, now: Time) -> Result<()> {
        let sql = "SELECT o.seq, coalesce(l.error, o.error) FROM outbox o INDEXED BY outbox_expiry
            CROSS JOIN lines l ON l.id = o.line WHERE o.state = 'queued' AND o.expires_at <= ?1";
        for (seq, error) in
            self.all(sql, [now.millis()], |row| Ok((row.get(0)?, row.get::<Option<String>>(1)?)))?
        {
            self.end(seq, Delivery::Expired, error.as_deref(), now)?;
        }
        Ok(())
    }

    pub(crate) fn line_to(&mut self, route: &Route, lane: &str) -> Result<LineId> {
        let key = (route.target.to_string(), route.port, lane);
        let sql = "SELECT id FROM lines WHERE (target, port, lane) = (?1, ?2, ?3)";
        if let Some(id) = self.one(sql, key.clone(), |row| row.get(0))? {
            return Ok(LineId(id));
        }
        self.run("INSERT INTO lines (target, port, lane) VALUES (?1, ?2, ?3)", key)?;
        Ok(LineId(self.last_row()))
    }

    /// Proof of arrival outweighs a cancel or an expiry that came while the attempt was under way.
    pub(crate) fn delivered(&mut self, seq: i64, wake: Option<&WakeReport>, now: Time) -> Result<()> {
        let sql = "UPDATE outbox SET state = 'delivered', error = NULL, wake = coalesce(?2, wake), ended_at = ?3 WHERE seq = ?1";
        self.run(sql, (seq, wake.map(Json), now.millis()))?;
        self.follow_up(seq, true, now)
    }

    pub(crate) fn end(&mut self, seq: i64, state: Delivery, error: Option<&str>, now: Time) -> Result<()> {
        let sql =
            "UPDATE outbox SET state = ?2, error = ?3, ended_at = ?4 WHERE seq = ?1 AND state = 'queued'";
        if self.run(sql, (seq, <&str>::from(state), error, now.millis()))? > 0 {
            self.follow_up(seq, false, now)?;
        }
        Ok(())
    }

    /// An entry has left the queue, which matters to its files and its request.
    fn follow_up(&mut self, seq: i64, delivered: bool, now: Time) -> Result<()> {
        let sql = "SELECT id, EXISTS (SELECT 1 FROM offers WHERE id = o.id),
            EXISTS (SELECT 1 FROM requests WHERE id = o.id AND direction = 'outgoing') FROM outbox o WHERE seq = ?1";
        let Some((id, has_files, is_request)) =
            self.one(sql, [seq], |row| Ok((row.parse(0)?, row.get(1)?, row.get(2)?)))?
        else {
            return Ok(());
        };
        if has_files {
            self.start_offer_clock(&id, delivered, now)?;
        }
        if is_request { self.submission_ended(&id, now) } else { Ok(()) }
    }
}
