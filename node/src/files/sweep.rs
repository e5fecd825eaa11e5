//! Removes the files that nothing refers to any more.

use std::path::Path;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::Result;
use tailpost_protocol::work::State;
use tailpost_store::Mailbox;
use tailpost_store::home::Lock;

use crate::LocalNode;
use crate::tasks::blocking;

/// A snapshot has no message yet while it is being made.
const TIME_TO_MAKE: Duration = Duration::from_hours(1);

/// Held by whatever removes files, and by a backup, which needs them to stay.
pub(crate) async fn lock_files(mailbox: &Mailbox) -> Result<Lock> {
    let home = mailbox.home.clone();
    blocking(move || home.lock("files")).await
}

/// Gives the number of folders removed.
pub(crate) async fn sweep(here: &LocalNode) -> Result<u32> {
    sweep_with(here, &lock_files(here).await?).await
}

pub(crate) async fn sweep_with(here: &LocalNode, no_backup: &Lock) -> Result<u32> {
    for id in here.change(|tx, _, now| tx.expire_offers(now)).await? {
        tracing::warn!(%id, "the offer of its files has lapsed, with no sign that they were fetched");
    }
    clear_litter(here, no_backup).await?;
    let sweeping = here.clone();
    let snapshots = blocking(move || {
        remove_unless(&sweeping.home.snapshots(), |name, age| {
            Ok(age < TIME_TO_MAKE || sweeping.read(|db| db.wants_snapshot(name))?)
        })
    });
    Ok(snapshots.await? + clear_uploads(here, no_backup).await?)
}

pub(crate) async fn clear_uploads(here: &LocalNode, _no_backup: &Lock) -> Result<u32> {
    // This fails if the home is no longer this store's, and then its files are not ours to remove.
    here.write(|_| Ok(())).await?;
    let (sweeping, now) = (here.clone(), Time::now());
    let removed = blocking(move || {
        remove_unless(&sweeping.home.uploads(), |stem, _| match stem.split('+').next().map(str::parse) {
            Some(Ok(id)) => sweeping.read(|db| db.wants_uploads(&id, now)),
            _ => Ok(true),
        })
    })
    .await?;
    here.write(move |tx| tx.unstage_expired(now)).await.map(|()| removed)
}

/// Removes the files of messages that have gone. Gives their bytes.
pub(crate) async fn clear_litter(mailbox: &Mailbox, _no_backup: &Lock) -> Result<u64> {
    let mut bytes = 0;
    loop {
        let (ids, mut paths) = (mailbox.write(|tx| tx.litter()).await?, Vec::new());
        if ids.is_empty() {
            return Ok(bytes);
        }
        for id in &ids {
            // The id of a response that was forgotten may have been used again.
            if mailbox.read(|db| db.message(id))?.is_none_or(|message| message.state == State::Pruned) {
                paths.extend([mailbox.home.message_dir(id), mailbox.home.record(id)]);
            }
        }
        bytes += blocking(move || Ok(paths.iter().map(|path| remove(path)).sum::<u64>())).await?;
        mailbox.write(move |tx| tx.clear_litter(&ids)).await?;
    }
}

fn remove_unless(folder: &Path, is_wanted: impl Fn(&str, Duration) -> Result<bool>) -> Result<u32> {
    let mut removed = 0;
    for entry in fs_err::read_dir(folder).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|about| about.modified()).ok().and_then(|at| at.elapsed().ok());
        if !is_wanted(&entry.file_name().to_string_lossy(), age.unwrap_or_default())? {
            removed += u32::from(fs_err::remove_dir_all(entry.path()).is_ok());
        }
    }
    Ok(removed)
}

/// Gives the bytes that it has freed. What cannot be removed is logged, and holds up nothing else.
pub(crate) fn remove(path: &Path) -> u64 {
    let Ok(about) = fs_err::symlink_metadata(path) else { return 0 };
    let bytes = super::size_of_all(path).unwrap_or(0);
    let removed = if about.is_dir() { fs_err::remove_dir_all(path) } else { fs_err::remove_file(path) };
    removed.inspect_err(|error| tracing::warn!(%error, "files were left behind")).map_or(0, |()| bytes)
}
