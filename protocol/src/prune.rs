//! Whether something that is finished may be removed. Pure; the times are arguments.

use sha2::{Digest, Sha256};
use tailpost_config::Time;

use crate::event::EventState;
use crate::outbox::{Delivery, LineKind};
use crate::work::State;

/// A received message or response.
#[derive(Clone, Copy, Debug)]
pub struct ReceivedFacts {
    pub state: State,
    /// When it was acked, or else when it came.
    pub settled_at: Time,
    /// It is a request that has neither a result nor a timeout.
    pub is_open_request: bool,
    /// It is a request, and one of its responses has yet to be pushed.
    pub has_queued_response: bool,
    /// For a response: the request of ours that it answers, unless that has gone.
    pub answers: Option<AskedFacts>,
}

/// An entry of the outbox.
#[derive(Clone, Copy, Debug)]
pub struct SentFacts {
    pub state: Delivery,
    pub ended_at: Time,
    /// `None` if its line is lost.
    pub line: Option<LineKind>,
    pub files: FilesOnOffer,
    /// If it is a tracked request.
    pub request: Option<AskedFacts>,
}

#[derive(Clone, Copy, Debug)]
pub enum FilesOnOffer {
    None,
    Until(Time),
    WithoutEnd,
}

/// One of our own requests.
#[derive(Clone, Copy, Debug)]
pub struct AskedFacts {
    pub deadline: Time,
    /// Something about it is still due.
    pub is_open: bool,
    /// By our clock. The result's own time is whatever the peer says.
    pub result_came_at: Option<Time>,
    /// A notice that only points to it has yet to be read.
    pub has_pending_notice: bool,
}

/// The payload of an event.
#[derive(Clone, Copy, Debug)]
pub struct EventFacts {
    pub state: EventState,
    pub received_at: Time,
}

impl ReceivedFacts {
    /// A message that is done or archived, and owes its asker nothing; or a response whose request is over.
    pub fn may_go(&self, cutoff: Time) -> bool {
        let is_finished = match self.state {
            State::Done => !self.has_queued_response,
            State::Archived => !self.has_queued_response && !self.is_open_request,
            State::Response => self.answers.is_none_or(|asked| {
                asked.result_came_at.is_some_and(|at| at < cutoff) && !asked.has_pending_notice
            }),
            State::Ready | State::Claimed | State::Held | State::Pruned => false,
        };
        is_finished && self.settled_at < cutoff
    }
}

impl SentFacts {
    /// A message that is over, and whose files nobody may still come for.
    pub fn may_go(&self, cutoff: Time, now: Time) -> bool {
        let is_over = match self.state {
            Delivery::Delivered | Delivery::Cancelled => true,
            // A failure stays listed, unless it is a response's: a peer can cause any number of those.
            Delivery::Refused | Delivery::Expired | Delivery::Held => self.line == Some(LineKind::Responses),
            Delivery::Queued => false,
        };
        let is_offered = match self.files {
            FilesOnOffer::None => false,
            FilesOnOffer::Until(end) => end > now,
            FilesOnOffer::WithoutEnd => true,
        };
        is_over
            && self.ended_at < cutoff
            && (!is_offered || self.state == Delivery::Cancelled)
            && self.request.is_none_or(|asked| asked.was_over_by(cutoff))
    }
}

impl AskedFacts {
    fn was_over_by(&self, cutoff: Time) -> bool {
        let has_ended = match self.result_came_at {
            Some(at) => at < cutoff,
            None => !self.is_open && self.deadline < cutoff,
        };
        has_ended && !self.has_pending_notice
    }
}

impl EventFacts {
    /// One that may yet be replayed keeps its payload.
    pub fn may_go(&self, cutoff: Time) -> bool {
        let is_settled =
            matches!(self.state, EventState::Routed | EventState::Dropped | EventState::Unmatched);
        is_settled && self.received_at < cutoff
    }
}

/// What is kept of a pruned envelope: a hash that does not depend on the order of its keys.
pub fn fingerprint(json: &str) -> String {
    let mut value: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
    value.sort_all_objects();
    data_encoding::HEXLOWER.encode(&Sha256::digest(value.to_string())[..16])
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Time = Time::from_millis(1000);
    const CUTOFF: Time = Time::from_millis(2000);
    const NOW: Time = Time::from_millis(3000);
    const ANSWERED: AskedFacts =
        AskedFacts { deadline: OLD, is_open: false, result_came_at: Some(OLD), has_pending_notice: false };
    const DONE: ReceivedFacts = ReceivedFacts {
        state: State::Done,
        settled_at: OLD,
        is_open_request: false,
        has_queued_response: false,
        answers: None,
    };
    const SENT: SentFacts = SentFacts {
        state: Delivery::Delivered,
        ended_at: OLD,
        line: Some(LineKind::Mail),
        files: FilesOnOffer::None,
        request: None,
    };

    #[test]
    fn a_message_stays_while_it_is_pending_or_owes_its_asker() {
        assert!(DONE.may_go(CUTOFF));
        for stays in [
            ReceivedFacts { settled_at: CUTOFF, ..DONE },
            ReceivedFacts { state: State::Held, ..DONE },
            ReceivedFacts { has_queued_response: true, ..DONE },
            ReceivedFacts { state: State::Archived, is_open_request: true, ..DONE },
        ] {
            assert!(!stays.may_go(CUTOFF), "{stays:?}");
        }
    }

    #[test]
    fn a_request_and_its_responses_stay_until_it_is_over_and_its_notice_is_read() {
        let may_go = |asked| {
            let response = ReceivedFacts { state: State::Response, answers: Some(asked), ..DONE };
            (SentFacts { request: Some(asked), ..SENT }.may_go(CUTOFF, NOW), response.may_go(CUTOFF))
        };
        assert_eq!(may_go(ANSWERED), (true, true));
        assert_eq!(may_go(AskedFacts { has_pending_notice: true, ..ANSWERED }), (false, false));
        assert_eq!(may_go(AskedFacts { result_came_at: Some(NOW), ..ANSWERED }), (false, false));
        assert_eq!(may_go(AskedFacts { result_came_at: None, is_open: true, ..ANSWERED }), (false, false));
        assert_eq!(may_go(AskedFacts { result_came_at: None, ..ANSWERED }), (true, false));
    }

    #[test]
    fn failed_mail_and_files_on_offer_stay() {
        let refused = SentFacts { state: Delivery::Refused, ..SENT };
        assert!(!refused.may_go(CUTOFF, NOW));
        assert!(SentFacts { line: Some(LineKind::Responses), ..refused }.may_go(CUTOFF, NOW));
        let offered = SentFacts { files: FilesOnOffer::Until(NOW), ..SENT };
        assert!(!offered.may_go(CUTOFF, CUTOFF));
        assert!(offered.may_go(CUTOFF, NOW));
        assert!(
            SentFacts { state: Delivery::Cancelled, files: FilesOnOffer::WithoutEnd, ..SENT }
                .may_go(CUTOFF, NOW)
        );
    }
}
