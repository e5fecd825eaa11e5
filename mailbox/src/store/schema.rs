//! The store's versions, and the way from each to the next.

use rusqlite::Connection;

use super::Db;
use crate::home::Bell;
use crate::{Code, Home, Result};

/// A released migration is never edited. The store's version is how many of them it has had.
const MIGRATIONS: &[&str] = &[include_str!("001.sql")];

fn version(db: &Db<'_>) -> Result<usize> {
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

pub(super) fn prepare(connection: &Connection, home: &Home, role: Bell) -> Result<()> {
    if version(&Db(connection, home))? == MIGRATIONS.len() {
        return Ok(());
    }
    let _alone = home.lock("gate")?;
    let from = version(&Db(connection, home))?;
    // An older daemon must not find the tables changed under it.
    let migrating = (1..MIGRATIONS.len()).contains(&from) && role == Bell::Command;
    let _no_daemon = migrating.then(|| home.lock_daemon()).transpose()?;
    if from == 0 {
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")?;
    }
    for (version, sql) in (1..).zip(MIGRATIONS).skip(from) {
        connection
            .execute_batch(&format!("BEGIN IMMEDIATE; {sql}; PRAGMA user_version = {version}; COMMIT"))?;
    }
    Ok(())
}
