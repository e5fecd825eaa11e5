//! Each commit is counted in the store, and then in a bell. A store that is behind a bell has lost commits.

use std::io::{Seek, Write};

use fs_err::File;

use super::Db;

use crate::Result;

/// A count that wraps. It is SQLite's `application_id`, since most commits write the first page anyway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Commits(pub(super) i32);

impl Commits {
    #[cfg(unix)]
    pub(super) const HEADER_OFFSET: u64 = 68;

    pub fn is_after(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) > 0
    }

    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// The commit stands even if nobody hears of it; waiters also look now and then.
    pub(super) fn ring(self, bell: &mut File) {
        let line = format!("{0:08x} {0:08x}\n", self.0);
        let _ = bell.rewind().and_then(|()| bell.write_all(line.as_bytes()));
    }
}

impl Db<'_> {
    pub(crate) fn commits(&self) -> Result<Commits> {
        Ok(Commits(self.one("PRAGMA application_id", [], |row| row.get(0))?.unwrap_or(0)))
    }

    pub(super) fn set_commits(&self, count: Commits) -> Result<()> {
        Ok(self.0.execute_batch(&format!("PRAGMA application_id = {}", count.0))?)
    }
}
