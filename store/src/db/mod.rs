//! The SQLite database, shared by the daemon and every command.

pub(crate) mod commits;
pub mod copy;
mod due;
mod errors;
mod files;
mod params;

mod query;
mod salvage;
mod schema;
mod tally;
mod turnstile;

use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use rusqlite::Connection;
use tailpost_protocol::{Error, Result};

use self::files::Opened;
use self::turnstile::Turnstile;
use crate::home::{self, Bell};
use crate::{Home, pause};

pub(crate) use errors::failure;
pub(crate) use params::Json;
pub use query::{Db, Meta};
pub(crate) use query::{PAGE_BYTES, PAGE_ROWS, Row};
pub use salvage::{Salvaged, salvage};
pub(crate) use tally::{Account, Tally};

/// One connection to the store.
pub struct Store {
    connection: Connection,
    home: Home,
    role: Bell,
    turnstile: Turnstile,
    opened: Opened,
    bell: PathBuf,
}

/// What a commit has given the daemon's tasks to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    pub outbox: bool,
    pub wakes: bool,
    pub requests: bool,
    pub files: bool,
    pub events: bool,
    pub litter: bool,
}

impl Effects {
    pub const ALL: Self =
        Self { outbox: true, wakes: true, requests: true, files: true, events: true, litter: true };
}

/// A write transaction. Operations check first and write second, so a refusal leaves it clean.
pub struct Tx<'a> {
    db: Db<'a>,
    /// How many came before this one.
    pub(crate) commits: commits::Commits,
    free_bytes: Option<u64>,
    harmless: u64,
    pub(crate) tally: Tally,
    pub(crate) effects: Effects,
}

impl Store {
    /// Opens the store, making or migrating it if need be. `role` is the bell that its commits ring.
    pub fn open(home: &Home, role: Bell) -> Result<Self> {
        let only_maker = files::is_blank(home).then(|| home.lock("gate")).transpose()?;
        if only_maker.is_some() {
            files::make(home)?;
        }
        let mut connection = Connection::open(home.database()).map_err(failure)?;
        connection.busy_handler(Some(wait_a_moment)).map_err(failure)?;
        connection.set_prepared_statement_cache_capacity(128);
        connection
            .execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY")
            .map_err(failure)?;
        schema::prepare(&connection, home, role, only_maker)?;
        if role == Bell::Daemon {
            // The log is recycled at 16 MiB. By then `checkpoint` has usually done most of the copying.
            connection
                .execute_batch("PRAGMA wal_autocheckpoint = 4096; PRAGMA journal_size_limit = 67108864")
                .map_err(failure)?;
            // A killed daemon may have left a commit unsynced, and a repeat of it is confirmed with no new one.
            home::private().open(home.database().with_extension("db-wal"))?.sync_data()?;
        }

        let (turnstile, opened) = (Turnstile::new(home, role)?, Opened::of(home));
        Ok(Self { connection, home: home.clone(), role, turnstile, opened, bell: home.bell(role) })
    }

    /// Sets how long a write waits for another process to end its own, and gives the old value.
    pub fn set_patience(&mut self, patience: Duration) -> Duration {
        std::mem::replace(&mut self.turnstile.patience, patience)
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    fn db(&self) -> Db<'_> {
        Db(&self.connection, &self.home)
    }

