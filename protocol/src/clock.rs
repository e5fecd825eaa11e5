//! Two machines' clocks.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::Time;

/// How long something that was sent in time may still be on its way.
pub const IN_FLIGHT: Duration = Duration::from_secs(2);

/// How many seconds a peer's clock is ahead of ours. It is negative for one that is behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Skew(pub i64);

impl Skew {
    /// Clocks that are set right may still differ by this many milliseconds.
    const TOLERATED: i64 = 1000;
    /// A century. More could move a time out of what the wire can write.
    const LARGEST: i64 = 36_525 * 86_400;

    /// From a time that the peer wrote, to the second, between our asking and its answer.
    /// It is zero unless a difference is proved, and otherwise errs towards a later deadline.
    pub fn measure(theirs: Time, asked_at: Time, answered_at: Time) -> Self {
        let least = theirs.millis() - answered_at.millis();
        let most = theirs.millis() + 1000 - asked_at.millis();
        if least <= Self::TOLERATED && most >= -Self::TOLERATED {
            return Self::default();
        }
        Self((most + 999).div_euclid(1000).clamp(-Self::LARGEST, Self::LARGEST))
    }

    pub fn is_zero(&self) -> bool {
        self.0 == 0
    }

    pub fn their_time(self, ours: Time) -> Time {
        Time::from_millis(ours.millis().saturating_add(self.0.saturating_mul(1000)))
    }

    pub fn our_time(self, theirs: Time) -> Time {
        Self(self.0.saturating_neg()).their_time(theirs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_measure_is_zero_for_right_clocks_and_never_cuts_the_time_allowed() {
        for ahead in [-1_200_000, -4_500, -900, 0, 900, 4_500, 1_200_000] {
            for (asked, there, back) in [(0, 0, 0), (999, 1, 1), (400, 700, 30), (10, 20, 900)] {
                let asked = 1_800_000_000_000 + asked;
                let theirs = Time::from_millis(asked + there + ahead).whole_seconds();
                let skew =
                    Skew::measure(theirs, Time::from_millis(asked), Time::from_millis(asked + there + back));
                if ahead.abs() < 1000 {
                    assert_eq!(skew, Skew(0));
                } else {
                    assert!((ahead..=ahead + 2000 + there).contains(&(skew.0 * 1000)), "{ahead}: {skew:?}");
                }
            }
        }
    }
}
