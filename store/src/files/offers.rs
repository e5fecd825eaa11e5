//! Snapshots of sent files, and who may download them until when.

use std::collections::BTreeSet;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::envelope::{Attached, Snapped};
use tailpost_protocol::outbox::Target;
use tailpost_protocol::{Code, MessageId, Result};

use crate::db::{Json, Row};
use crate::{Db, Tx};

/// How long a snapshot outlives its offer, so that a download under way can end.
const AFTERLIFE: Duration = Duration::from_hours(1);
/// How long the files of a message that was not delivered wait for `outbox retry`.
const KEPT_FOR_RETRY: Duration = Duration::from_hours(7 * 24);

#[derive(Clone, Debug)]
pub struct Offer {
    pub id: MessageId,
    /// The only one who may download it.
    pub target: Target,
    pub snapshot: String,
    pub files: Vec<Snapped>,
    /// `None` while its message is queued, and for files that stay until they are pruned.
    pub expires_at: Option<Time>,
}

const SELECT: &str = "SELECT target, snapshot, files, id, expires_at FROM offers";

fn read(row: &Row<'_>) -> Result<Offer> {
    Ok(Offer {
        target: row.parse(0)?,
        snapshot: row.get(1)?,
        files: row.json(2)?,
        id: row.parse(3)?,
        expires_at: row.maybe_time(4)?,
    })
}

fn millis(length: Duration) -> i64 {
    length.as_millis().try_into().unwrap_or(i64::MAX / 2)
}

impl Db<'_> {
    pub fn offer_by_token(&self, token: &str) -> Result<Option<Offer>> {
        self.one(&format!("{SELECT} WHERE token = ?1"), [token], |row| read(&row))
    }

    /// The files that were sent with a message, if they are still kept.
    pub fn offer_of(&self, id: &MessageId) -> Result<Option<Offer>> {
        self.one(&format!("{SELECT} WHERE id = ?1"), [id], |row| read(&row))
    }

    pub(crate) fn offer_ttl(&self, id: &MessageId) -> Result<Option<Duration>> {
        let millis =
            self.one("SELECT ttl FROM offers WHERE id = ?1 AND ttl IS NOT NULL", [id], |row| row.count(0))?;
        Ok(millis.map(Duration::from_millis))
    }

    pub fn wants_snapshot(&self, snapshot: &str) -> Result<bool> {
        Ok(self.one("SELECT 1 FROM offers WHERE snapshot = ?1", [snapshot], |_| Ok(()))?.is_some())
    }
}

impl Tx<'_> {
    /// `stays` keeps the files until they are pruned. Those for this machine stay until they are fetched.
    pub(crate) fn offer(
        &mut self,
        id: &MessageId,
        target: &Target,
        files: &Attached,
        stays: bool,
    ) -> Result<()> {
        let ttl = (!stays && *target != Target::Local).then(|| millis(files.ttl));
        let offer = (
            &files.token,
            id,
            target.to_string(),
            &files.snapshot,
            Json(&files.files),
            ttl,
            files.linger.map(millis),
        );
        self.run("INSERT INTO offers VALUES (?1, ?2, ?3, ?4, ?5, ?6, NULL, ?7, '[]')", offer).map(drop)
    }

    /// Starts an offer's lifetime, now that its message has left the queue.
    pub(crate) fn start_offer_clock(&mut self, id: &MessageId, delivered: bool, now: Time) -> Result<()> {
        let at_least = if delivered { 0 } else { millis(KEPT_FOR_RETRY) };
        self.run(
            "UPDATE offers SET expires_at = ?2 + max(ttl, ?3) WHERE id = ?1",
            (id, now.millis(), at_least),
        )?;
        // Uploads, whose `ttl` is zero, have arrived with their request.
        self.run(
            "UPDATE outbox SET files_lapse_at = (SELECT expires_at FROM offers WHERE id = ?1 AND ttl > 0
                AND iif(json_valid(files) AND json_valid(taken), json_array_length(taken) < json_array_length(files), 1))
             WHERE id = ?1 AND ?2",
            (id, delivered),
        )
        .map(drop)
    }

    /// Records that the addressee has one of an offer's files, or with `None` all of them.
    pub fn files_taken(&mut self, offer: &Offer, index: Option<usize>, now: Time) -> Result<()> {
        let sql = "SELECT taken FROM offers WHERE id = ?1";
        let Some(mut taken) = self.one(sql, [&offer.id], |row| row.json::<BTreeSet<usize>>(0))? else {
            return Ok(());
        };
        let before = taken.len();
        taken.extend(index.map_or(0..offer.files.len(), |index| index..index + 1));
        if taken.len() == before {
            return Ok(());
        }
        self.run("UPDATE offers SET taken = ?2 WHERE id = ?1", (&offer.id, Json(&taken)))?;
        if taken.len() == offer.files.len() {
            self.run(
                "UPDATE offers SET ttl = min(ttl, linger), expires_at = min(expires_at, ?2 + linger) WHERE id = ?1 AND linger IS NOT NULL",
                (&offer.id, now.millis()),
            )?;
            self.run("UPDATE outbox SET files_lapse_at = NULL WHERE id = ?1", [&offer.id])?;
        }
        Ok(())
    }

    /// Stops that clock again, for a message that is back in the queue.
    pub(crate) fn stop_offer_clock(&mut self, id: &MessageId) -> Result<()> {
        if self.run("UPDATE offers SET expires_at = NULL WHERE id = ?1", [id])? == 0 {
            return Err(Code::WrongState
                .because(format!("the files of {id} are no longer kept"))
                .hint("send it anew"));
        }
        Ok(())
    }

    /// Forgets expired offers, and gives those that lapsed unfetched. The sweep of `outbox/` then removes the files.
    pub fn expire_offers(&mut self, now: Time) -> Result<Vec<MessageId>> {
        let sql = "DELETE FROM offers WHERE expires_at <= ?1
            RETURNING id, (SELECT files_lapse_at IS NOT NULL FROM outbox WHERE outbox.id = offers.id) IS 1";
        let expired = self.all_readable(sql, [(now - AFTERLIFE).millis()], |row| {
            Ok((row.parse(0)?, row.get::<bool>(1)?))
        })?;
        Ok(expired.into_iter().filter(|(_, has_lapsed)| *has_lapsed).map(|(id, _)| id).collect())
    }
}
