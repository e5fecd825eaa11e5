//! Request keys: a sender's own name for a message, so that sending it twice sends it once.

use tailpost_protocol::{MessageId, Result};

use crate::db::Json;
use crate::{Db, Tx};

/// The first use of a key.
pub struct Keyed {
    /// A hash of the recipient and the content.
    pub digest: String,
    /// Several, for a tag.
    pub ids: Vec<MessageId>,
}

impl Db<'_> {
    pub fn keyed(&self, agent: &str, key: &str) -> Result<Option<Keyed>> {
        let sql = "SELECT digest, ids FROM request_keys WHERE agent = ?1 AND key = ?2";
        self.one(sql, (agent, key), |row| Ok(Keyed { digest: row.get(0)?, ids: row.json(1)? }))
    }
}

impl Tx<'_> {
    pub fn add_key(&mut self, agent: &str, key: &str, keyed: &Keyed) -> Result<()> {
        self.run(
            "UPDATE outbox SET keyed = 1 WHERE id IN (SELECT value FROM json_each(?1))",
            [Json(&keyed.ids)],
        )?;
        self.run(
            "INSERT INTO request_keys VALUES (?1, ?2, ?3, ?4)",
            (agent, key, &keyed.digest, Json(&keyed.ids)),
        )
        .map(drop)
    }
}
