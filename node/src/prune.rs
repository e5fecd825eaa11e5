//! `prune`, and the daemon's `retention`.

use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::Result;
use tailpost_store::home::{Bell, Lock};
use tailpost_store::prune::{AT_ONCE, Old, Pruned, Shelf};
use tailpost_store::{Mailbox, Store};

use crate::files::{self, remove, size_of_all};
use crate::tasks::blocking;

/// Removes the mail that was finished or archived longer ago than `age`, with its files.
pub async fn prune(mailbox: &Mailbox, age: Duration, apply: bool) -> Result<Pruned> {
    let no_backup = files::lock_files(mailbox).await?;
    let now = Time::now();
    let mut pruned = Pruned { applied: apply, ..Pruned::default() };
    let mut found = Vec::new();
    let mut shelves = mailbox.read(|db| db.shelves())?.into_iter().peekable();
    while let Some(shelf) = shelves.next() {
        let mut after = 0;
        loop {
            let page = mailbox.read(|db| db.prunable(shelf, after, now - age, now))?;
            let last = page.last().map(|old| old.seq);
            found.extend(page);
            // Trays may be many and small, so they share transactions. A sent request goes before its responses.
            let is_followed =
                matches!((shelf, shelves.peek()), (Shelf::Received(_), Some(Shelf::Received(_))));
            if found.len() >= AT_ONCE || (last.is_none() && !is_followed) {
                let found = std::mem::take(&mut found);
                if apply {
                    remove_old(mailbox, found, (now - age, now), &no_backup, &mut pruned).await?;
                } else {
                    count_old(mailbox, &found, &mut pruned)?;
                }
            }
            let Some(last) = last else { break };
            after = last;
            tokio::task::yield_now().await;
        }
    }
    if apply && pruned.bytes > 0 {
        mailbox.write(|tx| tx.drop_unused()).await?;
        while mailbox.write(|tx| tx.give_space_back()).await? {}
        let home = mailbox.home.clone();
        blocking(move || Store::open(&home, Bell::Command)?.empty_log()).await?;
    }
    Ok(pruned)
}

fn count_old(mailbox: &Mailbox, found: &[Old], pruned: &mut Pruned) -> Result<()> {
    for old in found {
        pruned.count(old);
        if let Shelf::Received(_) = old.shelf {
            pruned.bytes += size_of_all(&mailbox.home.message_dir(&old.id))?
                + size_of_all(&mailbox.home.record(&old.id))?;
        }
    }
    Ok(())
}

/// Each is judged again as it is removed, and its files go only after that.
async fn remove_old(
    mailbox: &Mailbox,
    found: Vec<Old>,
    (cutoff, now): (Time, Time),
    no_backup: &Lock,
    pruned: &mut Pruned,
) -> Result<()> {
    let removed = mailbox.write(move |tx| {
        let remove = |old: &Old| Ok(tx.prune(old, cutoff, now)?.map(|snapshots| (old.clone(), snapshots)));
        found.iter().map(remove).collect::<Result<Vec<_>>>()
    });
    for (old, snapshots) in removed.await?.into_iter().flatten() {
        pruned.count(&old);
        for snapshot in snapshots {
            if !mailbox.read(|db| db.wants_snapshot(&snapshot))? {
                pruned.bytes += remove(&mailbox.home.snapshots().join(snapshot));
            }
        }
    }
    pruned.bytes += files::clear_litter(mailbox, no_backup).await?;
    Ok(())
}
