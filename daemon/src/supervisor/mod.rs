//! The daemon: starts its tasks, restarts any that dies, and stops them in order.

mod listeners;
mod monitor;
mod network;
mod soundness;
mod stranded;

use std::sync::Arc;
use std::time::Duration;

use tailpost_ingest::refusals::Refusals;
use tailpost_node::LocalNode;
use tailpost_node::tasks::joined;
use tailpost_protocol::{Code, Result};
use tailpost_store::home::Bell;
use tailpost_store::mailbox::BACKSTOP;
use tailpost_store::{Home, Mailbox};
use tailpost_tailnet::Me;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::network::NetworkThread;
use crate::hooks;
use crate::server::Server;

/// How long requests and adapters that are under way may take after a stop signal.
const GRACE: Duration = Duration::from_secs(5);
/// A restarted task counts as well again once it has lived this long.
const RECOVERY: Duration = Duration::from_secs(10);

/// Serves a home until `stop` ends. It installs no signal handler, and changes no limit of the process.
pub async fn serve(home: Home, stop: impl Future<Output = ()>) -> Result<()> {
    let mut interrupted = std::pin::pin!(stop);
    let _only_daemon = home.lock_daemon()?;
    let here = tokio::select! {
        here = open(&home) => here?,
        () = &mut interrupted => return Ok(()),
    };
    here.changes();
    here.require_config()?;
    tracing::info!(version = tailpost_protocol::VERSION, home = %here.home.path().display(), "started");

    let daemon = Daemon {
        server: Server::new(&here),
        refusals: Refusals::load(&here.home),
        me: watch::Sender::new(None),
        came_back: Arc::default(),
        unfinished: TaskTracker::new(),
        here,
    };
    let network = NetworkThread::start()?;
    let mut tasks = start_tasks(&daemon, network.handle());

    #[cfg(unix)]
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let result = tokio::select! {
        () = interrupted => Ok(()),
        Some(fatal) = tasks.set.join_next() => joined(fatal).flatten(),
    };
    daemon.here.signals.stop.cancel();
    daemon.unfinished.close();
    let _ = timeout(GRACE, daemon.unfinished.wait()).await;
    tasks.set.shutdown().await;
    // This also waits for every write that was already queued. If it cannot be done, the next start does it.
    let _ = timeout(Duration::from_secs(1), daemon.here.change(|tx, _, now| tx.recover_wakes(now))).await;
    tracing::info!("stopped");
    result
}

/// What the tasks share.
#[derive(Clone)]
struct Daemon {
    here: LocalNode,
    server: Server,
    refusals: Refusals,
    me: watch::Sender<Option<Me>>,
    /// tailscaled answers again, after it has been away.
    came_back: Arc<Notify>,
    /// The connections and adapters that get some time to finish after a stop.
    unfinished: TaskTracker,
}

fn start_tasks(daemon: &Daemon, network: &Handle) -> Tasks {
    let mut tasks = Tasks { daemon: daemon.clone(), set: JoinSet::new() };
    tasks.keep("monitor", |it| monitor::run(it.server, it.me, it.came_back));
    tasks.set.spawn(stranded::run(daemon.here.clone(), daemon.came_back.clone()));
    let on = network.clone();
    tasks
        .keep("listeners", move |it| listeners::run(it.server, it.me.subscribe(), it.unfinished, on.clone()));
    let on = network.clone();
    tasks.keep("hooks", move |it| hooks::listen(it.server, it.refusals, it.unfinished, on.clone()));
    tasks.keep("refusals", |it| it.refusals.keep_saved());
    tasks.keep("routes", |it| tailpost_ingest::dispatch::route_new_events(it.here));
    tasks.keep("bots", |it| tailpost_ingest::telegram::poll_all(it.here, it.refusals));
    tasks.keep("wakes", |it| it.unfinished.track_future(tailpost_agents::wakes::dispatch(it.here)));
    tasks.keep("outbox", |it| tailpost_node::courier::dispatch(it.here));
    tasks.keep("requests", |it| tailpost_node::poller::dispatch(it.here));
    tasks.keep("clock", |it| tailpost_node::clock::keep(Mailbox::clone(&it.here)));
    tasks.keep("files", |it| tailpost_node::files::prefetch(it.here));
    tasks.keep("sweeper", |it| tailpost_node::sweeper::sweeper(it.here));
    tasks.keep("bridges", |it| tailpost_agents::bridge::reconcile(it.here));
    tasks.keep("soundness", |it| soundness::run(it.here));
    tasks.keep("backstop", |it| backstop(it.here));
    tasks
}

/// A full disk or a held lock passes, and a daemon that had given up would not be there when it does.
async fn open(home: &Home) -> Result<LocalNode> {
    let health = tailpost_store::mailbox::health::Health::default();
    loop {
        match Mailbox::unconfigured(home.clone(), Bell::Daemon) {
            Err(error) if error.may_pass() => health.set("store", Some(error.to_string())),
            opened => return opened.map(LocalNode::from),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

struct Tasks {
    daemon: Daemon,
    set: JoinSet<Result<()>>,
}

impl Tasks {
    /// Runs a task, and starts it again if it fails or panics. Only a fault that cannot pass ends it.
    fn keep<F>(&mut self, name: &'static str, start: impl Fn(Daemon) -> F + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (daemon, here) = (self.daemon.clone(), self.daemon.here.clone());
        self.set.spawn(async move {
            loop {
                let mut task = AbortOnDropHandle::new(tokio::spawn(start(daemon.clone())));
                let ended = if let Ok(ended) = timeout(RECOVERY, &mut task).await {
                    ended
                } else {
                    here.signals.health.set(name, None);
                    task.await
                };
                match joined(ended).flatten() {
                    Err(error) if !matches!(error.code, Code::StoreTooNew | Code::PortTaken) => {
                        here.signals.health.set(name, Some(error.to_string()));
                        sleep(Duration::from_secs(1)).await;
                    }
                    ended => return ended,
                }
            }
        });
    }
}

/// Looks now and then, in case a bell went unheard, the clock jumped or the machine slept.
async fn backstop(here: LocalNode) -> Result<()> {
    loop {
        sleep(BACKSTOP).await;
        here.signals.stir_all();
        // The writer finds out whether it could write, so `/health` knows before any caller does.
        drop(here.write(|_| Ok(())));
    }
}
