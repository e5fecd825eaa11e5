//! What the passing of time does: deadlines, expiries and lapsed leases. With no daemon, operations store it.

use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::Result;
use tailpost_protocol::work::Worker;
use tailpost_store::Mailbox;
use tokio::time::sleep;

use crate::tasks::sleep_until;

/// How long an operation that only reads waits for another process's write.
const LITTLE_PATIENCE: Duration = Duration::from_secs(1);
/// Under load every commit may bring a new deadline, and one look will do for many.
const PAUSE: Duration = Duration::from_millis(10);

pub(crate) fn next_due(mailbox: &Mailbox) -> Result<Option<Time>> {
    Ok(mailbox.read(|db| db.next_due())?.map(|(_, at)| at))
}

/// Stores all that has come due, and lapses the claims of workers that have died.
pub async fn catch_up(mailbox: &Mailbox) -> Result<()> {
    // First, so that a hold names the death of a worker and not the lapse that follows it.
    live_workers(mailbox).await?;
    while next_due(mailbox)?.is_some_and(|at| at <= Time::now()) {
        mailbox.change(|tx, config, now| tx.handle_due(config, now)).await?;
    }
    Ok(())
}

/// The same before a read, which must go on working when the store is too full, or too busy, to take a change.
pub async fn catch_up_if_able(mailbox: &Mailbox) {
    let _ = catch_up(&mailbox.with_patience(LITTLE_PATIENCE)).await;
}

/// A pause for a wait that only reads. It ends once the next thing has come due, and been stored if that can be done.
/// Safe to drop.
pub(crate) async fn pass_next(mailbox: &Mailbox) -> Result<()> {
    sleep_until(next_due(mailbox)?).await;
    if catch_up(&mailbox.with_patience(LITTLE_PATIENCE)).await.is_err() {
        // It is still due, and the wait must not spin.
        sleep(LITTLE_PATIENCE).await;
    }
    Ok(())
}

/// The daemon's task.
pub async fn keep(mailbox: Mailbox) -> Result<()> {
    let mut changes = mailbox.changes();
    loop {
        catch_up(&mailbox).await?;
        sleep(PAUSE).await;
        tokio::select! {
            () = changes.next() => {}
            () = sleep_until(next_due(&mailbox)?) => {}
        }
    }
}

/// The workers that are alive. The claims of the others lapse.
pub(crate) async fn live_workers(mailbox: &Mailbox) -> Result<Vec<Worker>> {
    let mut alive = Vec::new();
    for worker in mailbox.read(|db| db.workers())? {
        match mailbox.home.try_lock(&worker.lock_name())? {
            None => alive.push(worker),
            Some(lock) => {
                mailbox.change(move |tx, config, now| tx.remove_worker(config, &worker.id, now)).await?;
                lock.remove();
            }
        }
    }
    Ok(alive)
}
