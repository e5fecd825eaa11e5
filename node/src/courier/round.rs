//! One pass along a line: which strands wait, and which may pass them.

use std::time::{Duration, Instant};

use tailpost_store::outbox::{Parcel, Pick};

use super::exchanged::{Exchanged, Pass};

/// A request that takes longer than this lets mail for other agents pass it.
pub(super) const SLOW: Duration = Duration::from_secs(1);
const MOST_UNDER_WAY: usize = 4;
/// So many stuck at once are stuck for a reason that they share.
const MOST_STUCK: usize = 64;
/// A pass lasts as long as its longest upload, and what is stuck is tried again meanwhile.
const STUCK_FOR: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(super) struct Round {
    /// The strands of each request that has not been answered, and when it began.
    under_way: Vec<(Vec<String>, Instant)>,
    stuck: Vec<(String, Instant)>,
    only_one: bool,
    /// The line itself has failed, so nothing more is begun.
    is_over: bool,
    /// The first setback, with the longest wait that any has asked for.
    pub failure: Option<(String, Pass)>,
}

impl Round {
    /// What may be sent now, if anything may.
    pub fn poll_pick(&mut self, now: Instant) -> Option<Pick> {
        let are_slow = self.under_way.iter().all(|(_, began)| now - *began >= SLOW);
        if !self.under_way.is_empty() {
            self.stuck.retain(|(_, since)| now - *since < STUCK_FOR);
        }
        if self.is_over
            || !are_slow
            || self.under_way.len() >= MOST_UNDER_WAY
            || self.stuck.len() >= MOST_STUCK
        {
            return None;
        }
        let busy = self.under_way.iter().flat_map(|(strands, _)| strands);
        let except = busy.chain(self.stuck.iter().map(|(strand, _)| strand)).cloned().collect();
        Some(Pick { except, only_one: self.only_one })
    }

    pub fn handle_departure(&mut self, parcels: &[Parcel], now: Instant) {
        let mut strands: Vec<_> = parcels.iter().map(|parcel| &parcel.strand).collect();
        strands.sort();
        strands.dedup();
        self.under_way.push((strands.into_iter().cloned().collect(), now));
    }

    pub fn handle_reply(&mut self, parcels: &[Parcel], reply: &Exchanged, now: Instant) {
        self.under_way.retain(|(strands, _)| !strands.contains(&parcels[0].strand));
        let mut set_back = parcels.iter().zip(&reply.verdicts);
        let Some((parcel, error)) = set_back.find_map(|(parcel, verdict)| Some((parcel, verdict.setback()?)))
        else {
            self.only_one = false;
            return;
        };
        self.keep_failure(error, reply);
        self.only_one = true;
        // A first failure with no word on the parcel is most likely the line's, and all mail keeps its order.
        if reply.stops_line || (!reply.is_particular && parcel.attempts == 1 && self.under_way.is_empty()) {
            self.is_over = true;
        } else if reply.is_particular || parcels.len() == 1 {
            self.stuck.push((parcel.strand.clone(), now));
        }
    }

    fn keep_failure(&mut self, error: &str, reply: &Exchanged) {
        let first = || (error.into(), Pass::Failed { reached: reply.reached, asked_for: None });
        if let (_, Pass::Failed { asked_for, .. }) = self.failure.get_or_insert_with(first) {
            *asked_for = reply.asked_for.max(*asked_for);
        }
    }
}

#[cfg(test)]
mod tests {
    use tailpost_protocol::outbox::Verdict;

    use super::*;

    #[test]
    fn the_longest_wait_that_is_asked_for_holds() {
        let mut round = Round::default();
        for seconds in [None, Some(20), Some(5)] {
            let asked_for = seconds.map(Duration::from_secs);
            round.keep_failure(
                "busy",
                &Exchanged { asked_for, ..Exchanged::unanswered(Verdict::Later("busy".into()), 1) },
            );
        }
        assert!(
            matches!(round.failure, Some((_, Pass::Failed { asked_for: Some(wait), .. })) if wait.as_secs() == 20)
        );
    }
}
