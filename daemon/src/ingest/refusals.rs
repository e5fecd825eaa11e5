//! What the sources have turned away. It is kept in a file, since a store that fails is one of the causes.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tailpost_config::{Time, text};
use tailpost_mailbox::Home;

use crate::{App, lock};

/// Anyone may call, and must fill neither the log nor the disk. So each source keeps and logs so many reasons,
const REASONS: usize = 10;
/// and logs each once in this time.
const QUIET: Duration = Duration::from_secs(10);
/// How long a count may go unsaved.
const SAVE_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refused {
    /// `None` if the caller named no source that exists.
    pub source: Option<String>,
    pub reason: String,
    pub count: u64,
    /// The last time.
    pub at: Time,
}

#[derive(Default)]
struct Ledger {
    /// The latest first.
    refused: Vec<Refused>,
    logged: Vec<Refused>,
    is_save_due: bool,
}

impl Ledger {
    /// Gives the entry if it is to be logged.
    fn note(&mut self, source: Option<&str>, reason: &str, now: Time) -> Option<Refused> {
        let is_ours = |it: &Refused| it.source.as_deref() == source;
        let is_same = |it: &Refused| is_ours(it) && it.reason == reason;
        let earlier =
            self.refused.iter().position(is_same).map_or(0, |place| self.refused.remove(place).count);
        let entry =
            Refused { source: source.map(Into::into), reason: reason.into(), count: earlier + 1, at: now };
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

/// It is read from the file when first needed.
#[derive(Default)]
pub(crate) struct Refusals(Mutex<Option<Ledger>>);

fn path(home: &Home) -> PathBuf {
    home.state().join("source-refusals.json")
}

impl App {
    pub(crate) fn source_refusals(&self) -> Vec<Refused> {
        let saved = fs_err::read(path(&self.home)).ok();
        saved.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    /// `reason` must have no secret in it, and nothing of a body.
    pub(super) fn note_refused(&self, source: Option<&str>, reason: &str) {
        let reason = text::printable(text::prefix(reason, 400));
        let mut ledger = lock(&self.signals.refusals.0);
        let ledger =
            ledger.get_or_insert_with(|| Ledger { refused: self.source_refusals(), ..Ledger::default() });
        if let Some(Refused { count, .. }) = ledger.note(source, &reason, Time::now()) {
            tracing::info!(source, reason = &*reason, count, "a delivery was refused");
            self.save_refusals(ledger);
        } else if !std::mem::replace(&mut ledger.is_save_due, true) {
            let app = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(SAVE_AFTER).await;
                if let Some(ledger) = lock(&app.signals.refusals.0).as_mut() {
                    ledger.is_save_due = false;
                    app.save_refusals(ledger);
                }
            });
        }
    }

    /// If this is lost, the log still has it.
    fn save_refusals(&self, ledger: &Ledger) {
        self.home.keep_note(&path(&self.home), serde_json::json!(ledger.refused).to_string().as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_but_not_logged_and_hides_no_other_source() {
        let (mut ledger, now) = (Ledger::default(), Time::from_millis(1));
        let logged = (0..1000).filter(|n| ledger.note(None, &n.to_string(), now).is_some()).count();
        assert_eq!((logged, ledger.refused.len()), (REASONS, REASONS));
        assert_eq!((0..1000).filter(|_| ledger.note(Some("gh"), "unsigned", now).is_some()).count(), 1);
        assert_eq!(ledger.note(Some("gh"), "unsigned", now + QUIET).unwrap().count, 1001);
    }
}
