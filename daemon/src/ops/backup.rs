//! `prune` and `backup`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use tailpost_config::Time;
use tailpost_mailbox::home::{Bell, Lock, sync_dir};
use tailpost_mailbox::prune::{Pruned, Shelf};
use tailpost_mailbox::{Code, Result, Store};

use crate::App;

#[derive(Debug, Serialize)]
pub struct Backup {
    pub path: PathBuf,
    pub files: u64,
    pub bytes: u64,
}

/// Visits the regular files at or under a path. It follows no symlink, and one that vanishes is no error.
fn walk(path: &Path, visit: &mut impl FnMut(&Path, u64) -> Result<()>) -> Result<()> {
    match fs_err::symlink_metadata(path) {
        Ok(about) if about.is_file() => visit(path, about.len()),
        Ok(about) if about.is_dir() => {
            fs_err::read_dir(path)?.try_for_each(|entry| walk(&entry?.path(), visit))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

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
    /// Held by whatever removes files, and by a backup, which needs them to stay.
    pub(crate) async fn lock_files(&self) -> Result<Lock> {
        let home = self.home.clone();
        crate::files::blocking(move || home.lock("files")).await
    }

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
                pruned.bytes += crate::files::blocking(move || {
                    paths.iter().map(|path| remove(path, apply)).sum::<Result<u64>>()
                })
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
            crate::files::blocking(move || Store::open(&home, Bell::Command)?.empty_log()).await?;
        }
        Ok(pruned)
    }

    /// Writes the home as a tar archive. Unpacking it into an empty folder restores it.
    pub async fn backup(&self, path: &Path) -> Result<Backup> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().filter(|_| !path.exists());
        let folder = folder.ok_or_else(|| {
            Code::AlreadySet
                .because(format!("{} exists", path.display()))
                .hint("a backup never overwrites; choose a new name")
        })?;
        let _nothing_removed = self.lock_files().await?;
        // The store is copied first, so every file that it knows of is already there.
        let store = tempfile::NamedTempFile::new_in(folder).map_err(|error| {
            Code::Storage.because(format!("cannot write in {}: {error}", folder.display()))
        })?;
        self.read(|db| db.copy_to(store.path()))?;
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        let (mut archive, mut files) = (tar::Builder::new(io::BufWriter::new(draft.as_file())), 0);
        let mut add = |source: &Path, name: &Path| {
            let file = match fs_err::File::open(source) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                opened => opened?,
            };
            let mut header = tar::Header::new_gnu();
            header.set_metadata(&file.metadata()?);
            header.set_mode(0o600);
            files += 1;
            // A run's output may be growing, and an entry must be exactly as long as its header says.
            let size = header.size()?;
            Ok(archive.append_data(&mut header, name, file.chain(io::repeat(0)).take(size))?)
        };
        add(store.path(), Path::new("state/tailpost.db"))?;
        add(&self.home.config(), Path::new("config.json"))?;
        // An upload moves into the inbox, so in this order it is seen in one or the other.
        for part in ["uploads", "outbox", "inbox"] {
            walk(&self.home.path().join(part), &mut |file, _| {
                let is_partial = file.extension().is_some_and(|ending| ending == "part")
                    && !file.parent().is_some_and(|p| p.ends_with("files"));
                if is_partial {
                    Ok(())
                } else {
                    add(file, file.strip_prefix(self.home.path()).unwrap_or(file))
                }
            })?;
        }
        archive.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        let bytes = draft.persist_noclobber(&path).map_err(|error| error.error)?.metadata()?.len();
        sync_dir(folder)?;
        Ok(Backup { path, files, bytes })
    }
}
