//! Which received messages have all their files, and which the daemon should fetch by itself.

use std::time::Duration;

use tailpost_config::{Config, Time};
use tailpost_protocol::Result;
use tailpost_protocol::deadline::Due;
use tailpost_protocol::outbox::backoff;
use tailpost_protocol::work::State;

use crate::account::{Charge, file_cost, signed};
use crate::db::Json;
use crate::history::Occurrence;
use crate::inbox::Message;
use crate::{Db, Tx};

/// After this many failures in a row, a sender that is away is tried only when it is heard from again.
const PATIENT_AFTER: u32 = 10;
const SELDOM: Duration = Duration::from_mins(15);

impl Db<'_> {
    /// The next prefetch, and its sender and time, leaving out the senders in `busy`.
    pub fn next_prefetch(&self, busy: &[&str]) -> Result<Option<(i64, String, Time)>> {
        let sql = "SELECT seq, sender, due_at FROM downloads WHERE due_at IS NOT NULL
            AND sender NOT IN (SELECT value FROM json_each(?1)) ORDER BY due_at LIMIT 1";
        let next = self.one(sql, [Json(busy)], |row| Ok((row.get(0)?, row.get(1)?, row.due(2)?)))?;
        Ok(next.and_then(|(seq, sender, due)| Some((seq, sender, due.time()?))))
    }

    /// Whether a sender has files that wait for it to come back.
    pub fn awaits_sender(&self, sender: Option<&str>, now: Time) -> Result<bool> {
        let sql = "SELECT 1 FROM downloads WHERE due_at > ?2 AND coalesce(sender = ?1, 1)";
        Ok(self.one(sql, (sender, now.millis()), |_| Ok(()))?.is_some())
    }
}

impl Tx<'_> {
    pub(crate) fn expect_files(&mut self, seq: i64, sender: &str, charged: i64) -> Result<()> {
        self.effects.files = true;
        let sql = "INSERT INTO downloads (seq, sender, due_at, charged) VALUES (?1, ?2, ?3, ?4)";
        self.run(sql, (seq, sender, Due::Now, charged)).map(drop)
    }

    /// Counts files against their sender before they are fetched. Unless someone has `asked` for them, they must fit.
    pub fn reserve_files(
        &mut self,
        config: &Config,
        seq: i64,
        (count, bytes): (usize, u64),
        asked: bool,
        now: Time,
    ) -> Result<()> {
        let message = self.message_at(seq)?;
        if message.state == State::Pruned {
            return Err(
                tailpost_protocol::Code::NotFound.because(format!("{} has been pruned", message.id()))
            );
        }
        let files = signed(file_cost(count, bytes));
        if files <= message.charge.files {
            return Ok(());
        }
        if !asked {
            let waits = message.charge.waits(message.state);
            self.check_files(config, &message.charge.sender, (count, bytes), waits, now)?;
            if waits && bytes > config.max_pending_bytes {
                return Err(crate::account::Limit::Files.refusal(config));
            }
        }
        self.recharge(&message, &Charge { files, ..message.charge.clone() })
    }

    /// The sender has answered that it no longer offers a message's files.
    pub fn files_withdrawn(&mut self, message: &Message) -> Result<()> {
        self.run("UPDATE downloads SET lapsed = 1 WHERE seq = ?1", [message.seq]).map(drop)
    }

    /// Ends prefetching. `all` says whether every file is now in place and verified.
    pub fn fetched(&mut self, message: &Message, all: bool, now: Time) -> Result<()> {
        self.run(
            "UPDATE downloads SET fetched = fetched OR ?2, due_at = ?3 WHERE seq = ?1",
            (message.seq, all, Due::Never),
        )?;
        if all && message.sender.peer().is_none() {
            self.run("UPDATE offers SET expires_at = ?2 WHERE id = ?1", (message.id(), now.millis()))?;
        }
        Ok(())
    }

    /// Records a failed prefetch. One that may pass is tried again, for as long as mail would be.
    pub fn prefetch_failed(
        &mut self,
        config: &Config,
        message: &Message,
        error: &str,
        may_pass: bool,
        now: Time,
    ) -> Result<()> {
        let sql = "UPDATE downloads SET failures = failures + 1 WHERE seq = ?1 RETURNING failures";
        let failures = self.one(sql, [message.seq], |row| row.get(0))?.unwrap_or(0);
        let wait = if failures < PATIENT_AFTER { backoff(failures, None, 1.0) } else { SELDOM };
        let is_worth_it = may_pass && now + wait < message.received_at + config.outbox_give_up.0;
        let due = if is_worth_it { Due::At(now + wait) } else { Due::Never };
        self.run("UPDATE downloads SET due_at = ?2 WHERE seq = ?1 AND NOT fetched", (message.seq, due))?;
        self.note(message.id(), Occurrence::Download, error, now)
    }

    /// A sender is back, or with `None` all of them may be.
    pub fn hasten_prefetches(&mut self, sender: Option<&str>, now: Time) -> Result<()> {
        self.effects.files = true;
        self.run(
            "UPDATE downloads SET due_at = ?2 WHERE due_at > ?2 AND coalesce(sender = ?1, 1)",
            (sender, now.millis()),
        )
        .map(drop)
    }
}
