//! `prune`, and the daemon's `retention`.

use std::time::Duration;

use tailpost_config::Time;
use tailpost_mailbox::home::{Bell, Lock};
use tailpost_mailbox::prune::{AT_ONCE, Old, Pruned, Shelf};
use tailpost_mailbox::{Result, Store};

use crate::App;
use crate::files::{blocking, remove, size_of_all};

impl App {
    /// Removes the mail that was finished or archived longer ago than `age`, with its files.
    pub async fn prune(&self, age: Duration, apply: bool) -> Result<Pruned> {
        let no_backup = self.lock_files().await?;
        let (now, mut pruned, mut found) =
            (Time::now(), Pruned { applied: apply, ..Pruned::default() }, Vec::new());
        let mut shelves = self.read(|db| db.shelves())?.into_iter().peekable();
        while let Some(shelf) = shelves.next() {
            let mut after = 0;
            loop {
                let page = self.read(|db| db.prunable(shelf, after, now - age, now))?;
                let last = page.last().map(|old| old.seq);
                found.extend(page);
                // Lanes may be many and small, so they share transactions. A sent request goes before its responses.
                let is_followed =
                    matches!((shelf, shelves.peek()), (Shelf::Received(_), Some(Shelf::Received(_))));
                if found.len() >= AT_ONCE || (last.is_none() && !is_followed) {
                    let found = std::mem::take(&mut found);
                    if apply {
                        self.remove_old(found, (now - age, now), &no_backup, &mut pruned).await?;
                    } else {
                        self.count_old(&found, &mut pruned)?;
                    }
                }
                let Some(last) = last else { break };
                after = last;
                tokio::task::yield_now().await;
            }
        }
        if apply && pruned.bytes > 0 {
            self.write(|tx| tx.drop_unused()).await?;
            while self.write(|tx| tx.give_space_back()).await? {}
            let home = self.home.clone();
            blocking(move || Store::open(&home, Bell::Command)?.empty_log()).await?;
        }
        Ok(pruned)
    }

    fn count_old(&self, found: &[Old], pruned: &mut Pruned) -> Result<()> {
        for old in found {
            pruned.count(old);
            if let Shelf::Received(_) = old.shelf {
                pruned.bytes +=
                    size_of_all(&self.home.message_dir(&old.id))? + size_of_all(&self.home.record(&old.id))?;
            }
        }
        Ok(())
    }

    /// Each is judged again as it is removed, and its files go only after that.
    async fn remove_old(
        &self,
        found: Vec<Old>,
        (cutoff, now): (Time, Time),
        no_backup: &Lock,
        pruned: &mut Pruned,
    ) -> Result<()> {
        let removed = self.write(move |tx| {
            let remove =
                |old: &Old| Ok(tx.prune(old, cutoff, now)?.map(|snapshots| (old.clone(), snapshots)));
            found.iter().map(remove).collect::<Result<Vec<_>>>()
        });
        for (old, snapshots) in removed.await?.into_iter().flatten() {
            pruned.count(&old);
            for snapshot in snapshots {
                if !self.read(|db| db.wants_snapshot(&snapshot))? {
                    pruned.bytes += remove(&self.home.snapshots().join(snapshot));
                }
            }
        }
        pruned.bytes += self.clear_litter(no_backup).await?;
        Ok(())
    }
}
