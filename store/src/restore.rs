//! A store that has gone back in time. All that may have happened since is unknown, so it is held.

use serde::{Deserialize, Serialize};
use tailpost_config::{Config, Time};
use tailpost_protocol::Result;
use tailpost_protocol::deadline::Due;
use tailpost_protocol::outbox::LineKind;
use tailpost_protocol::work::WHY_HELD;

use crate::aside::Kind;
use crate::db::Meta;
use crate::db::commits::Commits;
use crate::{Db, Store, Tx};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    pub at: Time,
    /// `None` if it came out of a backup.
    pub lost_commits: Option<u32>,
    /// A person has since released what was held.
    pub released: bool,
}

impl std::fmt::Display for Restored {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.lost_commits {
            Some(lost) => write!(
                f,
                "at {} the store was found to have lost its last {}, with any mail in them",
                self.at,
                tailpost_config::text::count(lost, "commit")
            ),
            None => write!(f, "at {} the store was restored from a backup", self.at),
        }
    }
}

/// What waits to be released.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Holdings {
    pub messages: u64,
    pub wakes: u64,
    pub sent: u64,
    pub events: u64,
}

const HELD_MESSAGES: &str =
    "FROM lanes l CROSS JOIN messages m INDEXED BY messages_by_lane ON m.lane = l.id JOIN work w USING (seq)
    WHERE l.state = 'held' AND iif(json_valid(w.record), w.record ->> '$.hold.reason', '') = 'restored'";
const HELD_EVENTS: &str = "state = 'quarantined' AND iif(json_valid(routing), routing ->> 'restored', 0)";

/// A number above `highest`, and above any that a store which went on from it can have handed out.
/// It comes from the clock, so that restoring one backup twice does not give the same.
pub(crate) fn unused_number(highest: i64, now: Time) -> i64 {
    highest.saturating_add(1 << 32).max(now.millis().saturating_mul(1000))
}

/// How a store has gone back.
struct Setback {
    /// Nothing before this is in doubt.
    since: Time,
    lost_commits: Option<u32>,
}

impl Store {
    /// Notices a store that is a backup or has lost commits. It must come before this process's first write.
    pub fn notice_restore(&mut self, now: Time) -> Result<()> {
        // A bell is rung after its commit, so it is read before the store.
        let witnessed = Commits::witnessed(self.home());
        if self.read(|db| db.setback(witnessed))?.is_none() {
            return Ok(());
        }
        self.write(|tx| {
            let Some(Setback { since, lost_commits }) = tx.setback(witnessed)? else { return Ok(()) };
            tx.hold_all(since, now)?;
            tx.remove_meta(Meta::CopiedAt)?;
            tx.set_meta(Meta::Restored, &Restored { at: now, lost_commits, released: false })?;
            tx.commits = witnessed.filter(|witnessed| witnessed.is_after(tx.commits)).unwrap_or(tx.commits);
            Ok(())
        })
        .map(drop)
    }
}

impl Db<'_> {
    fn setback(&self, witnessed: Option<Commits>) -> Result<Option<Setback>> {
        if let Some(since) = self.meta(Meta::CopiedAt)? {
            return Ok(Some(Setback { since, lost_commits: None }));
        }
        let count = self.commits()?;
        let lost =
            witnessed.filter(|witnessed| witnessed.is_after(count)).map(|witnessed| witnessed.since(count));
        Ok(lost.map(|lost| Setback { since: Time::from_millis(0), lost_commits: Some(lost) }))
    }

    /// The last restore, if it still needs a person, and what it holds.
    pub fn unreleased(&self) -> Result<Option<(Restored, Holdings)>> {
        let Some(restored) = self.meta::<Restored>(Meta::Restored)? else { return Ok(None) };
        let count = |rest: &str| self.number(&format!("SELECT count(*) {rest}"));
        let held = Holdings {
            messages: count(HELD_MESSAGES)?,
            wakes: count("FROM wakes WHERE state = 'held'")?,
            sent: count("FROM outbox WHERE state = 'held'")?,
            events: count(&format!("FROM events WHERE {HELD_EVENTS}"))?,
        };
        Ok((!restored.released || held != Holdings::default()).then_some((restored, held)))
    }
}

