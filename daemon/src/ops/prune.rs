//! `prune`, and the daemon's `retention`.

use std::path::Path;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_mailbox::home::Bell;
use tailpost_mailbox::prune::{Pruned, Shelf};
use tailpost_mailbox::{Result, Store};

use crate::App;
use crate::files::{blocking, walk};

/// Gives the bytes at a path, and with `apply` removes them.
fn remove(path: &Path, apply: bool) -> Result<u64> {
    let mut bytes = 0;
    walk(path, &mut |_, size| {
        bytes += size;
        Ok(())
    })?;
    match fs_err::symlink_metadata(path) {
        Ok(about) if apply && about.is_dir() => fs_err::remove_dir_all(path)?,
        Ok(_) if apply => fs_err::remove_file(path)?,
        _ => {}
    }
    Ok(bytes)
}

impl App {
    /// Removes the mail that was finished longer ago than `age`, with its files.
    pub async fn prune(&self, age: Duration, apply: bool) -> Result<Pruned> {
        let _no_backup = self.lock_files().await?;
        let (now, mut pruned) = (Time::now(), Pruned { applied: apply, ..Pruned::default() });
        for shelf in self.read(|db| db.shelves())? {
            let mut after = 0;
            loop {
                let page = self.read(|db| db.prunable(shelf, after, now - age, now))?;
                let Some(last) = page.last() else { break };
                after = last.seq;
                *match shelf {
                    Shelf::Received(_) => &mut pruned.received,
                    Shelf::Sent => &mut pruned.sent,
                    Shelf::Events => &mut pruned.events,
                } += page.len() as u64;
                pruned.bytes += page.iter().map(|old| old.bytes).sum::<u64>();
                // Files first: after a crash the rows are still there to be found again.
                let ids = page.iter().filter(|_| matches!(shelf, Shelf::Received(_))).map(|old| &old.id);
                let paths: Vec<_> =
                    ids.flat_map(|id| [self.home.message_dir(id), self.home.record(id)]).collect();
                pruned.bytes +=
                    blocking(move || paths.iter().map(|path| remove(path, apply)).sum::<Result<u64>>())
                        .await?;
                if apply {
                    let snapshots = self
                        .write(move |tx| {
                            page.iter().map(|old| tx.prune(shelf, old)).collect::<Result<Vec<_>>>()
                        })
                        .await?;
                    for snapshot in snapshots
                        .concat()
                        .iter()
                        .filter(|name| self.read(|db| db.wants_snapshot(name)) == Ok(false))
                    {
                        pruned.bytes += remove(&self.home.snapshots().join(snapshot), true)?;
                    }
                }
            }
        }
        if apply && pruned.bytes > 0 {
            while self.write(|tx| tx.give_space_back()).await? {}
            let home = self.home.clone();
            blocking(move || Store::open(&home, Bell::Command)?.empty_log()).await?;
        }
        Ok(pruned)
    }
}
