//! The store's versions, and the way from each to the next.

use rusqlite::Connection;
use tailpost_config::Time;

use super::Db;
use crate::home::{Bell, Lock};
use crate::{Code, Home, Result};

/// A released migration is never edited. The store's version is how many of them it has had.
const MIGRATIONS: &[&str] = &[include_str!("001.sql"), include_str!("002.sql")];

/// What must be set before a store has its first table.
const LAYOUT: &str = "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL";

pub(super) fn version(db: &Db<'_>) -> Result<usize> {
    let version = db.one("PRAGMA user_version", [], |row| row.get::<u32>(0))?.unwrap_or(0) as usize;
    if version > MIGRATIONS.len() {
        return Err(Code::StoreTooNew
            .because(format!(
                "the store has format {version}, and this tailpost knows only up to {}",
                MIGRATIONS.len()
            ))
            .hint("upgrade tailpost; the store has not been touched"));
    }
    Ok(version)
}

/// Stops a process that a newer one has migrated the store under.
pub(super) fn check(db: &Db<'_>) -> Result<()> {
    version(db).map(drop)
}

pub(super) fn prepare(connection: &Connection, home: &Home, role: Bell, gate: Option<Lock>) -> Result<()> {
    if version(&Db(connection, home))? == MIGRATIONS.len() {
        return Ok(());
    }
    let _alone = gate.map_or_else(|| home.lock("gate"), Ok)?;
    let from = version(&Db(connection, home))?;
    // An older daemon must not find the tables changed under it.
    let migrating = (1..MIGRATIONS.len()).contains(&from) && role == Bell::Command;
    let _no_daemon = migrating.then(|| home.lock_daemon()).transpose().map_err(|running| {
        running.hint("it is older than this command, and must be restarted so that the store can be upgraded")
    })?;
    if from == 0 {
        connection.execute_batch(LAYOUT)?;
    }
    // A backup of format 1 has no mark. But only a copy has a schema that was changed just once, and no bell.
    let schema_changes = Db(connection, home).one("PRAGMA schema_version", [], |row| row.count(0))?;
    if from == 1 && schema_changes == Some(1) && !super::commits::has_rung(home) {
        super::copy::mark(&Db(connection, home), Time::from_millis(0))?;
    }
    migrate(connection, home, from)
}

/// Makes an empty store of some format.
pub(super) fn create(connection: &Connection, format: usize) -> Result<()> {
    connection.execute_batch(LAYOUT)?;
    MIGRATIONS[..format].iter().try_for_each(|sql| connection.execute_batch(sql))?;
    Ok(connection.execute_batch(&format!("PRAGMA user_version = {format}"))?)
}

/// Brings a store of the format `from` up to date, in one transaction.
pub(super) fn migrate(connection: &Connection, home: &Home, from: usize) -> Result<()> {
    if from == MIGRATIONS.len() {
        return Ok(());
    }
    let (db, _not_stopped) = (Db(connection, home), super::pause::put_off());
    db.run("BEGIN IMMEDIATE", [])?;
    let _end = super::Rollback(Db(connection, home));
    MIGRATIONS[from..].iter().try_for_each(|sql| connection.execute_batch(sql))?;
    db.recount_accounts()?;
    Ok(connection.execute_batch(&format!("PRAGMA user_version = {}; COMMIT", MIGRATIONS.len()))?)
}
