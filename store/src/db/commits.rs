//! Each commit is counted in the store, and then in a bell. A store that is behind a bell has lost commits.

use std::io::Write;
use std::path::Path;

use tailpost_protocol::Result;

use super::Db;
use crate::Home;
use crate::home::{Bell, private};

/// A count that wraps. It is SQLite's `application_id`, since most commits write the first page anyway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Commits(pub(super) i32);

impl Commits {
    #[cfg(unix)]
    pub(super) const HEADER_OFFSET: u64 = 68;

    pub fn is_after(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) > 0
    }

    /// How many commits `earlier` lacks.
    pub fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0).unsigned_abs()
    }

    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// The highest count that a bell has been rung with. It is not synced, so the store may be further.
    pub fn witnessed(home: &Home) -> Option<Self> {
        let read = |bell| {
            let text = fs_err::read_to_string(home.bell(bell)).ok()?;
            let (first, second) = text.trim().split_once(' ')?;
            // A read that overlaps a write may see some digits of each.
            u32::from_str_radix(first, 16)
                .ok()
                .filter(|_| first == second)
                .map(|count| Self(count.cast_signed()))
        };
        let counts = [Bell::Daemon, Bell::Command].into_iter().filter_map(read);
        counts.reduce(|a, b| if a.is_after(b) { a } else { b })
    }

    /// The commit stands even if nobody hears of it; waiters also look now and then.
    pub(super) fn ring(self, bell: &Path) {
        let line = format!("{0:08x} {0:08x}\n", self.0);
        // macOS and Windows report a write only once the file is closed, so it is not kept open.
        let _ = private().open(bell).and_then(|mut bell| bell.write_all(line.as_bytes()));
    }
}

/// Whether anything was ever committed in this home.
pub(super) fn has_rung(home: &Home) -> bool {
    [Bell::Daemon, Bell::Command]
        .into_iter()
        .any(|bell| home.bell(bell).metadata().is_ok_and(|about| about.len() > 0))
}

impl Db<'_> {
    pub(crate) fn commits(&self) -> Result<Commits> {
        Ok(Commits(self.one("PRAGMA application_id", [], |row| row.get(0))?.unwrap_or(0)))
    }

    pub(super) fn set_commits(&self, count: Commits) -> Result<()> {
        self.run_script(&format!("PRAGMA application_id = {}", count.0))
    }
}
