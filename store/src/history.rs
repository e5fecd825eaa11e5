//! What happened to a message, where its own row keeps only the latest state.

use serde::Serialize;
use tailpost_config::Time;
use tailpost_protocol::{MessageId, Result};

use crate::{Db, Tx};

/// A peer may word each refusal differently, so only the latest are kept.
const MOST_OF_A_KIND: u32 = 20;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Occurrence {
    /// A delivery attempt failed.
    Attempt,
    /// Someone put it back in the outbox.
    Retried,
    Wake,
    /// A rule made it from an event.
    Route,
    /// Its files could not be fetched.
    Download,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Moment {
    /// The last time that it happened.
    pub at: Time,
    pub event: Occurrence,
    pub detail: String,
    pub times: u32,
}

impl Db<'_> {
    pub fn history(&self, id: &MessageId) -> Result<Vec<Moment>> {
        self.all_readable(
            "SELECT at, event, detail, times FROM history WHERE id = ?1 ORDER BY rowid",
            [id],
            |row| {
                Ok(Moment { at: row.time(0)?, event: row.parse(1)?, detail: row.get(2)?, times: row.get(3)? })
            },
        )
    }
}

impl Tx<'_> {
    /// A repeat of the last entry only counts up, so a week of retries is one row.
    pub(crate) fn note(&mut self, id: &MessageId, event: Occurrence, detail: &str, now: Time) -> Result<()> {
        let entry = (id, now.millis(), <&str>::from(event), detail);
        let repeat = "UPDATE history SET at = ?2, times = times + 1
            WHERE rowid = (SELECT max(rowid) FROM history WHERE id = ?1) AND event = ?3 AND detail = ?4";
        let sql = "SELECT count(*) FROM history WHERE id = ?1 AND event = ?2";
        let earlier: u32 = self.one(sql, (id, <&str>::from(event)), |row| row.get(0))?.unwrap_or(0);
        if earlier > 0 && self.run(repeat, entry)? > 0 {
            return Ok(());
        }
        self.run("INSERT INTO history (id, at, event, detail) VALUES (?1, ?2, ?3, ?4)", entry)?;
        if earlier >= MOST_OF_A_KIND {
            self.run(
                "DELETE FROM history WHERE rowid IN
                    (SELECT rowid FROM history WHERE id = ?1 AND event = ?2 ORDER BY rowid DESC LIMIT -1 OFFSET ?3)",
                (id, <&str>::from(event), MOST_OF_A_KIND),
            )?;
        }
        Ok(())
    }
}
