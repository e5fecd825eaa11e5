//! Removes the files that nothing refers to any more, and applies `retention`.

use std::path::Path;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_mailbox::Result;
use tailpost_mailbox::home::Lock;
use tailpost_mailbox::inbox::State;
use tokio::time::{sleep, timeout};

use super::blocking;
use crate::App;
use crate::serve::sleep_until;

const EVERY: Duration = Duration::from_mins(10);
const PRUNE_EVERY: Duration = Duration::from_hours(6);
/// A snapshot has no message yet while it is being made.
const TIME_TO_MAKE: Duration = Duration::from_hours(1);

/// The daemon's task.
pub(crate) async fn sweeper(app: App) -> Result<()> {
    let mut last_pruned: Option<std::time::Instant> = None;
    loop {
        // A backup may hold the lock for long, and none of this is urgent.
        let Some(no_backup) = app.home.try_lock("files")? else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        app.sweep_with(&no_backup).await?;
        drop(no_backup);
        if let Some(age) =
            app.config().retention.filter(|_| last_pruned.is_none_or(|at| at.elapsed() >= PRUNE_EVERY))
        {
            let pruned = app.prune(age.0, true).await?;
            tracing::info!(received = pruned.received, sent = pruned.sent, bytes = pruned.bytes, "pruned");
            last_pruned = Some(std::time::Instant::now());
        }
        timeout(EVERY, tidy_promptly(&app)).await.unwrap_or(Ok(()))?;
    }
}

/// What a peer has left behind counts against it until it is gone, so that does not wait for the next sweep.
async fn tidy_promptly(app: &App) -> Result<()> {
    loop {
        let (has_litter, expiry) = app.read(|db| Ok((!db.litter()?.is_empty(), db.staged_until(None)?)))?;
        if !has_litter && expiry.is_none_or(|at| at > Time::now()) {
            tokio::select! {
                () = app.signals.litter.notified() => {}
                () = sleep_until(expiry) => {}
            }
        } else if let Some(no_backup) = app.home.try_lock("files")? {
            app.clear_litter(&no_backup).await?;
            app.clear_uploads(&no_backup).await?;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

impl App {
    /// Held by whatever removes files, and by a backup, which needs them to stay.
    pub(crate) async fn lock_files(&self) -> Result<Lock> {
        let home = self.home.clone();
        blocking(move || home.lock("files")).await
    }

    /// Gives the number of folders removed.
    pub(crate) async fn sweep(&self) -> Result<u32> {
        self.sweep_with(&self.lock_files().await?).await
    }

    async fn sweep_with(&self, no_backup: &Lock) -> Result<u32> {
        for id in self.change(|tx, _, now| tx.expire_offers(now)).await? {
            tracing::warn!(%id, "the offer of its files has lapsed, with no sign that they were fetched");
        }
        self.clear_litter(no_backup).await?;
        let app = self.clone();
        let snapshots = blocking(move || {
            remove_unless(&app.home.snapshots(), |name, age| {
                Ok(age < TIME_TO_MAKE || app.read(|db| db.wants_snapshot(name))?)
            })
        });
        Ok(snapshots.await? + self.clear_uploads(no_backup).await?)
    }

    async fn clear_uploads(&self, _no_backup: &Lock) -> Result<u32> {
        // This fails if the home is no longer this store's, and then its files are not ours to remove.
        self.write(|_| Ok(())).await?;
        let (app, now) = (self.clone(), Time::now());
        let removed = blocking(move || {
            remove_unless(&app.home.uploads(), |stem, _| match stem.split('+').next().map(str::parse) {
                Some(Ok(id)) => app.read(|db| db.wants_uploads(&id, now)),
                _ => Ok(true),
            })
        })
        .await?;
        self.write(move |tx| tx.unstage_expired(now)).await.map(|()| removed)
    }

    /// Removes the files of messages that have gone. Gives their bytes.
    pub(crate) async fn clear_litter(&self, _no_backup: &Lock) -> Result<u64> {
        let mut bytes = 0;
        loop {
            let (ids, mut paths) = (self.write(|tx| tx.litter()).await?, Vec::new());
            if ids.is_empty() {
                return Ok(bytes);
            }
            for id in &ids {
                // The id of a response that was forgotten may have been used again.
                if self.read(|db| db.message(id))?.is_none_or(|message| message.state == State::Pruned) {
                    paths.extend([self.home.message_dir(id), self.home.record(id)]);
                }
            }
            bytes += blocking(move || Ok(paths.iter().map(|path| remove(path)).sum::<u64>())).await?;
            self.write(move |tx| tx.clear_litter(&ids)).await?;
        }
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
