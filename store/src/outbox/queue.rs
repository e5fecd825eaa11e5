//! Putting mail in its line.

use tailpost_config::{Config, NodeId, Time};
use tailpost_protocol::envelope::{Attached, too_large};
use tailpost_protocol::outbox::{LineId, LineKind, Route, Target};
use tailpost_protocol::{Code, Envelope, LOCALHOST, Result};

use super::Entry;
use crate::Tx;
use crate::history::Occurrence;
use crate::intake::Arrival;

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
            return Err(too_large(config));
        }
        envelope.check()?;
        if envelope.ext.is_some() {
            tailpost_protocol::envelope::check_shape(&json)?;
        }
        self.check_space(json.len() as u64, config.min_free_bytes)?;

        let line = self.line_to(route, LineKind::Mail)?;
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
        let line = self.line_to(route, LineKind::Responses)?;
        self.enqueue(line, response, json, now + config.outbox_give_up.0, now).map(drop)
    }

    /// Each chat is a strand of its own.
    pub(crate) fn queue_greeting(
        &mut self,
        config: &Config,
        source: &str,
        chat: i64,
        greeting: &Envelope,
        now: Time,
    ) -> Result<()> {
        let route = Route { target: Target::Source(source.into()), port: 0 };
        self.queue_response(config, &route, greeting, &greeting.to_json(), now)?;
        let sql = "UPDATE outbox SET chat = ?2, strand = ?3 WHERE id = ?1";
        self.run(sql, (&greeting.id, chat, chat.to_string())).map(drop)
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
        self.feed_new_entry(&envelope.id)?;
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
            (&envelope.id, line.0, now.millis(), expires_at.millis(), json, strand),
        )?;
        Ok(self.last_row())
    }

    /// Moves undelivered mail to another node's line, with the offer of its files.
    pub fn readdress(&mut self, entry: &Entry, to: &NodeId, now: Time) -> Result<()> {
        if entry.line.is_for_responses {
            return Err(Code::WrongState.because("a response can go only to the node that asked"));
        }
        let route = Route { target: Target::Node(to.clone()), port: entry.line.route.port };
        let (old, new) = (entry.line.id.0, self.line_to(&route, LineKind::Mail)?.0);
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
        self.note(entry.id(), Occurrence::Retried, &detail, now)?;
        self.kick(Some(LineId(new)))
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

    pub(crate) fn line_to(&mut self, route: &Route, kind: LineKind) -> Result<LineId> {
        let key = (route.target.to_string(), route.port, <&str>::from(kind));
        let sql = "SELECT id FROM lines WHERE (target, port, kind) = (?1, ?2, ?3)";
        if let Some(id) = self.one(sql, key.clone(), |row| row.get(0))? {
            return Ok(LineId(id));
        }
        self.run("INSERT INTO lines (target, port, kind) VALUES (?1, ?2, ?3)", key)?;
        Ok(LineId(self.last_row()))
    }
}
