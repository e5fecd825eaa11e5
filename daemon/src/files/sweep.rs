//! Removes snapshots and uploads that nothing refers to any more, and applies `retention`.

use std::path::Path;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_mailbox::Result;
use tailpost_mailbox::home::Lock;

use super::blocking;
use crate::App;

const EVERY: Duration = Duration::from_mins(10);
const PRUNE_EVERY: Duration = Duration::from_hours(6);
/// A snapshot has no message yet while it is being made.
const TIME_TO_MAKE: Duration = Duration::from_hours(1);

/// The daemon's task.
pub(crate) async fn sweeper(app: App) -> Result<()> {
    let mut last_pruned: Option<std::time::Instant> = None;
    loop {
        app.sweep().await?;
        if let Some(age) =
            app.config().retention.filter(|_| last_pruned.is_none_or(|at| at.elapsed() >= PRUNE_EVERY))
        {
            let pruned = app.prune(age.0, true).await?;
            tracing::info!(received = pruned.received, sent = pruned.sent, bytes = pruned.bytes, "pruned");
            last_pruned = Some(std::time::Instant::now());
        }
        tokio::time::sleep(EVERY).await;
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
        let _no_backup = self.lock_files().await?;
        self.change(|tx, _, now| tx.expire_offers(now).and_then(|()| tx.unstage(None, now))).await?;
        let app = self.clone();
        blocking(move || {
            let snapshots = remove_unless(&app.home.snapshots(), |name, age| {
                Ok(age < TIME_TO_MAKE || app.read(|db| db.wants_snapshot(name))?)
            })?;
            let uploads =
                remove_unless(&app.home.uploads(), |stem, _| match stem.split('+').next().map(str::parse) {
                    Some(Ok(id)) => app.read(|db| db.wants_uploads(&id, Time::now())),
                    _ => Ok(true),
                })?;
            Ok(snapshots + uploads)
        })
        .await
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
