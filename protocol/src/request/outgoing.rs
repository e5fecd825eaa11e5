//! The asker's rules: when to poll, when a timeout is stored, and what the agent is told.
//!
//! Give each input to its `handle_*`, then call [`Request::poll_notice`], and save.

use std::time::Duration;

use tailpost_config::Time;

use super::ending::RequestEnding;
use super::model::{Direction, Request};
use crate::clock::IN_FLIGHT;
use crate::envelope::{Answering, RequestState};
use crate::outbox::{ArrivalEvidence, LineId};
use crate::{Code, Error, MessageId};

/// The longest that a peer is tried before a timeout is stored. A laptop that has just woken needs a while.
const LONGEST_ASKING: Duration = Duration::from_secs(30);
/// With no daemon, nothing may ask for a long time.
const LEAST_UNASKED: Duration = Duration::from_hours(1);
/// How many of a request's responses are kept besides its result. A newer one pushes out the oldest.
const MOST_KEPT: usize = 32;
/// A smaller difference between two clocks is not worth a mention.
const NOTABLE_SKEW: Duration = Duration::from_secs(5);

/// How the request itself has fared in the outbox.
#[derive(Clone, Copy, Debug)]
pub struct Outbound {
    pub line: LineId,
    /// It is for an agent on this machine.
    pub is_local: bool,
    pub evidence: ArrivalEvidence,
}

impl Outbound {
    /// The line to ask for news on, if another machine may have the request.
    fn peer(self) -> Option<LineId> {
        (self.evidence.may_have_arrived() && !self.is_local).then_some(self.line)
    }
}

/// A response, as far as the rules go by it.
#[derive(Clone, Copy, Debug)]
pub struct Heard<'a> {
    pub id: &'a MessageId,
    pub answering: Answering,
    /// By the answerer's clock.
    pub written_at: Time,
    /// We went and asked for it.
    pub is_polled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseError {
    /// It is a second result, or is numbered after the first.
    AfterResult,
}

impl From<ResponseError> for Error {
    fn from(ResponseError::AfterResult: ResponseError) -> Self {
        Code::Conflict.because("the request already has its result")
    }
}

impl Request {
    pub fn outgoing(id: &MessageId, deadline: Time, notify: bool) -> Self {
        let mut request = Self::new(id, Direction::Outgoing, deadline);
        request.notes.notify = notify;
        request.due_at = Some(deadline + IN_FLIGHT);
        request
    }

    /// It has left the outbox. If it may have arrived, there may be news to ask for.
    pub fn handle_submission_end(&mut self, sent: Outbound, now: Time) {
        if self.progress.state.is_final() {
            return;
        }
        self.poll = sent.peer().filter(|_| !self.notes.pushed || self.ask_until.is_some());
        if self.poll.is_none() {
            self.ask_until = None;
        }
        if !sent.evidence.may_have_arrived() {
            self.due_at = Some(now);
        }
    }

    /// The store has gone back. What the peer has pushed since will not come again, so it must be asked for.
    pub fn handle_restore(&mut self, sent: Outbound) {
        self.notes.pushed = false;
        self.notes.maybe_notified = self.notes.notify;
        if let Some(line) = sent.peer() {
            self.poll = Some(line);
            self.due_at = self.due_at.or(Some(self.deadline));
        }
    }

    /// `due_at` has come. `sent` is `None` if the outbox has lost it. A late result is sought for `give_up`.
    pub fn handle_due(&mut self, sent: Option<Outbound>, give_up: Duration, now: Time) {
        let Some(sent) = sent.filter(|_| !self.progress.state.is_final()) else {
            self.due_at = None;
            return;
        };
        let timeout_at = self.deadline + IN_FLIGHT;
        if now < self.deadline || (now < timeout_at && sent.evidence.may_have_arrived()) {
            self.due_at = Some(timeout_at);
        } else if sent.peer().is_some() && !self.progress.has_ended() && self.ask_until.is_none() {
            // The result may have been ready all along. The longer that we were away, the longer we try.
            self.ask_until = Some(now + now.since(timeout_at).min(LONGEST_ASKING));
            self.poll = sent.peer();
            self.due_at = Some((self.deadline + give_up).max(now + LEAST_UNASKED));
        } else {
            self.handle_timeout(sent, give_up, now);
        }
    }

    /// It is overdue, and there is nobody left to ask first.
    pub fn handle_timeout(&mut self, sent: Outbound, give_up: Duration, now: Time) {
        let give_up_at = self.deadline + give_up;
        self.progress.handle_timeout(self.deadline);
        // The way back may have closed since the receipt came, so a late result is asked for.
        self.poll = sent.peer().filter(|_| now < give_up_at);
        self.due_at = self.poll.map(|_| give_up_at);
        self.ask_until = None;
    }

    /// A new response, while there is no result. Gives whether it is now the latest.
    pub fn handle_response(&mut self, heard: Heard<'_>, sent: Outbound, now: Time) -> bool {
        let is_latest = self.apply(heard);
        let is_final = self.progress.state.is_final();
        let ahead = heard.written_at.since(now);
        if ahead >= NOTABLE_SKEW {
            self.notes.seconds_ahead = self.notes.seconds_ahead.max(Some(ahead.as_secs() + 1));
        }
        self.notes.pushed |= !heard.is_polled;
        if self.progress.has_ended() {
            self.ask_until = None;
        }
        self.poll = (!is_final && (heard.is_polled || self.ask_until.is_some())).then_some(sent.line);
        if is_final {
            self.due_at = None;
        }
        if let Some(refusal) = &mut self.notes.refusal {
            refusal.overcome = is_final;
        }
        is_latest
    }

