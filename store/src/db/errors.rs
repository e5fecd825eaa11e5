//! What SQLite's errors mean to us.

use tailpost_protocol::{Cause, Error, damaged, disk_full};

pub(crate) fn failure(error: rusqlite::Error) -> Error {
    use rusqlite::ffi::{
        SQLITE_BUSY, SQLITE_CONSTRAINT, SQLITE_CORRUPT, SQLITE_ERROR, SQLITE_FULL, SQLITE_IOERR_SHMSIZE,
        SQLITE_MISMATCH, SQLITE_NOTADB, SQLITE_TOOBIG,
    };
    let extended = error.sqlite_error().map(|error| error.extended_code.get());
    // The second is how a full disk shows when the store is opened.
    if matches!(extended, Some(SQLITE_FULL | SQLITE_IOERR_SHMSIZE)) {
        return disk_full("the disk is full");
    }
    let cause = match extended.map(|code| code & 0xff) {
        Some(SQLITE_CORRUPT | SQLITE_NOTADB) => return damaged(error),
        Some(SQLITE_BUSY) => Cause::Busy,
        None | Some(SQLITE_ERROR | SQLITE_CONSTRAINT | SQLITE_MISMATCH | SQLITE_TOOBIG) => Cause::Row,
        Some(_) => Cause::System,
    };
    cause.because(format!("the store failed: {error}"))
}
