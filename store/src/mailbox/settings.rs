//! The config in force: the file while it is valid, and otherwise the last one that was.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use tailpost_config::{Config, text};
use tailpost_protocol::{Code, Error, Result};

use super::{Mailbox, lock};
use crate::db::Meta;

pub(crate) struct Settings {
    path: PathBuf,
    /// What the file looked like when it was last read.
    stamp: Option<Stamp>,
    config: Option<Arc<Config>>,
    problem: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stamp {
    Missing,
    Seen(Option<SystemTime>, u64),
}

/// The config in force and its file's stamp, kept where nobody holds them while reading the disk.
#[derive(Default)]
pub(super) struct LastSeen {
    config: Arc<Config>,
    stamp: Option<Stamp>,
    /// When the file was last found to have that stamp.
    checked_at: Option<Instant>,
}

impl Stamp {
    fn of(path: &Path) -> Self {
        super::about_to_wait_for_the_disk();
        path.metadata().map_or(Self::Missing, |about| Self::Seen(about.modified().ok(), about.len()))
    }
}

impl Settings {
    pub fn new(path: PathBuf) -> Self {
        Self { path, stamp: None, config: None, problem: None }
    }
}

/// A file that any editor or shell may have written.
pub fn read_text(path: &Path) -> io::Result<String> {
    let bytes = fs_err::read(path)?;
    let not_text = |why| io::Error::new(io::ErrorKind::InvalidData, format!("{} is {why}", path.display()));
    text::decode(&bytes).map(Into::into).map_err(not_text)
}

impl Mailbox {
    /// The config in force. It costs one `stat`, so an edit applies to the very next message.
    pub fn config(&self) -> Arc<Config> {
        let mut settings = lock(&self.settings);
        let stamp = Stamp::of(&settings.path);
        if settings.stamp.replace(stamp) != Some(stamp) {
            self.load(&mut settings);
            // Only `open_for_repair` gets here without one, and that never serves.
            let config = settings.config.clone().unwrap_or_default();
            *lock(&self.last_config) = LastSeen { config, stamp: Some(stamp), checked_at: None };
        }
        self.last_config()
    }

    /// The config as [`Self::config`] last gave it, with no look at the file.
    pub fn last_config(&self) -> Arc<Config> {
        lock(&self.last_config).config.clone()
    }

    /// Whether `config` was still in force at some moment after `since`. Callers at the same time share one `stat`.
    pub fn is_in_force(&self, config: &Arc<Config>, since: Instant) -> bool {
        let stamp = match &*lock(&self.last_config) {
            last if !Arc::ptr_eq(&last.config, config) => return false,
            last if last.checked_at.is_some_and(|at| at > since) => return true,
            last => last.stamp,
        };
        let began = Instant::now();
        let is_same = stamp == Some(Stamp::of(&self.home.config()));
        let mut last = lock(&self.last_config);
        if is_same && last.stamp == stamp {
            last.checked_at = Some(began);
        }
        is_same
    }

    /// Reads the file again even if it looks the same.
    pub fn reload_config(&self) -> Arc<Config> {
        lock(&self.settings).stamp = None;
        self.config()
    }

    /// Why the file is not the config in force.
    pub fn config_problem(&self) -> Option<Error> {
        self.config();
        lock(&self.settings).problem.clone()
    }

    /// Fails if there is a bad file and no good config to use instead.
    pub fn require_config(&self) -> Result<()> {
        match self.config_problem() {
            Some(problem) if lock(&self.settings).config.is_none() => Err(problem),
            _ => Ok(()),
        }
    }

    /// The file's text, or `None` if there is no file.
    pub fn config_text(&self) -> Result<Option<String>> {
        match read_text(&self.home.config()) {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Code::BadConfig.because(error).hint("it must be readable, and saved as UTF-8")),
        }
    }

    /// The last good text has been checked in full before.
    pub fn parse_config(&self, text: &str) -> Result<Config> {
        let is_known = self.good_config().is_ok_and(|good| good.as_deref() == Some(text));
        if is_known { Config::parse(text) } else { tailpost_routes::parse_config(text) }.map_err(|error| {
            Code::BadConfig
                .because(format!("{}, {error}", self.home.config().display()))
                .owner_hint("correct the file, or go back with `tailpost config rollback --apply`")
                .details(error)
        })
    }

    /// The text of the last config that was valid.
    pub fn good_config(&self) -> Result<Option<String>> {
        self.read(|db| db.meta(Meta::GoodConfig))
    }

    fn load(&self, settings: &mut Settings) {
        let stored = self.good_config();
        let from_file = self.config_text().and_then(|text| match (text, &stored) {
            (Some(text), _) => {
                let config = self.parse_config(&text)?;
                if stored.as_ref().is_ok_and(|stored| stored.as_ref() != Some(&text)) {
                    drop(self.write(move |tx| {
                        tx.set_meta(Meta::GoodConfig, &text).and_then(|()| tx.review_deferred())
                    }));
                }
                Ok(config)
            }
            (None, Ok(None)) if settings.config.as_deref().is_none_or(|c| *c == Config::default()) => {
                Ok(Config::default())
            }
            (None, _) => {
                Err(Code::BadConfig.because(format!("{} has gone", settings.path.display())).owner_hint(
                    "restore it with `tailpost config rollback --apply`; for the defaults, write {} in it",
                ))
            }
        });
        settings.problem = from_file.as_ref().err().cloned();
        let last_good = || Some(Arc::new(Config::parse(&stored.ok()??).ok()?));
        settings.config = from_file.ok().map(Arc::new).or_else(|| settings.config.take()).or_else(last_good);
    }
}
