//! A pull request between its `prepare` and its commit.

use std::time::Duration;

use tailpost_config::{Config, Time};
use tailpost_protocol::envelope::{Upload, same_value};
use tailpost_protocol::{Code, Envelope, MessageId, Result, Sender, unreadable_json};

use super::incoming::late_on_arrival;
use crate::account::{file_cost, signed};
use crate::db::Json;
use crate::intake::{Arrival, conflict};
use crate::{Db, Tx};

/// An upload that has stalled for this long is abandoned, whatever its deadline.
const ABANDONED_AFTER: Duration = Duration::from_hours(24);

#[derive(Debug)]
pub struct Prepared {
    pub is_new: bool,
    pub committed: bool,
    /// The tokens of the files that are already here.
    pub uploaded: Vec<String>,
}

struct Staged {
    sender: String,
    json: String,
    uploaded: Vec<String>,
}

impl Db<'_> {
    fn staged(&self, id: &MessageId, now: Time) -> Result<Option<Staged>> {
        let sql = "SELECT sender, envelope, uploaded FROM staging WHERE id = ?1 AND expires_at > ?2";
        self.one(sql, (id, now.millis()), |row| {
            Ok(Staged { sender: row.get(0)?, json: row.get(1)?, uploaded: row.json(2)? })
        })
    }

    /// The upload that `sender` has reserved under a token, with its place in the request.
    pub fn reserved(
        &self,
        sender: &Sender,
        id: &MessageId,
        token: &str,
        now: Time,
    ) -> Result<(usize, Upload)> {
        let staged = self.staged(id, now)?.filter(|staged| staged.sender == sender.key());
        let envelope = staged
            .map(|staged| serde_json::from_str::<Envelope>(&staged.json))
            .transpose()
            .map_err(unreadable_json)?;
        envelope
            .and_then(|envelope| {
                envelope.uploads().iter().cloned().enumerate().find(|(_, upload)| upload.token == token)
            })
            .ok_or_else(|| {
                Code::NotFound.because("no such upload: it is unknown, expired or already committed")
            })
    }

    /// Whether the folder of uploads for an id is still wanted.
    pub fn wants_uploads(&self, id: &MessageId, now: Time) -> Result<bool> {
        Ok(self.staged(id, now)?.is_some()
            || self
                .message(id)?
                .is_some_and(|m| (m.envelope.is_pull() || m.fault.is_some()) && !m.files_fetched))
    }

    /// When a reservation ends, or with `None` the first of them.
    pub fn staged_until(&self, id: Option<&MessageId>) -> Result<Option<Time>> {
        let sql = "SELECT min(expires_at) FROM staging WHERE coalesce(id = ?1, 1)";
        Ok(self.one(sql, [id], |row| row.maybe_time(0))?.flatten())
    }
}

impl Tx<'_> {
    /// Reserves a pull request's id and room for its files.
    pub fn prepare(&mut self, config: &Config, arrival: &Arrival, now: Time) -> Result<Prepared> {
        let envelope = &arrival.envelope;
        let Some(deadline) = arrival.deadline(now).filter(|_| envelope.is_pull()) else {
            return Err(Code::Conflict.because("only a pull request can be prepared"));
        };
        if self.repeat_of(arrival)?.is_some() {
            return Ok(Prepared { is_new: false, committed: true, uploaded: Vec::new() });
        }
        if let Some(staged) = self.staged(&envelope.id, now)? {
            let is_same = staged.sender == arrival.origin.key && same_value(&staged.json, &arrival.json);
            return is_same
                .then_some(Prepared { is_new: false, committed: false, uploaded: staged.uploaded })
                .ok_or_else(conflict);
        }
        if now >= deadline {
            return Err(Code::Conflict.because(late_on_arrival(envelope, now)));
        }
        tailpost_protocol::envelope::check_total(config, envelope.file_bytes())
            .map_err(|error| Code::Conflict.because(error))?;
        if self.one("SELECT 1 FROM staging WHERE id = ?1", [&envelope.id], |_| Ok(()))?.is_some() {
            return Err(Code::OverQuota.because("the files of an earlier try are still being removed"));
        }
        let (sender, count, bytes) = (&arrival.origin.key, envelope.file_count(), envelope.file_bytes());
        self.check_staging(config, sender)?;
        self.check_mail(config, sender, arrival.json.len() as u64)?;
        if count > 0 {
            self.check_files(config, sender, (count, bytes), true, now)?;
        }
        let expires_at = deadline.min(now + ABANDONED_AFTER);
        let cost = signed(file_cost(count, bytes)) + signed(arrival.json.len());
        self.effects.litter = true;
        self.run(
            "INSERT INTO staging VALUES (?1, ?2, ?3, ?4, '[]', ?5, ?6)",
            (&envelope.id, sender, expires_at.millis(), cost, &arrival.json, signed(bytes)),
        )?;
        Ok(Prepared { is_new: true, committed: false, uploaded: Vec::new() })
    }

    /// Records that a verified file is on disk. Gives `false` if it was there before.
    pub fn note_upload(
        &mut self,
        sender: &Sender,
        id: &MessageId,
        upload: &Upload,
        now: Time,
    ) -> Result<bool> {
        let unchanged =
            self.reserved(sender, id, &upload.token, now).is_ok_and(|(_, reserved)| reserved == *upload);
        let Some(Staged { mut uploaded, .. }) = self.staged(id, now)?.filter(|_| unchanged) else {
            return Err(Code::Conflict.because("the request expired or changed during the upload"));
        };
        if uploaded.contains(&upload.token) {
            return Ok(false);
        }
        uploaded.push(upload.token.clone());
        let sql = "UPDATE staging SET uploaded = ?2, missing = max(0, missing - ?3) WHERE id = ?1";
        self.run(sql, (id, Json(uploaded), signed(upload.size)))?;
        Ok(true)
    }

    /// A pull request is stored only if it was prepared, and all of its files are here.
    pub(crate) fn check_staged(&self, arrival: &Arrival, now: Time) -> Result<()> {
        let envelope = &arrival.envelope;
        let staged = self.staged(&envelope.id, now)?;
        let Some(staged) = staged
            .filter(|staged| staged.sender == arrival.origin.key && same_value(&staged.json, &arrival.json))
        else {
            return Err(Code::Conflict.because("prepare the identical pull request before committing it"));
        };
        match envelope.uploads().iter().find(|upload| !staged.uploaded.contains(&upload.token)) {
            Some(upload) => {
                Err(Code::Conflict
                    .because(format!("request upload is missing or incomplete: {}", upload.name)))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn unstage(&mut self, id: &MessageId) -> Result<()> {
        self.run("DELETE FROM staging WHERE id = ?1", [id]).map(drop)
    }

    /// Drops the reservations that had expired by `then`. Their files count until this, so they must be gone.
    pub fn unstage_expired(&mut self, then: Time) -> Result<()> {
        self.run("DELETE FROM staging WHERE expires_at <= ?1", [then.millis()]).map(drop)
    }
}
