//! A command's wait for the outbox. With no daemon, the command is the courier.

use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::outbox::{Delivery, backoff};
use tailpost_protocol::{MessageId, Result};
use tailpost_store::Db;
use tailpost_store::outbox::{Entry, Line};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::attempt::Courier;
use crate::link::CONNECT;
use crate::{LocalNode, clock};

/// Waits until one entry has been tried, or with `None` the whole line. With no daemon, it tries itself.
pub(crate) async fn await_attempt(
    here: &LocalNode,
    line: &Line,
    id: Option<&MessageId>,
    since: Time,
    patience: Duration,
) -> Result<()> {
    let is_tried = |db: &Db<'_>| {
        let waits = id.map_or_else(|| db.has_queued(line.id, &[]), |id| db.is_queued(id))?;
        Ok(!waits || db.has_failed_since(line.id, since, Time::now())?)
    };
    if here.home.daemon_runs()? {
        return timeout(patience, here.until(|db| Ok(is_tried(db)?.then_some(())))).await.unwrap_or(Ok(()));
    }
    let give_up_at = Instant::now() + patience + CONNECT / 2;
    let _only_one = loop {
        if here.read(is_tried)? || Instant::now() >= give_up_at {
            return Ok(());
        }
        match here.home.try_lock(&line.id.lock_name())? {
            Some(lock) => break lock,
            None => sleep(Duration::from_millis(2)).await,
        }
    };
    let attempt = async { Courier::new(here, line, patience)?.drain().await.map(drop) };
    // An upload takes as long as it takes, and has its own watch for a stall.
    if here.read(|db| db.has_upload_queued(line.id))? {
        return attempt.await;
    }
    timeout_at(give_up_at, attempt).await.unwrap_or(Ok(()))
}

/// Waits until an entry has left the queue. With no daemon, it makes the attempts itself.
pub(crate) async fn deliver(here: &LocalNode, id: &str) -> Result<Entry> {
    let mut failures = 0;
    loop {
        let entry = here.read(|db| db.find_entry(id))?;
        if entry.state != Delivery::Queued {
            return Ok(entry);
        }
        if failures > 0 {
            sleep(backoff(failures, None, rand::random()).min(Duration::from_secs(2))).await;
            clock::catch_up(here).await?;
        }
        await_attempt(here, &entry.line, Some(entry.id()), Time::now(), CONNECT).await?;
        failures += 1;
    }
}

/// How long a command waits for its first attempt.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);
