//! The asker's side: its rules, applied to stored requests and to the responses that come in.

use serde_json::value::RawValue;
use tailpost_config::wake::Decision;
use tailpost_config::{Config, Time, WakeLevel};
use tailpost_protocol::envelope::{Answering, RequestState};
use tailpost_protocol::outbox::{Delivery, LineId, Route};
use tailpost_protocol::request::{Direction, Heard, Outbound, Request};
use tailpost_protocol::work::State;
use tailpost_protocol::{Code, Envelope, MessageId, Result, same_name, unreadable_json};

use crate::aside::Kind;
use crate::db::Meta;
use crate::intake::{Accepted, Arrival, Door, conflict, wrong_sender};
use crate::outbox::{Entry, Line};
use crate::restore::Restored;
use crate::{Db, Tx};

impl Entry {
    pub(super) fn outbound(&self) -> Outbound {
        Outbound { line: self.line.id, is_local: self.line.route == Route::LOCAL, evidence: self.evidence() }
    }
}

impl Db<'_> {
    /// The lines that have requests to ask about.
    pub fn polled_lines(&self) -> Result<Vec<Line>> {
        self.lines_where("EXISTS (SELECT 1 FROM requests WHERE poll = l.id)")
    }

    /// A line's polled requests before the cursor, newest first.
    pub fn polled(&self, line: LineId, before: i64, limit: u32) -> Result<Vec<(i64, MessageId)>> {
        let sql =
            "SELECT rowid, id FROM requests WHERE poll = ?1 AND rowid < ?2 ORDER BY rowid DESC LIMIT ?3";
        self.all_readable(sql, (line.0, before, limit), |row| Ok((row.get(0)?, row.parse(1)?)))
    }

    /// The lines that have overdue requests whose timeouts wait for the peer's word.
    pub fn lines_to_ask(&self) -> Result<Vec<Line>> {
        self.lines_where(
            "l.id IN (SELECT poll FROM requests INDEXED BY requests_to_ask WHERE ask_until IS NOT NULL)",
        )
    }

    /// The first of those requests in one line.
    pub fn to_ask(&self, line: LineId) -> Result<Vec<MessageId>> {
        let sql = "SELECT id FROM requests INDEXED BY requests_to_ask WHERE poll = ?1 AND ask_until IS NOT NULL ORDER BY ask_until LIMIT 256";
        self.all_readable(sql, [line.0], |row| row.parse(0))
    }
}

