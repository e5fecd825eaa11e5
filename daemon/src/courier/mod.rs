//! Carries the outbox: one courier for each line that has mail, so a dead peer delays nobody else.

mod attempt;
mod exchange;
mod introduction;
mod round;
mod upload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tailpost_config::{NodeId, Time};
use tailpost_mailbox::Result;
use tailpost_mailbox::home::Lock;
use tailpost_mailbox::outbox::{Line, LineId, Target, backoff};
use tokio::sync::{Notify, Semaphore, broadcast};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub(crate) use self::attempt::{Courier, Pass};
use crate::App;

/// How long an idle courier keeps its connection. Servers close theirs after 10 s.
const LINGER: Duration = Duration::from_secs(5);
/// The least time between a failure and the next attempt, however often a line is kicked.
const BREATH: Duration = Duration::from_millis(50);

/// A node shows as online just before it can answer. A WireGuard handshake lost then costs 5 s.
const SETTLING: Duration = Duration::from_millis(400);

/// How long the daemon waits for a command to let go of a line.
const HANDOVER: Duration = Duration::from_secs(2);
/// How many of one peer's reply ports are tried at once.
const PORTS_AT_ONCE: usize = 8;

/// The daemon's task: starts couriers, passes kicks on, and expires what has waited too long.
pub(crate) async fn dispatch(app: App) -> Result<()> {
    let mut couriers = JoinSet::new();
    let mut working: HashMap<LineId, (i64, Arc<Notify>)> = HashMap::new();
    let mut turns: HashMap<Target, Arc<Semaphore>> = HashMap::new();
    loop {
        let (lines, expiry) = app.read(|db| Ok((db.busy_lines()?, db.next_expiry()?)))?;
        if expiry.is_some_and(|at| at <= Time::now()) {
            app.change(|tx, _, now| tx.expire_outbox(now)).await?;
            continue;
        }
        for line in lines {
            let (kicks, kick) = working.entry(line.id).or_insert_with(|| {
                let kick = Arc::new(Notify::new());
                let turns = line.is_for_responses.then(|| {
                    turns
                        .entry(line.route.target.clone())
                        .or_insert_with(|| Arc::new(Semaphore::new(PORTS_AT_ONCE)))
                        .clone()
                });
                couriers.spawn(carry_apart(app.clone(), line.clone(), kick.clone(), turns));
                (line.kicks, kick)
            });
            if std::mem::replace(kicks, line.kicks) != line.kicks {
                kick.notify_one();
            }
        }
        // Under load every commit queues a receipt, and one look will do for several.
        sleep(Duration::from_millis(1)).await;
        tokio::select! {
            () = app.signals.outbox.notified() => {}
            () = crate::serve::sleep_until(expiry) => {}
            Some(ended) = couriers.join_next() => drop(working.remove(&crate::serve::joined(ended)?)),
        }
    }
}

/// Whatever goes wrong with one line, the others go on.
async fn carry_apart(app: App, line: Line, kick: Arc<Notify>, turns: Option<Arc<Semaphore>>) -> LineId {
    let carried = match &line.route.target {
        Target::Source(name) => crate::ingest::chat::carry(&app, &line, name, &kick).await,
        _ => carry(&app, &line, &kick, turns.as_deref()).await,
    };
    if let Err(error) = carried {
        tracing::warn!(peer = line.name, %error, "a courier failed");
        sleep(Duration::from_secs(1)).await;
    }
    line.id
}

/// Takes a line from the command that has it. One that does not let go may have been stopped, and then the
/// daemon goes on without the lock: what both send is a repeat.
pub(crate) async fn take_over(app: &App, line: LineId) -> Option<Lock> {
    let wait = async {
        loop {
            match app.home.try_lock(&line.lock_name()).ok()? {
                Some(lock) => return Some(lock),
                None => sleep(BREATH).await,
            }
        }
    };
    timeout(HANDOVER, wait).await.ok().flatten()
}

/// Works one line until it has been empty for a while.
async fn carry(app: &App, line: &Line, kick: &Notify, turns: Option<&Semaphore>) -> Result<()> {
    let mut courier = Courier::new(app, line)?;
    let mut returned = News::of(courier.link.node(), &app.signals.returned);
    let mut called = News::of(courier.link.node(), &app.signals.called);
    let mut failures = 0;
    loop {
        let turn = match turns {
            Some(turns) => turns.acquire().await.ok(),
            None => None,
        };
        let lock = take_over(app, line.id).await;
        let mut is_back = false;
        let pass = tokio::select! {
            biased;
            // What is still under way by then went to where the node used to be, and may hang for long.
            () = async { returned.next().await; is_back = true; sleep(SETTLING).await } => None,
            pass = attempt(&mut courier, &mut called) => Some(pass?),
        };
        drop((turn, lock));
        if is_back {
            courier.link.close();
            failures = 0;
        }
        let Some(pass) = pass else { continue };
        match pass {
            Pass::Emptied => {
                failures = 0;
                if timeout(LINGER, kick.notified()).await.is_err() {
                    return Ok(());
                }
            }
            Pass::Failed { .. } if is_back => sleep(SETTLING).await,
            Pass::Failed { reached, asked_for } => {
                failures += 1;
                sleep(BREATH).await;
                tokio::select! {
                    () = sleep(backoff(failures, asked_for, rand::random())) => {}
                    () = kick.notified() => {}
                    () = returned.next() => {
                        failures = 0;
                        sleep(SETTLING).await;
                    }
                    // Two daemons that refuse each other must not take each other's calls as good news.
                    () = called.next(), if !reached => failures = 0,
                }
            }
        }
    }
}

/// A dial to a node that was off waits to retransmit. Once the node calls us, a fresh one gets through.
async fn attempt(courier: &mut Courier, called: &mut News) -> Result<Pass> {
    called.skip_old();
    let dialled = tokio::select! {
        biased;
        dialled = courier.dial() => dialled,
        () = async { called.next().await; sleep(BREATH * 4).await } => courier.dial().await,
    };
    courier.drain_after(dialled).await
}

/// Signs of life from one node.
pub(crate) struct News {
    node: NodeId,
    receiver: broadcast::Receiver<Option<NodeId>>,
}

impl News {
    pub fn of(node: &NodeId, channel: &broadcast::Sender<Option<NodeId>>) -> Self {
        Self { node: node.clone(), receiver: channel.subscribe() }
    }

    /// Safe to drop. Having missed some news counts as news.
    pub async fn next(&mut self) {
        while matches!(self.receiver.recv().await, Ok(Some(other)) if other != self.node) {}
    }

    /// Returns once a node that has come back can be dialled.
    pub async fn settled(&mut self) {
        self.next().await;
        sleep(SETTLING).await;
    }

    fn skip_old(&mut self) {
        self.receiver = self.receiver.resubscribe();
    }
}
