//! The store's files, seen from outside SQLite: whether they are still the same ones, and who is writing.

use std::path::{Path, PathBuf};

use tailpost_protocol::Error;
use tailpost_protocol::{Cause, Result};

use super::commits::Commits;
use crate::Home;

/// The database, its log, and the log's index.
pub(crate) fn paths(home: &Home) -> [PathBuf; 3] {
    ["db", "db-wal", "db-shm"].map(|ending| home.database().with_extension(ending))
}

pub(super) fn is_blank(home: &Home) -> bool {
    !home.database().metadata().is_ok_and(|about| about.len() > 0)
}

/// Makes the database's file if there is none. The caller holds the gate until it has its tables.
pub(super) fn make(home: &Home) -> Result<()> {
    let [database, log, index] = paths(home);
    if database.exists() {
        // SQLite would take it for a new store, and delete its log.
        let is_emptied = is_blank(home) && super::commits::has_rung(home);
        return if is_emptied { Err(emptied(home)) } else { Ok(()) };
    }
    // What a deleted store has left is no part of the new one, and a daemon may still have it open.
    if log.exists() {
        fs_err::rename(&log, log.with_added_extension("old"))?;
    }
    if index.exists() {
        fs_err::remove_file(index)?;
    }
    // SQLite would follow the umask.
    crate::home::private().create_new(true).open(database)?;
    Ok(crate::home::sync_dir(&home.state())?)
}

fn emptied(home: &Home) -> Error {
    tailpost_protocol::damaged(format!("{} has been emptied", home.database().display()))
        .hint("restore a backup, or delete that file to start again with no mail")
}

/// The files that a connection has open. SQLite would go on writing to them after they were deleted.
pub(super) struct Opened {
    files: [Known; 3],
    /// The count of commits that the database file itself last showed. It only ever goes up.
    checkpointed: Option<Commits>,
    is_overwritten: bool,
}

type Identity = (u64, u64);
/// A path, and the file that it led to.
type Known = (PathBuf, Option<Identity>);

fn replaced() -> Error {
    Cause::Replaced
        .because("the store has been deleted, moved or replaced since this process opened it")
        .hint("once the home is as it should be, restart the daemon and any workers")
}

impl Opened {
    pub fn of(home: &Home) -> Self {
        let files = paths(home).map(|path| {
            let identity = identity(&path);
            (path, identity)
        });
        Self { checkpointed: header_count(&files[0]), files, is_overwritten: false }
    }

    pub fn check(&self) -> Result<()> {
        let are_same = self.files.iter().all(|(path, opened)| identity(path) == *opened);
        if are_same && !self.is_overwritten { Ok(()) } else { Err(replaced()) }
    }

    /// Also notices a database that was copied over in place. It needs the write lock, and the true count.
    pub fn check_contents(&mut self, count: Commits) -> Result<()> {
        if let Some(before) = self.checkpointed {
            self.checkpointed = header_count(&self.files[0]);
            self.is_overwritten |=
                self.checkpointed.is_none_or(|now| before.is_after(now) || now.is_after(count));
        }
        if self.is_overwritten { Err(replaced()) } else { Ok(()) }
    }
}

/// Asks for the inode alone. Once a file's times have been read, Linux keeps them exact, which slows each sync.
#[cfg(target_os = "linux")]
fn identity(path: &Path) -> Option<Identity> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
    let about = statx(CWD, path, AtFlags::empty(), StatxFlags::INO).ok()?;
    Some((makedev(about.stx_dev_major, about.stx_dev_minor), about.stx_ino))
}

#[cfg(all(unix, not(target_os = "linux")))]
fn identity(path: &Path) -> Option<Identity> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().ok().map(|about| (about.dev(), about.ino()))
}

/// Closing any descriptor of a file would drop SQLite's locks on it, so these are never closed.
#[cfg(unix)]
fn with_kept_open<T>((path, known): &Known, look: impl FnOnce(&std::fs::File) -> Option<T>) -> Option<T> {
    use std::collections::btree_map::{BTreeMap, Entry};
    static KEPT: std::sync::Mutex<BTreeMap<Identity, std::fs::File>> = std::sync::Mutex::new(BTreeMap::new());
    match KEPT.lock().ok()?.entry((*known)?) {
        Entry::Occupied(kept) => look(kept.get()),
        Entry::Vacant(place) => look(place.insert(std::fs::File::open(path).ok()?)),
    }
}

#[cfg(unix)]
fn header_count(database: &Known) -> Option<Commits> {
    use std::os::unix::fs::FileExt;
    let mut bytes = [0; 4];
    with_kept_open(database, |file| file.read_exact_at(&mut bytes, Commits::HEADER_OFFSET).ok())?;
    Some(Commits(i32::from_be_bytes(bytes)))
}

/// The process that holds the write lock, which in SQLite's format is byte 120 of the log's index.
#[cfg(unix)]
pub(super) fn writer_of(home: &Home) -> Option<u32> {
    use rustix::process::{Flock, FlockType, fcntl_getlk};
    let wanted = Flock { start: 120, length: 1, ..Flock::from(FlockType::WriteLock) };
    let [.., index] = paths(home);
    let known = identity(&index);
    let held = with_kept_open(&(index, known), |file| fcntl_getlk(file, &wanted).ok()?)?;
    held.pid?.as_raw_nonzero().get().try_into().ok()
}

// Windows lets nobody delete or overwrite a file that SQLite has open, and does not name a lock's holder.
#[cfg(not(unix))]
fn identity(_: &Path) -> Option<Identity> {
    None
}

#[cfg(not(unix))]
fn header_count(_: &Known) -> Option<Commits> {
    None
}

#[cfg(not(unix))]
pub(super) fn writer_of(_: &Home) -> Option<u32> {
    None
}
