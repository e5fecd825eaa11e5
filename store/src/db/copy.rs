//! Copies of the store, for backups. Each is marked, so that it knows what it is when it is first opened.

use std::path::Path;

use rusqlite::Connection;
use rusqlite::backup::{Backup, StepResult};
use tailpost_config::Time;
use tailpost_protocol::{Code, Result};

use super::errors::failure;
use super::{Db, Json, Meta};

/// Whatever the original did after `at` is unknown to the copy.
pub(super) fn mark(copy: &Db<'_>, at: Time) -> Result<()> {
    copy.run("INSERT OR REPLACE INTO meta VALUES (?1, ?2)", (<&str>::from(Meta::CopiedAt), Json(at)))
        .map(drop)
}

impl Db<'_> {
    /// Copies the store as this transaction sees it, and fails if it is damaged.
    pub fn copy_to(&self, path: &Path, now: Time) -> Result<()> {
        let mut copy = Connection::open(path).map_err(failure)?;
        if Backup::new(self.0, &mut copy).map_err(failure)?.step(-1).map_err(failure)? != StepResult::Done {
            return Err(Code::Storage.because("the store could not be copied"));
        }
        Db(&copy, self.1).check_pages(true)?;
        mark(&Db(&copy, self.1), now)?;
        close(copy)
    }
}

/// Leaves all of a copy in its one file.
pub(super) fn close(copy: Connection) -> Result<()> {
    // Closing would do this too, and keep quiet about a full disk.
    copy.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(())).map_err(failure)?;
    copy.close().map_err(|(_, error)| error).map_err(failure)
}