    /// Reads from one snapshot. Keep it short: while it lasts, the log cannot be recycled.
    pub fn read<T>(&self, query: impl FnOnce(&Db<'_>) -> Result<T>) -> Result<T> {
        // A waiting command would otherwise watch a store that nobody writes to any more.
        if self.role == Bell::Command {
            self.opened.check()?;
        }
        let (db, _not_stopped) = (self.db(), pause::put_off());
        db.run("BEGIN", [])?;
        let _end = Rollback(self.db());
        schema::check(&db)?;
        query(&db)
    }

    /// Copies what it can from the log into the database, without holding up any writer.
    pub fn checkpoint(&self) -> Result<()> {
        self.db().one("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(())).map(drop)
    }

    /// Shrinks the log's file to nothing, unless others are using it just now.
    pub fn empty_log(&mut self) -> Result<()> {
        let _not_stopped = pause::put_off();
        self.connection.busy_handler(Some(|times| times < 1000 && wait_a_moment(times))).map_err(failure)?;
        self.db().one("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(())).map(drop)
    }

    /// Commits `change` to disk, and rings the bell. An error undoes all of it.
    pub fn write<T>(&mut self, change: impl FnOnce(&mut Tx<'_>) -> Result<T>) -> Result<(T, Effects)> {
        // A store that has been replaced may fail in any way.
        self.transact(change).map_err(|error| self.opened.check().err().unwrap_or(error))
    }

    fn transact<T>(&mut self, change: impl FnOnce(&mut Tx<'_>) -> Result<T>) -> Result<(T, Effects)> {
        let _not_stopped = self.turnstile.begin(&mut self.connection, &self.home)?;
        let db = Db(&self.connection, &self.home);
        let _end = Rollback(Db(&self.connection, &self.home));
        schema::check(&db)?;
        let commits = db.commits()?;
        self.opened.check_contents(commits)?;
        let mut tx = Tx::new(db, commits);
        let before = tx.changes();
        let result = change(&mut tx)?;
        tx.flush()?;
        let count = (tx.changes() != before).then(|| tx.commits.next());
        if let Some(count) = count {
            tx.set_commits(count)?;
        }
        // Nothing is confirmed from a store that the next process will not find.
        self.opened.check()?;
        tx.run("COMMIT", [])?;
        if let Some(count) = count {
            count.ring(&self.bell);
        }
        Ok((result, tx.effects))
    }
}

/// SQLite's own handler sleeps for whole milliseconds, which is longer than a commit.
fn wait_a_moment(times: i32) -> bool {
    std::thread::sleep(Duration::from_micros(if times < 200 { 50 } else { 1000 }));
    times < 20_000
}

/// Ends a transaction that is still open, also on a panic.
struct Rollback<'a>(Db<'a>);

impl Drop for Rollback<'_> {
    fn drop(&mut self) {
        if !self.0.0.is_autocommit() {
            let _ = self.0.run("ROLLBACK", []);
        }
    }
}

#[cfg(test)]
impl Store {
    /// Undoes the last rehearsal, and starts a transaction that is never committed, so no step waits for the disk.
    pub(crate) fn rehearse(&mut self) -> Tx<'_> {
        drop(Rollback(self.db()));
        self.db().run("BEGIN IMMEDIATE", []).unwrap();
        Tx::new(self.db(), commits::Commits::default())
    }
}

impl<'a> Tx<'a> {
    fn new(db: Db<'a>, commits: commits::Commits) -> Self {
        Self {
            db,
            commits,
            free_bytes: None,
            harmless: 0,
            tally: Tally::default(),
            effects: Effects::default(),
        }
    }

    /// A count that grows with each row written, but for those that are harmless on their own.
    pub fn changes(&self) -> u64 {
        self.db.0.total_changes() - self.harmless
    }

    /// Whether an operation that failed has left the transaction unfit to commit.
    pub fn is_spoiled(&self, error: &Error, changes_before: u64) -> bool {
        error.cause.is_some() || self.changes() != changes_before || self.db.0.is_autocommit()
    }

    /// Runs a step that is undone alone if it fails. The outer error ends the whole transaction.
    pub(crate) fn attempt<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<Result<T>> {
        self.flush()?;
        self.run("SAVEPOINT attempt", [])?;
        let before = self.changes();
        let result = step(self);
        if let Err(error) = &result {
            if self.db.0.is_autocommit() {
                return Err(error.clone());
            }
            self.run("ROLLBACK TO attempt", [])?;
            self.harmless += self.changes() - before;
            self.tally = Tally::default();
        }
        self.run("RELEASE attempt", [])?;
        Ok(result)
    }

    /// Refuses new mail that would leave less than `reserve` bytes free.
    pub fn check_space(&mut self, adding: u64, reserve: u64) -> Result<()> {
        self.free_bytes = Some(home::room_left(self.free_bytes()?, adding, reserve)?);
        Ok(())
    }

    /// What is free on the disk, less what this transaction has let in.
    pub(crate) fn free_bytes(&mut self) -> Result<u64> {
        match self.free_bytes {
            Some(free) => Ok(free),
            None => Ok(*self.free_bytes.insert(self.db.1.free_bytes()?)),
        }
    }
}

impl<'a> Deref for Tx<'a> {
    type Target = Db<'a>;

    fn deref(&self) -> &Db<'a> {
        &self.db
    }
}