    /// A response after the result. One that was only overtaken still tells a time. Gives whether it is a repeat.
    pub fn handle_overtaken(&mut self, heard: Heard<'_>) -> Result<bool, ResponseError> {
        if heard.answering.state.is_final() || heard.answering.seq > self.progress.seq {
            return Err(ResponseError::AfterResult);
        }
        let is_repeat = self.notes.overtaken.contains(heard.id);
        if !is_repeat && self.notes.overtaken.len() < MOST_KEPT {
            self.notes.overtaken.push(heard.id.clone());
        }
        self.apply(heard);
        Ok(is_repeat)
    }

    /// A response other than the result has been stored. Gives the one that must make room for it.
    pub fn handle_kept(&mut self, id: &MessageId) -> Option<MessageId> {
        self.notes.kept.push(id.clone());
        (self.notes.kept.len() > MOST_KEPT).then(|| self.notes.kept.remove(0))
    }

    /// The ending that the asking agent is now to be told of. It is not given twice in a row.
    pub fn poll_notice(&mut self, sent: Outbound) -> Option<RequestEnding> {
        let ending = match self.progress.state {
            state if state.is_final() => RequestEnding::Final(state),
            _ if sent.evidence.never_arrived() => RequestEnding::NeverRan(sent.evidence.state),
            _ if self.stands_refused() => RequestEnding::ResultRefused,
            RequestState::TimedOut => RequestEnding::TimedOut,
            _ => return None,
        };
        if !self.notes.notify || self.notes.notified == Some(ending) {
            return None;
        }
        self.notes.notified = Some(ending);
        Some(ending)
    }

    fn apply(&mut self, heard: Heard<'_>) -> bool {
        let given_at = self.notes.skew.our_time(heard.written_at);
        self.progress.handle_response(heard.id, heard.answering.state, heard.answering.seq, given_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::Delivery;

    const NOW: Time = Time::from_millis(1_798_903_296_000);
    const DEADLINE: Time = Time::from_millis(NOW.millis() + 60_000);
    const DAY: Duration = Duration::from_hours(24);
    const LINE: LineId = LineId(7);
    const DELIVERED: Outbound = left_as(Delivery::Delivered);

    const fn left_as(state: Delivery) -> Outbound {
        Outbound { line: LINE, is_local: false, evidence: ArrivalEvidence { state, maybe_delivered: false } }
    }

    fn asked() -> (MessageId, Request) {
        (MessageId::new(NOW), Request::outgoing(&MessageId::new(NOW), DEADLINE, true))
    }

    fn pushed(id: &MessageId, state: RequestState, seq: i64) -> Heard<'_> {
        Heard { id, answering: Answering { state, seq }, written_at: NOW, is_polled: false }
    }

    #[test]
    fn polling_stops_once_the_way_back_is_open() {
        let (id, mut request) = asked();
        request.handle_submission_end(DELIVERED, NOW);
        assert_eq!(request.poll, Some(LINE));
        let receipt = pushed(&id, RequestState::Received, 1);
        request.handle_response(Heard { is_polled: true, ..receipt }, DELIVERED, NOW);
        assert_eq!(request.poll, Some(LINE));
        request.handle_response(pushed(&id, RequestState::Running, 2), DELIVERED, NOW);
        assert_eq!(request.poll, None);
        request.handle_restore(DELIVERED);
        assert_eq!(request.poll, Some(LINE));
    }

    #[test]
    fn the_peer_is_asked_before_a_timeout_and_each_ending_is_told_once() {
        let ((id, mut request), overdue) = (asked(), DEADLINE + IN_FLIGHT);
        request.handle_due(Some(DELIVERED), DAY, overdue);
        assert_eq!((request.ask_until, request.poll_notice(DELIVERED)), (Some(overdue), None));
        request.handle_timeout(DELIVERED, DAY, overdue);
        assert_eq!((request.poll, request.due_at), (Some(LINE), Some(DEADLINE + DAY)));
        assert_eq!(request.poll_notice(DELIVERED), Some(RequestEnding::TimedOut));
        assert_eq!(request.poll_notice(DELIVERED), None);
        request.handle_response(pushed(&id, RequestState::Failed, 3), DELIVERED, overdue);
        assert_eq!(request.poll_notice(DELIVERED), Some(RequestEnding::Final(RequestState::Failed)));
        assert_eq!((request.poll, request.due_at), (None, None));
    }

    #[test]
    fn one_that_never_left_is_told_of_at_once() {
        let ((_, mut request), cancelled) = (asked(), left_as(Delivery::Cancelled));
        request.handle_submission_end(cancelled, NOW);
        assert_eq!((request.poll, request.due_at), (None, Some(NOW)));
        request.handle_due(Some(cancelled), DAY, NOW);
        assert_eq!(request.poll_notice(cancelled), Some(RequestEnding::NeverRan(Delivery::Cancelled)));
    }

    #[test]
    fn after_the_result_only_an_earlier_response_is_taken() {
        let (id, mut request) = asked();
        request.handle_response(pushed(&id, RequestState::Completed, 3), DELIVERED, NOW);
        assert_eq!(request.handle_overtaken(pushed(&id, RequestState::Running, 2)), Ok(false));
        assert_eq!(request.handle_overtaken(pushed(&id, RequestState::Running, 2)), Ok(true));
        for (state, seq) in [(RequestState::Running, 4), (RequestState::Failed, 2)] {
            assert_eq!(request.handle_overtaken(pushed(&id, state, seq)), Err(ResponseError::AfterResult));
        }
        assert_eq!(
            (request.progress.state, request.progress.started_at),
            (RequestState::Completed, Some(NOW))
        );
    }
}
