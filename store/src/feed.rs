//! Which mail has changed since a cursor. The triggers in `db/003.sql` write most of what this reads.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Serialize;
use tailpost_config::{AgentName, Invalid, json_string};
use tailpost_protocol::{MessageId, Result};

use crate::db::{Meta, PAGE_ROWS};
use crate::restore::Restored;
use crate::{Db, Tx};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, JsonSchema, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum MailFolder {
    Inbox,
    Outbox,
}

/// Mail that is new or gone, or whose state, wake or request has moved on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct ChangedMail {
    pub folder: MailFolder,
    pub id: MessageId,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Feed {
    /// Each at most once. It says what to read again, and not what it has become.
    pub changed: Vec<ChangedMail>,
    /// The store no longer knows all that has changed since the cursor, so list everything again.
    pub missed: bool,
    pub next: FeedCursor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema)]
#[schemars(with = "String")]
pub struct FeedCursor {
    /// A restored store gives its numbers out again.
    restored_at: i64,
    arrival: i64,
    change: i64,
}

impl fmt::Display for FeedCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.restored_at, self.arrival, self.change)
    }
}

impl FromStr for FeedCursor {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split('.').map(str::parse).collect::<Result<Vec<i64>, _>>().as_deref() {
            Ok(&[restored_at, arrival, change]) => Ok(Self { restored_at, arrival, change }),
            _ => Err(Invalid::new("a cursor is the `next` of an earlier feed")),
        }
    }
}

json_string!(FeedCursor);

/// Both give a number, a folder, an id, and the agent whose mail it is.
const ARRIVALS: &str =
    "SELECT m.seq, 'inbox', m.id, l.agent FROM messages m LEFT JOIN lanes l ON l.id = m.lane
    WHERE m.seq > ?1 ORDER BY m.seq LIMIT ?2";
const CHANGES: &str = "SELECT c.n, c.folder, c.id, coalesce(c.agent, iif(c.folder = 'inbox',
        (SELECT l.agent FROM messages m JOIN lanes l ON l.id = m.lane WHERE m.id = c.id),
        (SELECT CAST(envelope ->> 'from_agent' AS TEXT) FROM outbox WHERE id = c.id AND json_valid(envelope))))
    FROM changes c WHERE c.n > ?1 ORDER BY c.n LIMIT ?2";

impl Db<'_> {
    /// One page of changes: to all mail, or to one agent's. With no cursor it only gives the present one.
    pub fn feed(&self, since: Option<FeedCursor>, agent: Option<&AgentName>) -> Result<Feed> {
        let sql =
            "SELECT (SELECT coalesce(min(n), 1) FROM changes), (SELECT coalesce(max(n), 0) FROM changes)";
        let (oldest, newest) = self.one(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))?.unwrap_or((1, 0));
        let restored_at = self.meta::<Restored>(Meta::Restored)?.map_or(0, |restored| restored.at.millis());
        let present = FeedCursor { restored_at, arrival: self.last_seq()?, change: newest };
        let is_known = |since: &FeedCursor| {
            since.restored_at == restored_at
                && since.arrival <= present.arrival
                && (oldest - 1..=newest).contains(&since.change)
        };
        let Some(mut next) = since.filter(is_known) else {
            return Ok(Feed { changed: Vec::new(), missed: since.is_some(), next: present });
        };

        let mut changed = Vec::new();
        // Other agents' mail can fill a whole page.
        while changed.is_empty() && next != present {
            for (sql, place) in [(ARRIVALS, &mut next.arrival), (CHANGES, &mut next.change)] {
                self.all_readable(sql, (*place, PAGE_ROWS), |row| {
                    *place = row.get(0)?;
                    let owner = row.str(3)?;
                    if agent.is_none_or(|agent| agent.as_str() == owner) {
                        changed.push(ChangedMail { folder: row.parse(1)?, id: row.parse(2)? });
                    }
                    Ok(())
                })?;
            }
        }
        let mut seen = HashSet::new();
        changed.retain(|mail| seen.insert(mail.clone()));
        Ok(Feed { changed, missed: false, next })
    }
}

impl Tx<'_> {
    /// A trigger would make every insert into the outbox copy its pages for an undo.
    pub(crate) fn feed_new_entry(&mut self, id: &MessageId) -> Result<()> {
        self.run("INSERT INTO changes (folder, id) VALUES ('outbox', ?1)", [id]).map(drop)
    }

    pub(crate) fn feed_removal(&mut self, id: &MessageId, agent: Option<&AgentName>) -> Result<()> {
        let sql = "INSERT INTO changes (folder, id, agent) VALUES ('inbox', ?1, ?2)";
        self.run(sql, (id, agent.map(AgentName::as_str))).map(drop)
    }
}
