//! The asker's side: taking responses in, deciding when to poll, and telling the agent of the end.

use std::time::Duration;

use serde_json::value::RawValue;
use tailpost_config::wake::Decision;
use tailpost_config::{Config, Time, WakeLevel};

use super::clock::IN_FLIGHT;
use super::{Direction, Request, RequestState};
use crate::aside::Kind;
use crate::envelope::Answering;
use crate::inbox::State;
use crate::intake::{Accepted, Arrival, Door, conflict, wrong_sender};
use crate::origin::same_name;
use crate::outbox::{Delivery, Entry, LineId, Route};
use crate::restore::Restored;
use crate::store::Meta;
use crate::{Code, Db, Envelope, MessageId, Result, Tx};

/// The longest that a peer is tried before a timeout is stored. A laptop that has just woken needs a while.
const LONGEST_ASKING: Duration = Duration::from_secs(30);
/// With no daemon, nothing may ask for a long time.
const LEAST_UNASKED: Duration = Duration::from_hours(1);
/// How many of a request's responses are kept besides its result. A newer one pushes out the oldest.
const MOST_KEPT: usize = 32;
/// A smaller difference between two clocks is not worth a mention.
const NOTABLE_SKEW: Duration = Duration::from_secs(5);

/// Whether another machine may have the request.
fn is_with_peer(entry: &Entry) -> bool {
    entry.may_have_arrived() && entry.line.route != Route::LOCAL
}

fn store_timeout(config: &Config, request: &mut Request, entry: &Entry, now: Time) {
    let give_up_at = request.deadline + config.outbox_give_up.0;
    request.progress.handle_timeout(request.deadline);
    // The way back may have closed since the receipt came, so a late result is asked for.
    request.poll = (is_with_peer(entry) && now < give_up_at).then_some(entry.line.id);
    request.due_at = request.poll.map(|_| give_up_at);
    request.ask_until = None;
}

