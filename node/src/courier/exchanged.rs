//! What comes of one request that carries parcels, and of a whole pass along a line.

use std::time::Duration;

use tailpost_protocol::outbox::Verdict;

pub(super) struct Exchanged {
    /// One for each parcel.
    pub verdicts: Vec<Verdict>,
    pub reached: bool,
    /// The peer has judged each parcel by itself, so a setback says nothing of the other mail in the line.
    pub is_particular: bool,
    pub asked_for: Option<Duration>,
    /// Nothing else may be tried before that wait is over.
    pub stops_line: bool,
}

impl Exchanged {
    /// The same verdict for all, with no word from the peer.
    pub fn unanswered(verdict: Verdict, parcels: usize) -> Self {
        Self {
            verdicts: vec![verdict; parcels],
            reached: false,
            is_particular: false,
            asked_for: None,
            stops_line: false,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Pass {
    Emptied,
    /// `reached` is whether the peer itself answered.
    Failed {
        reached: bool,
        asked_for: Option<Duration>,
    },
}