impl Tx<'_> {
    pub(crate) fn open_outgoing(&mut self, id: &MessageId, deadline: Time, notify: bool) -> Result<()> {
        self.save_request(&Request::outgoing(id, deadline, notify))
    }

    /// A request's outbox entry has ended.
    pub(crate) fn submission_ended(&mut self, id: &MessageId, now: Time) -> Result<()> {
        let (Some(mut request), Some(entry)) = (self.request(id, Direction::Outgoing)?, self.entry(id)?)
        else {
            return Ok(());
        };
        request.handle_submission_end(entry.outbound(), now);
        self.save_request(&request)
    }

    /// The peer does not know the request, so asking again is pointless.
    pub fn stop_polling(&mut self, id: &MessageId) -> Result<()> {
        self.effects.requests = true;
        self.run(
            "UPDATE requests SET poll = NULL WHERE id = ?1 AND direction = 'outgoing' AND ask_until IS NULL",
            [id],
        )
        .map(drop)
    }

    pub(super) fn outgoing_due(&mut self, config: &Config, request: &mut Request, now: Time) -> Result<()> {
        let entry = self.entry(&request.id)?;
        request.handle_due(entry.as_ref().map(Entry::outbound), config.outbox_give_up.0, now);
        match entry {
            Some(entry) => self.notify(config, request, &entry, now),
            None => Ok(()),
        }
    }

    /// The peer has been asked about an overdue request, and has given no result, or no answer at all.
    pub fn asked_in_vain(
        &mut self,
        config: &Config,
        id: &MessageId,
        has_answered: bool,
        now: Time,
    ) -> Result<()> {
        let sql = "SELECT rowid FROM requests WHERE id = ?1 AND direction = 'outgoing' AND ask_until <= ?2";
        let until = if has_answered { i64::MAX } else { now.millis() };
        let Some(row) = self.one(sql, (id, until), |row| row.get(0))? else { return Ok(()) };
        self.advance((Kind::Request, row), now, |tx| {
            let (mut request, entry) = (tx.request_at(row)?, tx.find_entry(id.as_str())?);
            request.handle_timeout(entry.outbound(), config.outbox_give_up.0, now);
            tx.notify(config, &mut request, &entry, now)?;
            tx.save_request(&request)
        })
        .map(drop)
    }

    /// Takes in a response, pushed or polled. It wakes nobody and causes no response.
    pub(crate) fn accept_response(
        &mut self,
        config: &Config,
        arrival: &Arrival,
        answering: Answering,
        now: Time,
    ) -> Result<Accepted> {
        let (response, origin) = (&arrival.envelope, &arrival.origin);
        let asked = match &response.reply_to {
            Some(id) => self.request(id, Direction::Outgoing)?.zip(self.entry(id)?),
            None => None,
        };
        let asked = asked.filter(|(_, entry)| entry.line.route.target.to_string() == origin.key);
        // Either machine may have been renamed since, so the request's own names count too.
        if !origin.is_sender(&response.from)
            && !asked.as_ref().is_some_and(|(_, entry)| same_name(&response.from, &entry.envelope.to))
        {
            return Err(wrong_sender(origin));
        }
        let mirrors = |request: &Envelope| {
            // A restored store may have the request as it was before it was addressed.
            (same_name(&response.to, &request.from)
                || (!request.is_addressed() && origin.is_receiver(&response.to)))
                && response.agent == request.from_agent
                && response.from_agent == request.agent
        };
        let Some((mut request, entry)) = asked.filter(|(_, entry)| mirrors(&entry.envelope)) else {
            return Err(
                Code::Conflict.because("response sender or agent does not match the original request")
            );
        };
        if let Some(repeat) = self.repeat_of(arrival)? {
            return Ok(repeat);
        }
        let heard = Heard {
            id: &response.id,
            answering,
            written_at: response.ts,
            is_polled: arrival.door == Door::Polled,
        };
        if request.progress.state.is_final() {
            let duplicate = request.handle_overtaken(heard)?;
            self.save_request(&request)?;
            return Ok(Accepted { duplicate, ..Accepted::quiet(response.id.clone()) });
        }
        self.keep_response(config, &mut request, arrival, answering.state, now)?;
        if entry.state != Delivery::Delivered {
            self.delivered(entry.id(), None, now)?;
        }
        if request.handle_response(heard, entry.outbound(), now) {
            request.latest = Some(RawValue::from_string(arrival.json.clone()).map_err(unreadable_json)?);
        }

        self.notify(config, &mut request, &entry, now)?;
        self.save_request(&request)?;
        Ok(Accepted::quiet(response.id.clone()))
    }

    fn keep_response(
        &mut self,
        config: &Config,
        request: &mut Request,
        arrival: &Arrival,
        state: RequestState,
        now: Time,
    ) -> Result<()> {
        let (response, size) = (&arrival.envelope, arrival.json.len() as u64);
        if arrival.door != Door::Own {
            tailpost_protocol::envelope::check_total(config, response.file_bytes())?;
            // We asked for it, so no quota keeps a result out, and it may use half of the disk's reserve.
            self.check_space(size, config.min_free_bytes / 2)?;
            if !state.is_final() {
                self.check_share(config, &arrival.origin.key, size)?;
            }
        }
        let wake = Decision::as_requested(WakeLevel::None);
        let seq = self.insert(arrival, State::Response, &wake, now)?.ok_or_else(conflict)?;
        if state.is_final() {
            return Ok(());
        }
        if response.file_count() > 0 {
            self.leave_unheeded(seq)?;
        }
        if let Some(oldest) = request.handle_kept(&response.id) {
            self.forget_response(&oldest)?;
        }
        Ok(())
    }

    /// Tells the asking agent of each new ending. The notice holds none of the peer's words.
    pub(super) fn notify(
        &mut self,
        config: &Config,
        request: &mut Request,
        entry: &Entry,
        now: Time,
    ) -> Result<()> {
        let Some(ending) = request.poll_notice(entry.outbound()) else { return Ok(()) };
        let (id, peer) = (&request.id, &entry.line.name);
        let text = format!("Request {id} to {peer}: {ending}. See `tailpost request status {id}`.");

        let notice = self.give_notice(config, entry.envelope.from_agent.clone(), id, text, now)?;
        if request.notes.maybe_notified
            && self.meta::<Restored>(Meta::Restored)?.is_some_and(|it| !it.released)
        {
            self.hold_arrival(self.find_message(notice.as_str())?.seq, now)?;
        }
        request.notes.notice = Some(notice);
        Ok(())
    }
}
