//! An open home: its store, the writer, the config in force, and news of commits.

mod bell;
pub mod health;
mod settings;
mod signals;
mod writer;

pub use bell::{BACKSTOP, Changes};
pub use settings::read_text;

use std::cell::Cell;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tailpost_config::{Config, Time};
use tailpost_protocol::Result;
use tokio::sync::{Notify, broadcast, watch};
use tokio_util::sync::CancellationToken;

use self::bell::Watcher;
use self::health::Health;
use self::settings::{LastSeen, Settings};
use self::signals::Signals;
use self::writer::Writer;
use crate::home::Bell;
use crate::{Db, Home, Store, Tx};

/// All that works with no tailnet. Clones share everything.
#[derive(Clone)]
pub struct Mailbox {
    shared: Arc<Shared>,
    /// How long a command's changes wait for the write lock, if not for as long as is usual.
    patience: Option<Duration>,
}

pub struct Shared {
    pub home: Home,

    role: Bell,
    store: Arc<Mutex<Store>>,
    writer: Writer,

    pub(crate) settings: Mutex<Settings>,
    last_config: Mutex<LastSeen>,
    pub signals: Arc<Signals>,
    pub(crate) watcher: OnceLock<Watcher>,
}

impl Mailbox {
    /// Opens a home for one command. It works whether or not a daemon runs.
    pub fn open(home: Home) -> Result<Self> {
        let mailbox = Self::unconfigured(home, Bell::Command)?;
        mailbox.require_config()?;
        Ok(mailbox)
    }

    /// Opens a home whose config may be broken, in order to report on it or repair it.
    pub fn open_for_repair(home: Home) -> Result<Self> {
        let mailbox = Self::unconfigured(home, Bell::Command)?;
        // A store that is locked is one of the things to report.
        mailbox.set_patience(Duration::from_secs(3));
        Ok(mailbox)
    }

    pub fn unconfigured(home: Home, role: Bell) -> Result<Self> {
        let mut store = Store::open(&home, role)?;
        store.notice_restore(Time::now())?;
        let signals = Arc::new(Signals {
            changed: watch::Sender::new(()),
            outbox: Notify::new(),
            wakes: Notify::new(),
            files: Notify::new(),
            events: Notify::new(),
            litter: Notify::new(),
            sightings: watch::Sender::new(()),
            requests: watch::Sender::new(()),
            stop: CancellationToken::new(),
            config: watch::Sender::new(()),
            returned: broadcast::Sender::new(256),
            called: broadcast::Sender::new(256),
            health: if role == Bell::Daemon { Health::published(&home) } else { Health::default() },
        });
        let store = Arc::new(Mutex::new(store));
        let writer = match role {
            Bell::Daemon => Writer::for_daemon(&home, signals.clone())?,
            Bell::Command => Writer::for_command(store.clone(), signals.clone()),
        };
        let shared = Shared {
            settings: Mutex::new(Settings::new(home.config())),
            last_config: Mutex::default(),
            home,
            role,
            store,
            writer,
            signals,
            watcher: OnceLock::new(),
        };
        Ok(Self { shared: Arc::new(shared), patience: None })
    }

    pub(crate) fn is_daemon(&self) -> bool {
        self.role == Bell::Daemon
    }

    /// Runs a short query. Copy out what you need: nothing may wait or print inside.
    pub fn read<T>(&self, query: impl FnOnce(&Db<'_>) -> Result<T>) -> Result<T> {
        about_to_wait_for_the_disk();
        lock(&self.store).read(query)
    }

    /// Starts a change at once, on the writer's thread. The future only waits for it to be on disk, so it is safe to drop.
    /// The change is run again if another in its group is undone.
    pub fn write<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>) -> Result<T> + Send + 'static,
    {
        self.writer.submit(change, self.patience)
    }

    /// Like [`Self::write`], with the config in force and the time at which the change is made.
    pub fn change<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>, &Config, Time) -> Result<T> + Send + 'static,
    {
        self.change_under(self.config(), change)
    }

    /// Like [`Self::change`], for a caller that has just read the config.
    pub fn change_under<T, F>(
        &self,
        config: Arc<Config>,
        change: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>, &Config, Time) -> Result<T> + Send + 'static,
    {
        self.write(move |tx| change(tx, &config, Time::now()))
    }

    /// Like [`Self::change`], for the record of something that has happened: it waits out a passing failure.
    pub async fn record<T, F>(&self, change: F) -> Result<T>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>, &Config, Time) -> Result<T> + Send + Sync + 'static,
    {
        let change = Arc::new(change);
        loop {
            let change = change.clone();
            match self.change(move |tx, config, now| change(tx, config, now)).await {
                Err(error) if error.may_pass() && self.is_daemon() && !self.signals.stop.is_cancelled() => {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
                recorded => return recorded,
            }
        }
    }

    /// The same mailbox, whose changes wait only so long for another process to end its own.
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self { shared: self.shared.clone(), patience: Some(patience) }
    }

    /// Sets how long a command's write waits for another process to end its own.
    pub fn set_patience(&self, patience: Duration) {
        lock(&self.store).set_patience(patience);
    }
}

impl std::ops::Deref for Mailbox {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

/// Locks a mutex whose data stays usable if a holder panicked.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

thread_local! {
    static IS_OFF_THE_DISK: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as one that must not wait for the disk. A debug build panics if it does.
pub fn keep_off_the_disk() {
    IS_OFF_THE_DISK.set(true);
}

fn about_to_wait_for_the_disk() {
    debug_assert!(!IS_OFF_THE_DISK.get(), "the network thread must not wait for the disk");
}