impl Tx<'_> {
    fn hold_all(&mut self, since: Time, now: Time) -> Result<()> {
        self.skip_cursors(now)?;
        let sql =
            "SELECT m.seq FROM lanes l CROSS JOIN messages m INDEXED BY messages_by_lane ON m.lane = l.id
            WHERE l.state IN ('ready', 'claimed', 'held')";
        for seq in self.all(sql, [], |row| row.get(0))? {
            self.advance((Kind::Message, seq), now, |tx| tx.hold_restored(seq, now))?;
        }
        self.run("UPDATE wakes SET state = 'held' WHERE state IN ('due', 'retry', 'deferred')", [])?;
        self.run(
            "UPDATE events SET state = 'quarantined', routing = json_object('reason', ?1, 'restored', json('true')) WHERE state = 'new'",
            [WHY_HELD],
        )?;
        // Anything may have been retried since, but for a request whose deadline had passed.
        self.run(
            "UPDATE outbox SET maybe_delivered = 1 WHERE state != 'delivered'
             AND NOT EXISTS (SELECT 1 FROM requests WHERE id = outbox.id AND direction = 'outgoing' AND deadline <= ?1)",
            [since.millis()],
        )?;
        // A repeat would be harmless, but it may have been cancelled. A response only tells what is so.
        self.run(
            "UPDATE outbox SET state = 'held', error = ?1
             WHERE state = 'queued' AND line IN (SELECT id FROM lines WHERE kind = ?2)",
            (WHY_HELD, <&str>::from(LineKind::Mail)),
        )?;
        let sql = "SELECT rowid FROM requests WHERE iif(json_valid(progress), progress ->> 'final_at', NULL) IS NULL";
        for row in self.all(sql, [], |row| row.get(0))? {
            self.advance((Kind::Request, row), now, |tx| tx.doubt_request(row, now))?;
        }
        Ok(())
    }

    /// Leaves a pruned message far ahead, so that `watch` never gives an old cursor for a new message.
    fn skip_cursors(&mut self, now: Time) -> Result<()> {
        let (seq, origin) = (unused_number(self.last_seq()?, now), tailpost_protocol::Origin::local());
        let row = self.origin_row(&origin)?;
        self.add_tombstone(seq, Some(row), &origin.key, &tailpost_protocol::Envelope::new(now))
    }

    /// Whether a peer's message that is not in the store may be one that it had, and has lost.
    pub(crate) fn may_have_had(&mut self, sent_at: Time) -> Result<bool> {
        if self.tally.restored_at.get().is_none() {
            let at = self.meta::<Restored>(Meta::Restored)?.map(|restored| restored.at);
            self.tally.restored_at.get_or_init(|| at);
        }
        Ok(self.tally.restored_at.get().copied().flatten().is_some_and(|at| sent_at < at))
    }

    /// Holds a message that has just been stored, with its wake.
    pub(crate) fn hold_arrival(&mut self, seq: i64, now: Time) -> Result<()> {
        self.run("UPDATE wakes SET state = 'held' WHERE seq = ?1", [seq])?;
        self.hold_restored(seq, now)
    }

    /// Lets all that a restore has held go on as if it had not happened yet.
    pub fn release_restored(&mut self, config: &Config, now: Time) -> Result<()> {
        let Some((restored, _)) = self.unreleased()? else { return Ok(()) };
        for seq in self.all(&format!("SELECT seq {HELD_MESSAGES}"), [], |row| row.get(0))? {
            self.advance((Kind::Message, seq), now, |tx| tx.requeue(config, &tx.message_at(seq)?, now))?;
        }
        // Each is judged again before it runs. One that had not been granted waits for `catch_up`, as before.
        self.run(
            "UPDATE wakes SET due_at = ?1, by_hand = 0, state = iif(
                (SELECT l.wake FROM messages m JOIN lanes l ON l.id = m.lane WHERE m.seq = wakes.seq) = 'now', 'due', 'deferred')
             WHERE state = 'held'",
            [Due::Now],
        )?;
        self.run(&format!("UPDATE events SET state = 'new', routing = '{{}}' WHERE {HELD_EVENTS}"), [])?;
        self.run(
            "UPDATE outbox SET state = 'queued', error = NULL, expires_at = coalesce(
                (SELECT deadline FROM requests WHERE id = outbox.id AND direction = 'outgoing'), ?1)
             WHERE state = 'held'",
            [(now + config.outbox_give_up.0).millis()],
        )?;
        self.expire_outbox(now)?;
        self.kick(None)?;
        self.effects = crate::db::Effects::ALL;
        self.set_meta(Meta::Restored, &Restored { released: true, ..restored })
    }
}
