//! The count behind the rate limit, and behind the cap on launches.

use tailpost_config::Time;
use tailpost_protocol::Result;
use tailpost_protocol::deadline::Due;
use tailpost_protocol::wake::{RATE_WINDOW, check_launch, next_grant};

use crate::{Db, Tx};

/// Launches are counted as the grants of a sender of their own.
const LAUNCHES: &str = "launch";

impl Db<'_> {
    /// When a sender may next wake an agent. `None` is never.
    pub fn next_wake_allowed(&self, sender: &str, agent: &str, per_hour: u32) -> Result<Option<Time>> {
        self.grant_due(sender, agent, per_hour).map(Due::time)
    }

    pub(super) fn grant_due(&self, sender: &str, agent: &str, per_hour: u32) -> Result<Due> {
        Ok(next_grant(per_hour, self.granted_at(sender, agent, per_hour)?))
    }

    /// The time of the grant that is `back` from the end, where 1 is the latest.
    fn granted_at(&self, sender: &str, agent: &str, back: u32) -> Result<Option<Time>> {
        self.one(
            "SELECT at FROM wake_grants WHERE sender = ?1 AND agent = ?2
             AND n = (SELECT max(n) FROM wake_grants WHERE sender = ?1 AND agent = ?2) - ?3 + 1",
            (sender, agent, back),
            |row| row.time(0),
        )
    }
}

impl Tx<'_> {
    pub(crate) fn grant_wake(&mut self, sender: &str, agent: &str, now: Time) -> Result<()> {
        self.run(
            "INSERT INTO wake_grants SELECT ?1, ?2, coalesce(max(n), 0) + 1, ?3
            FROM wake_grants WHERE sender = ?1 AND agent = ?2",
            (sender, agent, now.millis()),
        )?;
        // Two out for each one in keeps the table to about an hour's worth.
        self.run(
            "DELETE FROM wake_grants WHERE sender = ?1 AND agent = ?2 AND at < ?3
                AND n <= (SELECT min(n) + 1 FROM wake_grants WHERE sender = ?1 AND agent = ?2)",
            (sender, agent, (now - RATE_WINDOW).millis()),
        )
        .map(drop)
    }

    /// Counts a launch that is about to happen, or says why it must wait.
    pub fn intend_launch(&mut self, agent: &str, per_hour: u32, now: Time) -> Result<Option<&'static str>> {
        let last = self.granted_at(LAUNCHES, agent, 1)?;
        match check_launch(last, self.grant_due(LAUNCHES, agent, per_hour)?, now) {
            Ok(()) => self.grant_wake(LAUNCHES, agent, now).map(|()| None),
            Err(why) => Ok(Some(why.into())),
        }
    }
}
