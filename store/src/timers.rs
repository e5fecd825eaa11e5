//! All that the passing of time changes: what is due next, and doing it.

use tailpost_config::{Config, Time};
use tailpost_protocol::Result;
use tailpost_protocol::deadline::Timer;

use crate::{Db, Tx};

/// How much of each timer's work one transaction takes on, so that mail keeps flowing meanwhile.
const MOST_HANDLED: u32 = 256;

impl Db<'_> {
    /// When [`Tx::handle_due`] next has something to do.
    pub fn next_due(&self) -> Result<Option<(Timer, Time)>> {
        let mut set = Vec::new();
        for timer in Timer::ALL {
            set.extend(self.due_at(timer)?.map(|at| (timer, at)));
        }
        Ok(set.into_iter().min_by_key(|&(timer, at)| (at, timer)))
    }

    fn due_at(&self, timer: Timer) -> Result<Option<Time>> {
        let sql = match timer {
            Timer::OutboxExpiry => {
                "SELECT expires_at FROM outbox INDEXED BY outbox_expiry
                 WHERE state = 'queued' AND expires_at IS NOT NULL ORDER BY expires_at LIMIT 1"
            }
            Timer::Request => "SELECT due_at FROM requests WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1",
            Timer::Work => "SELECT due_at FROM work WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1",
        };
        self.one(sql, [], |row| row.time(0))
    }
}

impl Tx<'_> {
    /// Does a bounded amount of what is due. Call it until [`Db::next_due`] is after `now`.
    pub fn handle_due(&mut self, config: &Config, now: Time) -> Result<()> {
        self.expire_first(MOST_HANDLED as usize, now)?;
        // A request that never left must be seen to have expired, or its asker would be told of a timeout.
        if self.due_at(Timer::OutboxExpiry)?.is_none_or(|at| at > now) {
            self.advance_requests(config, MOST_HANDLED, now)?;
        }
        self.advance_work(config, MOST_HANDLED, now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tailpost_config::NodeId;
    use tailpost_protocol::Envelope;
    use tailpost_protocol::envelope::Asking;
    use tailpost_protocol::outbox::{Route, Target};

    use super::*;
    use crate::home::Bell;
    use crate::outbox::Letter;
    use crate::{Home, Store};

    #[test]
    fn a_request_behind_many_expiries_is_told_that_it_never_ran() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let mut store = Store::open(&Home::open(Some(folder.path()), true)?, Bell::Command)?;
        let (mut tx, then) = (store.rehearse(), Time::from_millis(1_798_903_296_000));
        let config = Config::parse(r#"{"outbox_give_up": "10s"}"#).unwrap();
        let route = Route { target: Target::Node(NodeId("nA".into())), port: 7766 };
        for _ in 0..MOST_HANDLED {
            tx.post(&config, &route, Envelope::new(then).into(), then)?;
        }
        let request =
            Some(Asking { timeout_seconds: 60, reply_port: config.port, transport: None, uploads: None });
        let envelope = Envelope { kind: Some("request".into()), request, ..Envelope::new(then) };
        tx.post(&config, &route, Letter { envelope, files: None, notify: true }, then)?;

        let now = then + Duration::from_hours(1);
        tx.handle_due(&config, now)?;
        assert_eq!(tx.next_due()?, Some((Timer::OutboxExpiry, then + Duration::from_mins(1))));
        tx.handle_due(&config, now)?;
        assert_eq!((tx.next_due()?, tx.last_seq()?), (None, 1));
        assert!(tx.message_at(1)?.envelope.text().contains("never ran (it was expired)"));
        Ok(())
    }
}
