//! The daemon: starts its tasks, restarts any that dies, and stops them in order.

mod listeners;
mod monitor;
mod soundness;
mod stranded;

use std::sync::Arc;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_mailbox::home::Bell;
use tailpost_mailbox::{Code, Home, Result};
use tokio::sync::{Notify, watch};
use tokio::task::{JoinError, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

pub(crate) use self::listeners::port_taken;
use crate::bell::BACKSTOP;
use crate::server::Server;
use crate::{App, courier, files, ingest, poller, wake};

/// How long requests and adapters that are under way may take after a stop signal.
const GRACE: Duration = Duration::from_secs(5);
/// A restarted task counts as well again once it has lived this long.
const RECOVERY: Duration = Duration::from_secs(10);

/// Serves a home until SIGTERM or Ctrl-C.
pub async fn run(home: Home) -> Result<()> {
    let mut interrupted = std::pin::pin!(interruption()?);
    let _only_daemon = home.lock_daemon()?;
    raise_file_limit();
    let app = tokio::select! {
     app = open(&home) => app?,
     () = &mut interrupted => return Ok(()),
    };
    app.changes();
    app.require_config()?;
    tracing::info!(version = crate::VERSION, home = %app.home.path().display(), "started");

    let (server, stop, unfinished) = (Server::new(&app), app.signals.stop.clone(), TaskTracker::new());
    let me = watch::Sender::new(None);
    let mut tasks = Tasks { app: app.clone(), set: JoinSet::new() };
    let came_back = Arc::new(Notify::new());
    let shared = (server.clone(), me.clone(), came_back.clone());
    tasks.keep("monitor", move |_| monitor::run(shared.0.clone(), shared.1.clone(), shared.2.clone()));
    tasks.set.spawn(stranded::run(app.clone(), came_back));
    let shared = (server.clone(), unfinished.clone());
    tasks.keep("hooks", move |_| ingest::listen(shared.0.clone(), shared.1.clone()));
    tasks.keep("routes", ingest::router);
    tasks.keep("bots", ingest::poll_all);
    let shared = (server, me, unfinished.clone(), stop.clone());
    tasks.keep("listeners", move |_| {
        listeners::run(shared.0.clone(), shared.1.subscribe(), shared.2.clone(), shared.3.clone())
    });
    let shared = (unfinished.clone(), stop.clone());
    tasks.keep("wakes", move |app| shared.0.track_future(wake::dispatch(app, shared.1.clone())));
    tasks.keep("outbox", courier::dispatch);
    tasks.keep("requests", poller::dispatch);
    tasks.keep("files", files::prefetch);
    tasks.keep("sweeper", files::sweeper);
    tasks.keep("bridges", crate::bridge::reconcile);
    tasks.keep("soundness", soundness::run);
    tasks.keep("backstop", backstop);

    #[cfg(unix)]
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let result = tokio::select! {
        () = interrupted => Ok(()),
        Some(fatal) = tasks.set.join_next() => joined(fatal).flatten(),
    };
    stop.cancel();
    unfinished.close();
    let _ = timeout(GRACE, unfinished.wait()).await;
    tasks.set.shutdown().await;
    // This also waits for every write that was already queued. If it cannot be done, the next start does it.
    let _ = timeout(Duration::from_secs(1), app.change(|tx, _, now| tx.recover_wakes(now))).await;
    tracing::info!("stopped");
    result
}

/// A full disk or a held lock passes, and a daemon that had given up would not be there when it does.
async fn open(home: &Home) -> Result<App> {
    let health = crate::health::Health::default();
    loop {
        match App::unconfigured(home.clone(), Bell::Daemon) {
            Err(error) if error.may_pass() => health.set("store", Some(error.to_string())),
            opened => return opened,
        }
        sleep(Duration::from_secs(1)).await;
    }
}

struct Tasks {
    app: App,
    set: JoinSet<Result<()>>,
}

impl Tasks {
    /// Runs a task, and starts it again if it fails or panics. Only a fault that cannot pass ends it.
    fn keep<F>(&mut self, name: &'static str, start: impl Fn(App) -> F + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let app = self.app.clone();
        self.set.spawn(async move {
            loop {
                let mut task = AbortOnDropHandle::new(tokio::spawn(start(app.clone())));
                let ended = if let Ok(ended) = timeout(RECOVERY, &mut task).await {
                    ended
                } else {
                    app.signals.health.set(name, None);
                    task.await
                };
                match joined(ended).flatten() {
                    Err(error) if !matches!(error.code, Code::StoreTooNew | Code::PortTaken) => {
                        app.signals.health.set(name, Some(error.to_string()));
                        sleep(Duration::from_secs(1)).await;
                    }
                    ended => return ended,
                }
            }
        });
    }
}

/// Looks now and then, in case a bell went unheard, the clock jumped or the machine slept.
async fn backstop(app: App) -> Result<()> {
    loop {
        sleep(BACKSTOP).await;
        app.signals.stir_all();
        // The writer finds out whether it could write, so `/health` knows before any caller does.
        drop(app.write(|_| Ok(())));
    }
}

/// A task's result, with a panic as an error.
pub(crate) fn joined<T>(ended: Result<T, JoinError>) -> Result<T> {
    ended.map_err(|_| Code::Storage.because("a background task panicked"))
}

/// Sleeps until a moment, or for ever.
pub(crate) async fn sleep_until(moment: Option<Time>) {
    match moment {
        Some(moment) => sleep(moment.since(Time::now())).await,
        None => std::future::pending().await,
    }
}

/// Resolves at SIGTERM, Ctrl-C or the closing of its terminal. The handlers are in place when this returns.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let (mut first, mut second, mut third) = {
        use std::io::IsTerminal;
        use tokio::signal::unix::{SignalKind, signal};
        // `nohup` takes the terminal away and ignores SIGHUP, which a handler would undo.
        let has_terminal = std::io::stdout().is_terminal() || std::io::stderr().is_terminal();
        let closed = if has_terminal { SignalKind::hangup() } else { SignalKind::terminate() };
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(closed)?)
    };
    #[cfg(windows)]
    let (mut first, mut second, mut third) = {
        use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
        (ctrl_break()?, ctrl_c()?, ctrl_close()?)
    };
    Ok(async move {
        tokio::select! {
            _ = first.recv() => {}
            _ = second.recv() => {}
            _ = third.recv() => {}
        }
    })
}

/// The usual soft limit, 256 or 1,024, would let a few peers use up every descriptor.
fn raise_file_limit() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, getrlimit, setrlimit};
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.current.map(|soft| soft.max(limit.maximum.unwrap_or(u64::MAX).min(10_240)));
        let _ = setrlimit(Resource::Nofile, limit);
    }
}
