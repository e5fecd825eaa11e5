//! One open home: its store, its config and its tailscaled.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tailpost_config::{Config, NodeId, Time};
use tailpost_mailbox::home::Bell;
use tailpost_mailbox::store::Effects;
use tailpost_mailbox::{Db, Home, Result, Store, Tx};
use tailpost_tailnet::LocalApi;
use tokio::sync::{Notify, broadcast, watch};
use tokio_util::sync::CancellationToken;

use crate::bell::Watcher;
use crate::health::Health;
use crate::ingest::Refusals;
use crate::lock;
use crate::settings::Settings;
use crate::writer::Writer;

/// What every operation and task works through. Clones share everything.
#[derive(Clone)]
pub struct App(Arc<Shared>);

pub struct Shared {
    pub home: Home,
    /// As it was at the start. After an upgrade, Linux gives the path of the deleted file.
    pub(crate) program: Result<PathBuf>,
    store: Mutex<Store>,
    /// Only the daemon has enough writes at once to commit them in groups.
    writer: Option<Writer>,
    api: Mutex<Option<Arc<LocalApi>>>,
    pub(crate) settings: Mutex<Settings>,
    pub(crate) signals: Arc<Signals>,
    pub(crate) watcher: OnceLock<Watcher>,
}

/// How the tasks of one process stir each other.
pub(crate) struct Signals {
    /// After any commit, here or elsewhere.
    pub changed: watch::Sender<()>,
    pub outbox: Notify,
    pub wakes: Notify,
    pub files: Notify,
    pub events: Notify,
    pub litter: Notify,
    /// Like `wakes`, for the task that looks for handed-over wakes.
    pub sightings: watch::Sender<()>,
    pub requests: watch::Sender<()>,
    /// The daemon is stopping.
    pub stop: CancellationToken,
    /// The config file may have changed.
    pub config: watch::Sender<()>,
    /// Tailscale reports a node back, or at a new address. `None` is all of them.
    pub returned: broadcast::Sender<Option<NodeId>>,
    /// A node has opened a connection to us.
    pub called: broadcast::Sender<Option<NodeId>>,
    pub health: Health,
    pub refusals: Refusals,
}

impl Signals {
    pub fn committed(&self, effects: Effects) {
        self.changed.send_replace(());
        if effects.wakes {
            self.sightings.send_replace(());
        }
        if effects.requests {
            self.requests.send_replace(());
        }
        for (happened, task) in [
            (effects.outbox, &self.outbox),
            (effects.wakes, &self.wakes),
            (effects.files, &self.files),
            (effects.events, &self.events),
            (effects.litter, &self.litter),
        ] {
            if happened {
                task.notify_one();
            }
        }
    }

    /// Another process has committed, and nobody knows what.
    pub fn stir_all(&self) {
        self.committed(Effects::ALL);
        self.config.send_replace(());
    }
}

impl App {
    /// Opens a home for one command. It works whether or not a daemon runs.
    pub fn open(home: Home) -> Result<Self> {
        let app = Self::unconfigured(home, Bell::Command)?;
        app.require_config()?;
        Ok(app)
    }

    /// Opens a home whose config may be broken, in order to report on it or repair it.
    pub fn open_for_repair(home: Home) -> Result<Self> {
        let app = Self::unconfigured(home, Bell::Command)?;
        // A store that is locked is one of the things to report.
        app.set_patience(Duration::from_secs(3));
        Ok(app)
    }

    pub(crate) fn unconfigured(home: Home, role: Bell) -> Result<Self> {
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
            refusals: Refusals::default(),
        });
        let writer = match role {
            Bell::Daemon => Some(Writer::start(&home, signals.clone())?),
            Bell::Command => None,
        };
        Ok(Self(Arc::new(Shared {
            settings: Mutex::new(Settings::new(home.config())),
            home,
            program: std::env::current_exe().map_err(Into::into),
            store: Mutex::new(store),
            writer,
            api: Mutex::default(),
            signals,
            watcher: OnceLock::new(),
        })))
    }

    pub(crate) fn is_daemon(&self) -> bool {
        self.writer.is_some()
    }

    /// Runs a short query. Copy out what you need: nothing may wait or print inside.
    pub fn read<T>(&self, query: impl FnOnce(&Db<'_>) -> Result<T>) -> Result<T> {
        lock(&self.store).read(query)
    }

    /// Starts a change at once. The future only waits for it to be on disk, so it is safe to drop.
    /// The change is run again if another in its group is undone.
    pub(crate) fn write<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>) -> Result<T> + Send + 'static,
    {
        use futures_util::future::{Either, ready};
        match &self.writer {
            Some(writer) => Either::Left(writer.submit(change)),
            None => Either::Right(ready(lock(&self.store).write(change).map(|(result, effects)| {
                self.signals.committed(effects);
                result
            }))),
        }
    }

    /// Like [`Self::write`], with the config in force and the time at which the change is made.
    pub(crate) fn change<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>, &Config, Time) -> Result<T> + Send + 'static,
    {
        let config = self.config();
        self.write(move |tx| change(tx, &config, Time::now()))
    }

    /// Like [`Self::change`], for the record of something that has happened: it waits out a passing failure.
    pub(crate) async fn record<T, F>(&self, change: F) -> Result<T>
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

    /// Sets how long a command's write waits for another process to end its own, and gives the old value.
    pub fn set_patience(&self, patience: Duration) -> Duration {
        lock(&self.store).set_patience(patience)
    }

    /// The tailscaled that the config now names.
    pub(crate) fn api(&self) -> Arc<LocalApi> {
        let socket = self.config().tailscale_socket.as_ref().map(|path| path.resolve(self.home.path()));
        let mut api = lock(&self.api);
        api.take_if(|api| api.socket() != socket.as_ref());
        api.get_or_insert_with(|| Arc::new(LocalApi::new(socket))).clone()
    }
}

impl std::ops::Deref for App {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}
