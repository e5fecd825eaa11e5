//! How one message leaves the outbox, and comes back into it. Pure; the time is an argument.

use std::time::Duration;

use tailpost_config::Time;

use super::{Delivery, Verdict};
use crate::{Code, Error, MessageId};

/// Where one sent message stands.
///
/// Each attempt's answer goes to [`Self::handle_verdict`]. The other inputs may come at any moment, also
/// while an attempt is under way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transit {
    pub state: Delivery,
    /// An attempt may have arrived. It is set before each one starts.
    pub maybe_delivered: bool,
    pub attempts: u32,
    pub error: Option<String>,
    pub expires_at: Option<Time>,
    pub ended_at: Option<Time>,
}

/// What an input has done to a [`Transit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Movement {
    Stayed,
    /// It is still queued, after an attempt that failed.
    SetBack,
    Arrived,
    /// It has left the queue with no proof of arrival.
    Ended,
    Requeued,
}

/// One attempt, as it was when it started.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    pub number: u32,
    /// An earlier one may have arrived.
    pub doubtful: bool,
}

/// What a retry must know of the message itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct RetryFacts<'a> {
    /// Why it cannot be read.
    pub fault: Option<&'a str>,
    pub is_pruned: bool,
    /// A tracked request's, by our clock.
    pub deadline: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RetryError {
    /// It has arrived.
    Delivered(MessageId),
    /// What is stored is no longer an envelope, for this reason.
    Unreadable(MessageId, String),
    /// Only its receipt is left.
    Pruned(MessageId),
    /// It is a request whose deadline has passed.
    Overdue(MessageId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CancelError {
    /// It has ended in this other way.
    Ended(MessageId, Delivery),
}

impl From<RetryError> for Error {
    fn from(error: RetryError) -> Self {
        match error {
            RetryError::Delivered(id) => Code::WrongState.because(format!("{id} was already delivered")),
            RetryError::Unreadable(id, fault) => {
                Code::WrongState.because(format!("{id} cannot be read: {fault}")).hint("send it anew")
            }
            RetryError::Pruned(id) => Code::NotFound.because(format!("{id} has been pruned")),
            RetryError::Overdue(id) => Code::WrongState
                .because(format!("the deadline of {id} has passed"))
                .hint("send a new request"),
        }
    }
}

impl From<CancelError> for Error {
    fn from(CancelError::Ended(id, state): CancelError) -> Self {
        Code::WrongState.because(format!("{id} is already {state}"))
    }
}

impl Transit {
    pub fn handle_verdict(&mut self, attempt: Dispatch, verdict: &Verdict, now: Time) -> Movement {
        // A refusal speaks only for its own attempt, and another courier may have started one since.
        let was_only_chance = !attempt.doubtful && attempt.number == self.attempts;
        if was_only_chance && matches!(verdict, Verdict::Refused(_) | Verdict::Later(_)) {
            self.maybe_delivered = false;
        }
        match verdict {
            Verdict::Delivered(_) => self.handle_arrival(now),
            Verdict::Refused(error) => self.handle_end(Delivery::Refused, Some(error), now),
            Verdict::Later(error) | Verdict::Unknown(error) if self.state == Delivery::Queued => {
                self.error = Some(error.clone());
                Movement::SetBack
            }
            Verdict::Later(_) | Verdict::Unknown(_) => Movement::Stayed,
        }
    }

    /// Proof of arrival outweighs a cancel or an expiry that came while the attempt was under way.
    pub fn handle_arrival(&mut self, now: Time) -> Movement {
        self.state = Delivery::Delivered;
        self.error = None;
        self.ended_at = Some(now);
        Movement::Arrived
    }

    /// A refusal, an expiry or a cancel. The first ending stands.
    pub fn handle_end(&mut self, ending: Delivery, error: Option<&str>, now: Time) -> Movement {
        if !matches!(self.state, Delivery::Queued | Delivery::Held) {
            return Movement::Stayed;
        }
        self.state = ending;
        self.error = error.map(Into::into);
        self.ended_at = Some(now);
        Movement::Ended
    }

    pub fn handle_cancel(&mut self, id: &MessageId, now: Time) -> Result<Movement, CancelError> {
        match self.state {
            Delivery::Queued | Delivery::Held | Delivery::Cancelled => {
                Ok(self.handle_end(Delivery::Cancelled, None, now))
            }
            Delivery::Delivered | Delivery::Refused | Delivery::Expired => {
                Err(CancelError::Ended(id.clone(), self.state))
            }
        }
    }

    /// Queues it again until its deadline, or else for `give_up`. A doubt about earlier attempts stays.
    pub fn handle_retry(
        &mut self,
        id: &MessageId,
        facts: RetryFacts<'_>,
        give_up: Duration,
        now: Time,
    ) -> Result<Movement, RetryError> {
        if self.state == Delivery::Delivered {
            return Err(RetryError::Delivered(id.clone()));
        }
        if let Some(fault) = facts.fault {
            return Err(RetryError::Unreadable(id.clone(), fault.into()));
        }
        if facts.is_pruned {
            return Err(RetryError::Pruned(id.clone()));
        }
        if facts.deadline.is_some_and(|deadline| now >= deadline) {
            return Err(RetryError::Overdue(id.clone()));
        }
        if self.state == Delivery::Queued {
            return Ok(Movement::Stayed);
        }
        self.state = Delivery::Queued;
        self.error = None;
        self.ended_at = None;
        self.expires_at = Some(facts.deadline.unwrap_or(now + give_up));
        Ok(Movement::Requeued)
    }
}

/// What the outbox can prove of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArrivalEvidence {
    pub state: Delivery,
    pub maybe_delivered: bool,
}

impl ArrivalEvidence {
    pub fn may_have_arrived(self) -> bool {
        self.state == Delivery::Delivered || self.maybe_delivered
    }

    /// It has left the queue, and certainly did not arrive.
    pub fn never_arrived(self) -> bool {
        self.state != Delivery::Queued && !self.may_have_arrived()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time::from_millis(1_798_903_296_000);
    const DAY: Duration = Duration::from_hours(24);
    const FIRST: Dispatch = Dispatch { number: 1, doubtful: false };

    fn under_way(attempts: u32) -> Transit {
        Transit {
            state: Delivery::Queued,
            maybe_delivered: true,
            attempts,
            error: None,
            expires_at: Some(NOW),
            ended_at: None,
        }
    }

    #[test]
    fn a_refusal_clears_the_doubt_only_if_no_other_attempt_can_have_arrived() {
        let doubt_after = |attempts, attempt, verdict: fn(String) -> Verdict| {
            let mut transit = under_way(attempts);
            transit.handle_verdict(attempt, &verdict("no".into()), NOW);
            transit.maybe_delivered
        };
        assert!(!doubt_after(1, FIRST, Verdict::Refused));
        assert!(!doubt_after(1, FIRST, Verdict::Later));
        assert!(doubt_after(1, FIRST, Verdict::Unknown));
        assert!(doubt_after(2, FIRST, Verdict::Refused));
        assert!(doubt_after(2, Dispatch { number: 2, doubtful: true }, Verdict::Refused));
    }

    #[test]
    fn only_proof_of_arrival_outweighs_a_cancel() {
        let (id, mut transit) = (MessageId::new(NOW), under_way(1));
        assert_eq!(transit.handle_cancel(&id, NOW), Ok(Movement::Ended));
        assert_eq!(transit.handle_cancel(&id, NOW), Ok(Movement::Stayed));
        assert_eq!(transit.handle_verdict(FIRST, &Verdict::Refused("no".into()), NOW), Movement::Stayed);
        assert_eq!(transit.state, Delivery::Cancelled);
        assert_eq!(transit.handle_verdict(FIRST, &Verdict::Delivered(None), NOW), Movement::Arrived);
        assert_eq!(transit.handle_cancel(&id, NOW), Err(CancelError::Ended(id, Delivery::Delivered)));
    }

    #[test]
    fn a_retry_keeps_the_doubt_and_the_deadline() {
        let (id, mut transit) = (MessageId::new(NOW), under_way(1));
        transit.handle_end(Delivery::Expired, Some("away"), NOW);
        let until = |deadline| RetryFacts { deadline: Some(deadline), ..RetryFacts::default() };
        assert_eq!(transit.handle_retry(&id, until(NOW), DAY, NOW), Err(RetryError::Overdue(id.clone())));
        assert_eq!(transit.handle_retry(&id, until(NOW + DAY * 2), DAY, NOW), Ok(Movement::Requeued));
        assert_eq!(transit, Transit { expires_at: Some(NOW + DAY * 2), ..under_way(1) });
    }
}
