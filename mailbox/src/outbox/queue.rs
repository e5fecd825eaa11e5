//! Putting mail in the outbox, and the ways in which it leaves.

use rusqlite::params;
use tailpost_config::{Config, NodeId, Time};

use super::{Delivery, Entry, LineId, Route, Target};
use crate::aside::Kind;
use crate::envelope::LOCALHOST;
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
        if envelope.ext.is_some() {
            crate::envelope::check_shape(&json)?;
        }
        self.check_space(json.len() as u64, config.min_free_bytes)?;

        let line = self.line_to(route, "mail")?;
        let expires_at = envelope.deadline().unwrap_or(now + config.outbox_give_up.0);
        self.enqueue(line, &envelope, &json, expires_at, now)?;
        if let Some(files) = &files {
            self.offer(&envelope.id, &route.target, files, false)?;
        }
        if let Some(deadline) = envelope.deadline() {
            self.open_outgoing(&envelope.id, deadline, notify)?;
        }
        if route.target == Target::Local {
            let accepted = self.accept(config, &Arrival::local(config, &envelope, now)?, now)?;
            self.delivered(&envelope.id, accepted.wake.as_ref(), now)?;
        }
        self.find_entry(envelope.id.as_str())
    }

    /// Responses have a line of their own, and ignore quotas. One that expires can still be polled for.
    pub(crate) fn queue_response(
        &mut self,
        config: &Config,
        route: &Route,
        response: &Envelope,
        json: &str,
        now: Time,
    ) -> Result<()> {
        let line = self.line_to(route, "responses")?;
        self.enqueue(line, response, json, now + config.outbox_give_up.0, now).map(drop)
    }

    pub(crate) fn enqueue(
        &mut self,
        line: LineId,
        envelope: &Envelope,
        json: &str,
        expires_at: Time,
        now: Time,
    ) -> Result<i64> {
        self.effects.outbox = true;
        let strand = match &envelope.reply_to {
            Some(request) if envelope.response.is_some() => request.to_string(),
            _ => envelope.agent_name().map_or_default(|agent| agent.to_string()),
        };
        self.run(
            "UPDATE lines SET queued = queued + 1, kicks = kicks + 1, retired = 0 WHERE id = ?1",
            [line.0],
        )?;
        self.run(
            "INSERT INTO outbox (id, line, state, created_at, expires_at, envelope, strand) VALUES (?1, ?2, 'queued', ?3, ?4, ?5, ?6)",
            params![envelope.id, line.0, now.millis(), expires_at.millis(), json, strand],
        )?;
        Ok(self.last_row())
    }

    /// Puts an entry that has ended back in its line, in its old place.
    pub fn retry(&mut self, config: &Config, entry: &Entry, now: Time) -> Result<()> {
        if entry.state == Delivery::Delivered {
            return Err(Code::WrongState.because(format!("{} was already delivered", entry.id())));
        }
        if let Some(fault) = &entry.fault {
            return Err(Code::WrongState
                .because(format!("{} cannot be read: {fault}", entry.id()))
                .hint("send it anew"));
        }
        if entry.envelope.from.is_empty() {
            return Err(Code::NotFound.because(format!("{} has been pruned", entry.id())));
        }
        if entry.deadline().is_some_and(|deadline| now >= deadline) {
            return Err(Code::WrongState
                .because(format!("the deadline of {} has passed", entry.id()))
                .hint("send a new request"));
        }
        if entry.state != Delivery::Queued {
            if entry.envelope.file_count() > 0 {
                self.stop_offer_clock(entry.id())?;
            }
            let expires_at = entry.deadline().unwrap_or(now + config.outbox_give_up.0);
            self.run(
                "UPDATE outbox SET state = 'queued', error = NULL, ended_at = NULL, expires_at = ?2 WHERE seq = ?1",
                (entry.seq, expires_at.millis()),
            )?;
            self.note(entry.id(), Event::Retried, &format!("it had been {}", entry.state), now)?;
        }
        self.kick(Some(entry.line.id))
    }

    /// Moves undelivered mail to another node's line, with the offer of its files.
    pub fn readdress(&mut self, entry: &Entry, to: &NodeId, now: Time) -> Result<()> {
        if entry.line.is_for_responses {
            return Err(Code::WrongState.because("a response can go only to the node that asked"));
        }
        let route = Route { target: Target::Node(to.clone()), port: entry.line.route.port };
        let (old, new) = (entry.line.id.0, self.line_to(&route, "mail")?.0);
        let envelope = Envelope { from: LOCALHOST.into(), to: LOCALHOST.into(), ..entry.envelope.clone() };
        self.run(
            "UPDATE lines SET queued = queued + iif(id = ?2, 1, -1) WHERE id IN (?1, ?2)
            AND (SELECT state FROM outbox WHERE seq = ?3) = 'queued'",
            (old, new, entry.seq),
        )?;
        let sql = "UPDATE outbox SET line = ?2, envelope = ?3, error = NULL WHERE seq = ?1";
        self.run(sql, (entry.seq, new, envelope.to_json()))?;
        self.run("UPDATE offers SET target = ?2 WHERE id = ?1", (entry.id(), route.target.to_string()))?;
        self.run("UPDATE requests SET poll = ?3 WHERE id = ?1 AND poll = ?2", (entry.id(), old, new))?;
        let detail = format!("it was for {}, and is now for {}", entry.line.route.target, route.target);
        self.note(entry.id(), Event::Retried, &detail, now)?;
        self.kick(Some(LineId(new)))
    }

    pub fn cancel(&mut self, entry: &Entry, now: Time) -> Result<()> {
        match entry.state {
            Delivery::Queued | Delivery::Held => self.end(entry.id(), Delivery::Cancelled, None, now),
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
        let sql = "SELECT o.seq, o.id, coalesce(o.error, l.error) FROM outbox o INDEXED BY outbox_expiry
            LEFT JOIN lines l ON l.id = o.line WHERE o.state = 'queued' AND o.expires_at <= ?1";
        let read = |row: crate::store::Row<'_>| {
            Ok((row.get(0)?, row.parse(1), row.get::<Option<String>>(2).unwrap_or_default()))
        };
        for (seq, id, error) in self.all(sql, [now.millis()], read)? {
            match id {
                Ok(id) => self.end(&id, Delivery::Expired, error.as_deref(), now)?,
                Err(error) => self.put_aside(Kind::Sent, seq, &error, now)?,
            }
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
    /// It goes by the id, because the entry may have been pruned since, and its row given to another.
    pub(crate) fn delivered(&mut self, id: &MessageId, wake: Option<&WakeReport>, now: Time) -> Result<()> {
        let sql = "UPDATE outbox SET state = 'delivered', error = NULL, wake = coalesce(?2, wake), ended_at = ?3 WHERE id = ?1";
        self.run(sql, (id, wake.map(Json), now.millis()))?;
        self.follow_up(id, true, now)
    }

    pub(crate) fn end(
        &mut self,
        id: &MessageId,
        state: Delivery,
        error: Option<&str>,
        now: Time,
    ) -> Result<()> {
        let sql = "UPDATE outbox SET state = ?2, error = ?3, ended_at = ?4 WHERE id = ?1 AND state IN ('queued', 'held')";
        if self.run(sql, (id, <&str>::from(state), error, now.millis()))? > 0 {
            self.follow_up(id, false, now)?;
        }
        Ok(())
    }

    /// An entry has left the queue, which matters to its files and its request.
    fn follow_up(&mut self, id: &MessageId, delivered: bool, now: Time) -> Result<()> {
        let sql = "SELECT EXISTS (SELECT 1 FROM offers WHERE id = ?1),
            (SELECT rowid FROM requests WHERE id = ?1 AND direction = 'outgoing')";
        let (has_files, request) =
            self.one(sql, [id], |row| Ok((row.get(0)?, row.get(1)?)))?.unwrap_or((false, None));
        if has_files {
            self.start_offer_clock(id, delivered, now)?;
        }
        let Some(row) = request else { return Ok(()) };
        // It writes once, and last, so a failure leaves nothing to undo.
        match self.submission_ended(id, now) {
            Err(error) if error.is_isolated() => self.put_aside(Kind::Request, row, &error, now),
            ended => ended,
        }
    }
}
