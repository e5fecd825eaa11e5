//! The asker's side: taking responses in, deciding when to poll, and telling the agent of the end.

use std::time::Duration;

use serde_json::value::RawValue;
use tailpost_config::wake::Decision;
use tailpost_config::{Config, Time, WakeLevel};

use super::{Direction, Request, RequestState};
use crate::envelope::Answering;
use crate::inbox::State;
use crate::intake::{Accepted, Arrival, Door, conflict, wrong_sender};
use crate::origin::same_name;
use crate::outbox::{Delivery, Entry, LineId, Route};
use crate::{Code, Db, Envelope, MessageId, Result, Tx};

/// How long after the deadline an answer made in time may still be on its way.
const IN_FLIGHT: Duration = Duration::from_secs(2);
/// A smaller difference between two clocks is not worth a mention.
const NOTABLE_SKEW: Duration = Duration::from_secs(5);

impl Db<'_> {
    /// The lines that have requests to ask about.
    pub fn polled_lines(&self) -> Result<Vec<crate::outbox::Line>> {
        self.lines_where("EXISTS (SELECT 1 FROM requests WHERE poll = l.id)")
    }

    /// A line's polled requests before the cursor, newest first.
    pub fn polled(&self, line: LineId, before: i64, limit: u32) -> Result<Vec<(i64, MessageId)>> {
        let sql =
            "SELECT rowid, id FROM requests WHERE poll = ?1 AND rowid < ?2 ORDER BY rowid DESC LIMIT ?3";
        self.all(sql, (line.0, before, limit), |row| Ok((row.get(0)?, row.parse(1)?)))
    }
}

impl Tx<'_> {
    pub(crate) fn open_outgoing(&mut self, id: &MessageId, deadline: Time, notify: bool) -> Result<()> {
        let mut request = Request::new(id, Direction::Outgoing, deadline);
        (request.notes.notify, request.due_at) = (notify, Some(deadline + IN_FLIGHT));
        self.save_request(&request)
    }

    /// A request's outbox entry has ended. If it may have arrived, there may be news to ask for.
    pub(crate) fn submission_ended(&mut self, id: &MessageId, now: Time) -> Result<()> {
        let (Some(mut request), Some(entry)) = (self.request(id, Direction::Outgoing)?, self.entry(id)?)
        else {
            return Ok(());
        };
        if !request.progress.state.is_final() {
            request.poll =
                (entry.may_have_arrived() && !request.notes.pushed && entry.line.route != Route::LOCAL)
                    .then_some(entry.line.id);
            request.due_at = if entry.may_have_arrived() { request.due_at } else { Some(now) };
        }
        self.save_request(&request)
    }

    /// The peer does not know the request, so asking again is pointless.
    pub fn stop_polling(&mut self, id: &MessageId) -> Result<()> {
        self.effects.requests = true;
        self.run("UPDATE requests SET poll = NULL WHERE id = ?1 AND direction = 'outgoing'", [id]).map(drop)
    }

    pub(super) fn tick_outgoing(&mut self, config: &Config, request: &mut Request, now: Time) -> Result<()> {
        let Some(entry) = self.entry(&request.id)?.filter(|_| !request.progress.state.is_final()) else {
            request.due_at = None;
            return Ok(());
        };
        let (timeout_at, give_up_at) =
            (request.deadline + IN_FLIGHT, request.deadline + config.outbox_give_up.0);
        if now >= timeout_at || (now >= request.deadline && !entry.may_have_arrived()) {
            request.progress.handle_timeout(request.deadline);
            // The way back may have closed since the receipt came, so a late result is asked for.
            let remote = entry.may_have_arrived() && entry.line.route != Route::LOCAL;
            request.poll = (remote && now < give_up_at).then_some(entry.line.id);
            request.due_at = request.poll.map(|_| give_up_at);
        } else {
            request.due_at = Some(timeout_at);
        }
        self.notify(config, request, &entry, now)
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
        let asked = response
            .reply_to
            .as_ref()
            .map(|id| Ok::<_, crate::Error>(self.request(id, Direction::Outgoing)?.zip(self.entry(id)?)));
        let asked = asked
            .transpose()?
            .flatten()
            .filter(|(_, entry)| entry.line.route.target.to_string() == origin.key);
        // Either machine may have been renamed since, so the request's own names count too.
        if !origin.is_sender(&response.from)
            && !asked.as_ref().is_some_and(|(_, entry)| same_name(&response.from, &entry.envelope.to))
        {
            return Err(wrong_sender(origin));
        }
        let mirrors = |request: &Envelope| {
            same_name(&response.to, &request.from)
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
        if arrival.door != Door::Own {
            // Responses ignore quotas, and may use half of the disk's reserve.
            self.check_space(arrival.json.len() as u64, config.min_free_bytes / 2)?;
        }
        let wake = Decision::as_requested(WakeLevel::None);
        self.insert(arrival, State::Response, &wake, now)?.ok_or_else(conflict)?;
        if entry.state != Delivery::Delivered {
            self.delivered(entry.seq, None, now)?;
        }
        if request.progress.handle_response(&response.id, answering.state, answering.seq, response.ts) {
            request.latest = Some(RawValue::from_string(arrival.json.clone())?);
        }
        let ahead = response.ts.since(now);
        request.notes.seconds_ahead =
            request.notes.seconds_ahead.max((ahead >= NOTABLE_SKEW).then(|| ahead.as_secs() + 1));
        request.notes.pushed |= arrival.door != Door::Polled;
        let is_final = request.progress.state.is_final();
        request.poll = (!is_final && arrival.door == Door::Polled).then_some(entry.line.id);
        request.due_at = request.due_at.filter(|_| !is_final);
        self.notify(config, &mut request, &entry, now)?;
        self.save_request(&request)?;
        Ok(Accepted::quiet(response.id.clone()))
    }

    /// Tells the asking agent of each new ending. The notice holds none of the peer's words.
    fn notify(&mut self, config: &Config, request: &mut Request, entry: &Entry, now: Time) -> Result<()> {
        let ending = match request.progress.state {
            state if state.is_final() => state.to_string(),
            _ if entry.never_arrived() => format!("never ran (it was {})", entry.state),
            RequestState::TimedOut => "timed out, and its outcome is unknown".into(),
            _ => return Ok(()),
        };
        if !request.notes.notify || request.notes.notified.as_ref() == Some(&ending) {
            return Ok(());
        }
        let (id, peer) = (&request.id, &entry.line.name);
        let text = format!("Request {id} to {peer}: {ending}. See `tailpost request status {id}`.");
        request.notes.notified = Some(ending);
        request.notes.notice =
            Some(self.give_notice(config, entry.envelope.from_agent.clone(), id, text, now)?);
        Ok(())
    }
}
