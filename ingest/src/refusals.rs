//! What the sources have turned away. It is kept in a file, since a store that fails is one of the causes.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailpost_config::{Time, text};
use tailpost_node::tasks::blocking;
use tailpost_protocol::Result;
use tailpost_store::Home;
use tailpost_store::mailbox::lock;
use tokio::sync::Notify;
use tokio::time::sleep;

/// Anyone may call, and must fill neither the log nor the disk. So each source keeps and logs so many reasons,
const REASONS: usize = 10;
/// and logs each once in this time.
const QUIET: Duration = Duration::from_secs(10);
/// How long a count may go unsaved.
const SAVE_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusedDelivery {
    /// `None` if the caller named no source that exists.
    pub source: Option<String>,
    pub reason: String,
    pub count: u64,
    /// The last time.
    pub at: Time,
}

#[derive(Default)]
struct Latest {
    /// The latest first.
    refused: Vec<RefusedDelivery>,
    logged: Vec<RefusedDelivery>,
}

impl Latest {
    /// Gives the entry if it is to be logged.
    fn note(&mut self, source: Option<&str>, reason: &str, now: Time) -> Option<RefusedDelivery> {
        let is_ours = |it: &RefusedDelivery| it.source.as_deref() == source;
        let is_same = |it: &RefusedDelivery| is_ours(it) && it.reason == reason;
        let earlier =
            self.refused.iter().position(is_same).map_or(0, |place| self.refused.remove(place).count);
        let entry = RefusedDelivery {
            source: source.map(Into::into),
            reason: reason.into(),
            count: earlier + 1,
            at: now,
        };
        self.refused.insert(0, entry.clone());
        let mut kept = 0;
        self.refused.retain(|it| {
            kept += usize::from(is_ours(it));
            !is_ours(it) || kept <= REASONS
        });
        self.logged.retain(|it| it.at <= now && now.since(it.at) < QUIET);
        let is_news =
            !self.logged.iter().any(is_same) && self.logged.iter().filter(|it| is_ours(it)).count() < REASONS;
        is_news.then(|| self.logged.push_mut(entry).clone())
    }
}

fn path(home: &Home) -> PathBuf {
    home.state().join("source-refusals.json")
}

/// The latest first.
pub(crate) fn saved(home: &Home) -> Vec<RefusedDelivery> {
    let saved = fs_err::read(path(home)).ok();
    saved.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
}

/// A daemon's record of what it turns away. Clones share it.
#[derive(Clone)]
pub struct Refusals {
    home: Home,
    latest: Arc<Mutex<Latest>>,
    unsaved: Arc<Notify>,
}

impl Refusals {
    pub fn load(home: &Home) -> Self {
        let latest = Latest { refused: saved(home), logged: Vec::new() };
        Self { home: home.clone(), latest: Arc::new(Mutex::new(latest)), unsaved: Arc::default() }
    }

    /// `reason` must have no secret in it, and nothing of a body.
    pub async fn note(&self, source: Option<&str>, reason: &str) {
        let reason = text::printable(text::prefix(reason, 400));
        let news = lock(&self.latest).note(source, &reason, Time::now());
        match news {
            Some(RefusedDelivery { count, .. }) => {
                tracing::info!(source, reason = &*reason, count, "a delivery was refused");
                self.save().await;
            }
            None => self.unsaved.notify_one(),
        }
    }

    /// The daemon's task. It saves the counts of refusals that are only repeats.
    pub async fn keep_saved(self) -> Result<()> {
        loop {
            self.unsaved.notified().await;
            sleep(SAVE_AFTER).await;
            self.save().await;
        }
    }

    /// If this is lost, the log still has it.
    async fn save(&self) {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let Self { home, latest, .. } = self.clone();
        let saved = blocking(move || {
            let _turn = lock(&ONE_AT_A_TIME);
            let json = serde_json::json!(lock(&latest).refused).to_string();
            home.keep_note(&path(&home), json.as_bytes());
            Ok(())
        });
        let _ = saved.await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_but_not_logged_and_hides_no_other_source() {
        let (mut ledger, now) = (Latest::default(), Time::from_millis(1));
        let logged = (0..1000).filter(|n| ledger.note(None, &n.to_string(), now).is_some()).count();
        assert_eq!((logged, ledger.refused.len()), (REASONS, REASONS));
        assert_eq!((0..1000).filter(|_| ledger.note(Some("gh"), "unsigned", now).is_some()).count(), 1);
        assert_eq!(ledger.note(Some("gh"), "unsigned", now + QUIET).unwrap().count, 1001);
    }
}