impl Db<'_> {
    /// The lines that have requests to ask about.
    pub fn polled_lines(&self) -> Result<Vec<crate::outbox::Line>> {
        self.lines_where("EXISTS (SELECT 1 FROM requests WHERE poll = l.id)")
    }

    /// A line's polled requests before the cursor, newest first.
    pub fn polled(&self, line: LineId, before: i64, limit: u32) -> Result<Vec<(i64, MessageId)>> {
        let sql =
            "SELECT rowid, id FROM requests WHERE poll = ?1 AND rowid < ?2 ORDER BY rowid DESC LIMIT ?3";
        self.all_readable(sql, (line.0, before, limit), |row| Ok((row.get(0)?, row.parse(1)?)))
    }

    /// The lines that have overdue requests whose timeouts wait for the peer's word.
    pub fn lines_to_ask(&self) -> Result<Vec<crate::outbox::Line>> {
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
            request.poll = (is_with_peer(&entry) && (!request.notes.pushed || request.ask_until.is_some()))
                .then_some(entry.line.id);
            request.ask_until = request.ask_until.filter(|_| request.poll.is_some());
            request.due_at = if entry.may_have_arrived() { request.due_at } else { Some(now) };
        }
        self.save_request(&request)
    }

    /// What the peer has pushed since will not come again, so it must be asked for.
    pub(super) fn doubt_outgoing(&mut self, request: &mut Request) -> Result<()> {
        let entry = self.find_entry(request.id.as_str())?;
        (request.notes.pushed, request.notes.maybe_notified) = (false, request.notes.notify);
        if is_with_peer(&entry) {
            request.poll = Some(entry.line.id);
            request.due_at = request.due_at.or(Some(request.deadline));
        }
        Ok(())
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

    pub(super) fn tick_outgoing(&mut self, config: &Config, request: &mut Request, now: Time) -> Result<()> {
        let Some(entry) = self.entry(&request.id)?.filter(|_| !request.progress.state.is_final()) else {
            request.due_at = None;
            return Ok(());
        };
        let timeout_at = request.deadline + IN_FLIGHT;
        if now < request.deadline || (now < timeout_at && entry.may_have_arrived()) {
            request.due_at = Some(timeout_at);
        } else if is_with_peer(&entry) && !request.progress.has_ended() && request.ask_until.is_none() {
            // The result may have been ready all along. The longer that we were away, the longer we try.
            request.ask_until = Some(now + now.since(timeout_at).min(LONGEST_ASKING));
            request.poll = Some(entry.line.id);
            request.due_at = Some((request.deadline + config.outbox_give_up.0).max(now + LEAST_UNASKED));
        } else {
            store_timeout(config, request, &entry, now);
        }
        self.notify(config, request, &entry, now)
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
            store_timeout(config, &mut request, &entry, now);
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
        if request.progress.state.is_final() {
            return self.accept_overtaken(request, response, answering);
        }
        self.keep_response(config, &mut request, arrival, answering.state, now)?;
        if entry.state != Delivery::Delivered {
            self.delivered(entry.id(), None, now)?;
        }
        let given_at = request.notes.skew.our_time(response.ts);
        if request.progress.handle_response(&response.id, answering.state, answering.seq, given_at) {
            request.latest = Some(RawValue::from_string(arrival.json.clone())?);
        }
        let ahead = response.ts.since(now);
        request.notes.seconds_ahead =
            request.notes.seconds_ahead.max((ahead >= NOTABLE_SKEW).then(|| ahead.as_secs() + 1));
        request.notes.pushed |= arrival.door != Door::Polled;
        let is_final = request.progress.state.is_final();
        request.ask_until = request.ask_until.filter(|_| !request.progress.has_ended());
        request.poll = (!is_final && (arrival.door == Door::Polled || request.ask_until.is_some()))
            .then_some(entry.line.id);
        request.due_at = request.due_at.filter(|_| !is_final);
        if let Some(refusal) = &mut request.notes.refusal {
            refusal.overcome = is_final;
        }
        self.notify(config, &mut request, &entry, now)?;
        self.save_request(&request)?;
        Ok(Accepted::quiet(response.id.clone()))
    }

    /// After the result nothing more is stored. An earlier response that it has overtaken still tells a time.
    fn accept_overtaken(
        &mut self,
        mut request: Request,
        response: &Envelope,
        answering: Answering,
    ) -> Result<Accepted> {
        if answering.state.is_final() || answering.seq > request.progress.seq {
            return Err(Code::Conflict.because("the request already has its result"));
        }
        let overtaken = &mut request.notes.overtaken;
        let duplicate = overtaken.contains(&response.id);
        if !duplicate && overtaken.len() < MOST_KEPT {
            overtaken.push(response.id.clone());
        }
        let given_at = request.notes.skew.our_time(response.ts);
        request.progress.handle_response(&response.id, answering.state, answering.seq, given_at);
        self.save_request(&request)?;
        Ok(Accepted { duplicate, ..Accepted::quiet(response.id.clone()) })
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
            crate::files::check_total(config, response.file_bytes())?;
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
        request.notes.kept.push(response.id.clone());
        if request.notes.kept.len() > MOST_KEPT {
            self.forget_response(&request.notes.kept.remove(0))?;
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
        let ending = match request.progress.state {
            state if state.is_final() => state.to_string(),
            _ if entry.never_arrived() => format!("never ran (it was {})", entry.state),
            _ if request.stands_refused() => "this machine has refused its result".into(),
            RequestState::TimedOut => "timed out, and its outcome is unknown".into(),
            _ => return Ok(()),
        };
        if !request.notes.notify || request.notes.notified.as_ref() == Some(&ending) {
            return Ok(());
        }
        let (id, peer) = (&request.id, &entry.line.name);
        let text = format!("Request {id} to {peer}: {ending}. See `tailpost request status {id}`.");
        request.notes.notified = Some(ending);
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
