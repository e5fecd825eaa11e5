//! Copying what can still be read of a damaged store into a sound one.

use std::path::Path;

use rusqlite::Connection;
use rusqlite::types::Value;
use serde::Serialize;
use tailpost_config::Time;
use tailpost_protocol::{Cause, Error, Result};

use super::errors::failure;
use super::{Db, copy, files, schema};
use crate::Home;

/// No page has more rows than this. After so many looks in vain, each next look is twice as far on.
const LOOKS_FOR_A_PAGE: u32 = 500;

#[derive(Debug, Default, Serialize)]
pub struct Salvaged {
    pub messages: u64,
    pub sent: u64,
    /// Those of which some part could not be read.
    pub damaged_tables: Vec<String>,
}

/// Writes a new store at `to`, and scratch files beside it. The home's own files are only read.
pub fn salvage(home: &Home, to: &Path) -> Result<Salvaged> {
    let [database, log, _] = files::paths(home);
    let wreck = to.with_file_name("wreck.part");
    fs_err::copy(database, &wreck)?;
    if log.exists() {
        fs_err::copy(log, wreck.with_extension("part-wal"))?;
    }
    let (old, new) = (Connection::open(&wreck).map_err(failure)?, Connection::open(to).map_err(failure)?);
    // This makes SQLite read on in a file that is shorter than its header says.
    old.execute_batch("PRAGMA writable_schema = ON").map_err(failure)?;
    let (from, into) = (Db(&old, home), Db(&new, home));
    let format = schema::version(&from).and_then(|format| {
        if format == 0 { Err(tailpost_protocol::damaged("it has no tables")) } else { Ok(format) }
    });
    let format = format
        .map_err(|error| error.hint("its first page is gone, so nothing can be saved; restore a backup"))?;
    schema::create(&new, format)?;
    into.run("BEGIN", [])?;
    let mut salvaged = Salvaged::default();
    let sql = "SELECT name, wr FROM pragma_table_list WHERE schema = 'main' AND name NOT LIKE 'sqlite%' ORDER BY name";
    for (table, has_no_rowid) in into.all(sql, [], |row| Ok((row.get::<String>(0)?, row.get(1)?)))? {
        let copier = Copier { from: &from, into: &into, table: &table };
        let is_whole =
            if has_no_rowid { copier.copy("0", "1")?.is_whole } else { copier.copy_around_holes()? };
        if !is_whole {
            salvaged.damaged_tables.push(table);
        }
    }
    new.execute_batch(MEND).map_err(failure)?;
    schema::migrate(&new, home, format)?;
    into.recount_accounts()?;
    copy::mark(&into, Time::from_millis(0))?;
    let count = |table| into.one(&format!("SELECT count(*) FROM {table}"), [], |row| row.count(0));
    (salvaged.messages, salvaged.sent) = (count("messages")?.unwrap_or(0), count("outbox")?.unwrap_or(0));
    copy::close(new).map(|()| salvaged)
}

/// Holds the mail whose tray is lost, and makes the running totals agree with the rows that are left.
const MEND: &str = "
    UPDATE messages SET lane = -1 WHERE lane NOT IN (SELECT id FROM lanes);
    INSERT OR IGNORE INTO lanes VALUES (NULL, '', 'held', 'batch', 0);
    UPDATE messages SET lane = (SELECT id FROM lanes WHERE (agent, state, wake) = ('', 'held', 'batch')) WHERE lane = -1;
    UPDATE lanes SET count = (SELECT count(*) FROM messages WHERE lane = lanes.id);
    UPDATE outbox SET line = -1 WHERE line NOT IN (SELECT id FROM lines);
    UPDATE requests SET poll = NULL WHERE poll NOT IN (SELECT id FROM lines);
    UPDATE messages SET origin = -1 WHERE origin NOT IN (SELECT id FROM origins);
    UPDATE lines SET queued = (SELECT count(*) FROM outbox WHERE line = lines.id AND state = 'queued');
    UPDATE open_requests SET count =
        (SELECT count(*) FROM requests WHERE direction = open_requests.direction AND due_at IS NOT NULL);
    DELETE FROM wakes WHERE seq NOT IN (SELECT seq FROM messages);
    DELETE FROM work WHERE seq NOT IN (SELECT seq FROM messages);
    DELETE FROM downloads WHERE seq NOT IN (SELECT seq FROM messages);
    DELETE FROM event_payloads WHERE seq NOT IN (SELECT seq FROM events);
    COMMIT";

struct Copier<'a> {
    from: &'a Db<'a>,
    into: &'a Db<'a>,
    table: &'a str,
}

struct Copied {
    last: Option<i64>,
    /// The query came to its end, and not to damage.
    is_whole: bool,
}

impl Copier<'_> {
    /// Gives whether there were none.
    fn copy_around_holes(&self) -> Result<bool> {
        let (mut good, mut next, mut looks, mut is_whole) = (0, 1_i64, 0, true);
        loop {
            let copied = self.copy("rowid", &format!("rowid >= {next} ORDER BY rowid"))?;
            if !is_whole && (copied.last.is_some() || copied.is_whole) {
                // The last step may have gone past the end of the hole.
                self.copy("rowid", &format!("rowid > {good} AND rowid < {next} ORDER BY rowid DESC"))?;
            }
            if copied.is_whole {
                return Ok(is_whole);
            }
            is_whole = false;
            if let Some(last) = copied.last.filter(|last| *last >= next) {
                (good, next, looks) = (last, last, 0);
            }
            looks += 1;
            let Some(further) =
                2_i64.checked_pow(looks / LOOKS_FOR_A_PAGE).and_then(|step| next.checked_add(step))
            else {
                return Ok(false);
            };
            next = further;
        }
    }

    /// Copies the rows that a condition gives, up to the first that cannot be read.
    fn copy(&self, key: &str, condition: &str) -> Result<Copied> {
        let mut last = None;
        let mut each = || {
            let sql = format!("SELECT {key}, * FROM {} NOT INDEXED WHERE {condition}", self.table);
            let mut select = self.from.0.prepare(&sql).map_err(failure)?;
            let columns = select.column_count();
            let insert = format!(
                "INSERT OR IGNORE INTO {} VALUES ({})",
                self.table,
                vec!["?"; columns - 1].join(", ")
            );
            let mut rows = select.query([]).map_err(failure)?;
            while let Some(row) = rows.next().map_err(failure)? {
                let values = (1..columns)
                    .map(|column| row.get::<_, Value>(column))
                    .collect::<Result<Vec<_>, _>>()
                    .map_err(failure)?;
                self.into.run(&insert, values)?;
                last = Some(row.get(0).map_err(failure)?);
            }
            Ok::<_, Error>(())
        };
        match each() {
            Err(error) if !matches!(error.cause, Some(Cause::Damage | Cause::Row)) => Err(error),
            ended => Ok(Copied { last, is_whole: ended.is_ok() }),
        }
    }
}
