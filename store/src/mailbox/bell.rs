//! Waiting for the store to change, without polling it.

use std::time::{Duration, Instant};

use crate::Db;
use crate::home::Bell;
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use tailpost_protocol::Result;
use tokio::sync::watch;

use crate::Mailbox;

/// How often a waiter looks anyway, for file systems that report nothing.
pub const BACKSTOP: Duration = Duration::from_secs(5);

/// Closing a file watch delays a process's exit by about 8 ms, so a wait shorter than this polls instead.
const SHORT_WAIT: Duration = Duration::from_millis(25);

/// What counts as a change. Reads must not, or looking at the config would ring its bell. Nor must a deletion, which
/// Linux also reports as a change of metadata: a daemon that it stirred would make files under the feet of `rm -r`.
///
/// macOS reports a write only when its file is closed. Linux is asked for the same, so that the two behave alike.
const WRITES: EventKindMask = if cfg!(target_os = "linux") {
    EventKindMask::CREATE.union(EventKindMask::MODIFY_NAME).union(EventKindMask::ACCESS_CLOSE)
} else {
    EventKindMask::CORE.difference(EventKindMask::REMOVE)
};

/// Kept alive for its callback. `None` if the system would not give us one.
pub(crate) struct Watcher(Option<RecommendedWatcher>);

/// News of commits. Get it before the first query, or a commit can slip between the two.
pub struct Changes {
    receiver: watch::Receiver<()>,
    backstop: Duration,
}

impl Changes {
    /// Returns when something may have changed since the last call. Safe to drop.
    pub async fn next(&mut self) {
        let _ = tokio::time::timeout(self.backstop, self.receiver.changed()).await;
    }
}

impl Mailbox {
    pub fn changes(&self) -> Changes {
        let heard = self.watcher.get_or_init(|| Watcher(self.watch_bells().ok())).0.is_some();
        let backstop = if heard { BACKSTOP } else { Duration::from_millis(100) };
        Changes { receiver: self.signals.changed.subscribe(), backstop }
    }

    /// Waits until `found` gives something. Safe to drop.
    pub async fn until<T>(&self, mut found: impl FnMut(&Db<'_>) -> Result<Option<T>>) -> Result<T> {
        let (mut changes, began) = (None, Instant::now());
        loop {
            if let Some(value) = self.read(&mut found)? {
                return Ok(value);
            }
            match &mut changes {
                None if self.watcher.get().is_none() && began.elapsed() < SHORT_WAIT => {
                    tokio::time::sleep(Duration::from_micros(500)).await;
                }
                None => changes = Some(self.changes()),
                Some(changes) => changes.next().await,
            }
        }
    }

    fn watch_bells(&self) -> notify::Result<RecommendedWatcher> {
        let signals = self.signals.clone();
        let writes = notify::Config::default().with_event_kinds(WRITES);
        let mut watcher = RecommendedWatcher::new(move |_| signals.stir_all(), writes)?;
        if self.is_daemon() {
            let bell = self.home.bell(Bell::Command);
            crate::home::private().open(&bell)?;
            watcher.watch(&bell, RecursiveMode::NonRecursive)?;
            watcher.watch(self.home.path(), RecursiveMode::NonRecursive)?;
        } else {
            watcher.watch(&self.home.bells(), RecursiveMode::NonRecursive)?;
        }
        Ok(watcher)
    }
}
