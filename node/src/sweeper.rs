//! The daemon's task that tidies the home's files, and applies `retention`.

use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::Result;
use tokio::time::{sleep, timeout};

use crate::tasks::sleep_until;
use crate::{LocalNode, files, prune};

const EVERY: Duration = Duration::from_mins(10);

const PRUNE_EVERY: Duration = Duration::from_hours(6);

/// The daemon's task.
pub async fn sweeper(here: LocalNode) -> Result<()> {
    let mut last_pruned: Option<std::time::Instant> = None;
    loop {
        // A backup may hold the lock for long, and none of this is urgent.
        let Some(no_backup) = here.home.try_lock("files")? else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        files::sweep_with(&here, &no_backup).await?;
        drop(no_backup);
        if let Some(age) =
            here.config().retention.filter(|_| last_pruned.is_none_or(|at| at.elapsed() >= PRUNE_EVERY))
        {
            let pruned = prune::prune(&here, age.0, true).await?;
            tracing::info!(received = pruned.received, sent = pruned.sent, bytes = pruned.bytes, "pruned");
            last_pruned = Some(std::time::Instant::now());
        }
        timeout(EVERY, tidy_promptly(&here)).await.unwrap_or(Ok(()))?;
    }
}

/// What a peer has left behind counts against it until it is gone, so that does not wait for the next sweep.
async fn tidy_promptly(here: &LocalNode) -> Result<()> {
    loop {
        let (has_litter, expiry) = here.read(|db| Ok((!db.litter()?.is_empty(), db.staged_until(None)?)))?;
        if !has_litter && expiry.is_none_or(|at| at > Time::now()) {
            tokio::select! {
                () = here.signals.litter.notified() => {}
                () = sleep_until(expiry) => {}
            }
        } else if let Some(no_backup) = here.home.try_lock("files")? {
            files::clear_litter(here, &no_backup).await?;
            files::clear_uploads(here, &no_backup).await?;
        }
        sleep(Duration::from_millis(100)).await;
    }
}
