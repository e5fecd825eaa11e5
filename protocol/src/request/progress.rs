//! A request's state as a function of the responses seen, in whatever order they came.

use serde::{Deserialize, Serialize};
use tailpost_config::Time;

use crate::MessageId;
use crate::envelope::RequestState;

/// Times are when each response was given, so they do not depend on when it happened to arrive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub state: RequestState,
    /// The highest that was applied.
    pub seq: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timed_out_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_response_id: Option<MessageId>,
}

fn earliest(known: &mut Option<Time>, at: Time) {
    *known = Some(known.map_or(at, |known| known.min(at)));
}

impl Progress {
    /// Takes in one response. Gives whether it is now the latest.
    pub fn handle_response(&mut self, id: &MessageId, state: RequestState, seq: i64, at: Time) -> bool {
        // Even one that comes out of order is evidence.
        match state {
            RequestState::Received => earliest(&mut self.received_at, at),
            RequestState::Running => {
                earliest(&mut self.started_at, at);
                self.progress_at = self.progress_at.max(Some(at));
            }
            RequestState::TimedOut => self.handle_timeout(at),
            _ => {}
        }
        // An answerer that has lost some of its store may number its result too low.
        if self.state.is_final() || (seq <= self.seq && !state.is_final()) {
            return false;
        }
        self.seq = self.seq.max(seq);
        if state.is_final() {
            (self.final_at, self.final_response_id) = (Some(at), Some(id.clone()));
        }
        if state.is_final() || self.state != RequestState::TimedOut {
            self.state = state;
        }
        true
    }

    /// The deadline has passed with no outcome known, by either side's clock.
    pub fn handle_timeout(&mut self, at: Time) {
        earliest(&mut self.timed_out_at, at);
        if !self.state.is_final() {
            self.state = RequestState::TimedOut;
        }
    }

    /// By when the result was given, however long it then took to arrive.
    pub fn is_late(&self, deadline: Time) -> bool {
        self.final_at.is_some_and(|at| at >= deadline)
    }

    /// Whether the request has an outcome or a stored timeout.
    pub fn has_ended(&self) -> bool {
        self.state.is_final() || self.state == RequestState::TimedOut
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::RequestState::{Blocked, Completed, Failed, Received, Running, TimedOut};
    use super::*;

    fn after(responses: &[RequestState], order: impl IntoIterator<Item = usize>) -> Progress {
        let mut progress = Progress::default();
        for index in order {
            let seq = i64::try_from(index).unwrap() + 1;
            let id = format!("response-{seq}").parse().unwrap();
            progress.handle_response(&id, responses[index], seq, Time::from_millis(seq * 1000));
        }
        progress
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7766), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn order_loss_and_repetition_do_not_change_the_end(
            runs in 0..4usize,
            timed_out in any::<bool>(),
            last in proptest::option::of(proptest::sample::select(vec![Completed, Failed, Blocked])),
            picks in proptest::collection::vec(any::<proptest::sample::Index>(), 0..20),
        ) {
            let responses: Vec<_> =
                [Received].into_iter().chain(vec![Running; runs]).chain(timed_out.then_some(TimedOut)).chain(last).collect();
            let mut arrived: Vec<usize> = picks.iter().map(|pick| pick.index(responses.len())).collect();
            let shuffled = after(&responses, arrived.iter().copied());
            let with_last = after(&responses, arrived.iter().copied().chain([responses.len() - 1]));
            arrived.sort_unstable();
            arrived.dedup();
            prop_assert_eq!(shuffled, after(&responses, arrived));

            // Whatever else was lost, the last response alone settles the outcome.
            let (whole, deadline) = (after(&responses, 0..responses.len()), 1000 * (i64::try_from(runs).unwrap() + 3));
            let outcome = |p: &Progress| (p.state, p.seq, p.final_response_id.clone(), p.is_late(Time::from_millis(deadline)));
            prop_assert_eq!(outcome(&with_last), outcome(&whole));
            prop_assert_eq!(whole.is_late(Time::from_millis(deadline)), timed_out && last.is_some());
        }
    }

    #[test]
    fn a_final_state_is_never_replaced() {
        assert_eq!(after(&[Received, Failed, Completed], 0..3).state, Failed);
    }

    #[test]
    fn a_result_counts_whatever_its_seq_and_a_timeout_seen_here_does_not_make_it_late() {
        let (mut progress, deadline) = (after(&[Received, Running, Running], 0..3), Time::from_millis(9000));
        progress.handle_timeout(deadline);
        assert!(progress.handle_response(
            &"the-result".parse().unwrap(),
            Completed,
            2,
            Time::from_millis(8000)
        ));
        assert_eq!((progress.state, progress.seq, progress.is_late(deadline)), (Completed, 3, false));
    }
}
