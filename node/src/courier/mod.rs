//! Carries the outbox: one courier for each line that has mail, so a dead peer delays nobody else.

mod attempt;
mod chat;
mod exchange;
mod exchanged;
mod introduction;
mod round;
mod upload;
mod waiting;

pub(crate) use waiting::PATIENCE;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tailpost_config::NodeId;
use tailpost_protocol::Result;
use tailpost_protocol::outbox::{LineId, Target, backoff};
use tailpost_store::Mailbox;
use tailpost_store::home::Lock;
use tailpost_store::outbox::Line;
use tokio::sync::{Notify, Semaphore, broadcast};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::exchanged::Pass;
use crate::LocalNode;
use crate::link::CONNECT;

pub(crate) use attempt::Courier;
pub(crate) use waiting::{await_attempt, deliver};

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

/// The daemon's task: starts couriers, and passes kicks on.
pub async fn dispatch(here: LocalNode) -> Result<()> {
    let mut couriers = JoinSet::new();
    let mut working: HashMap<LineId, (i64, Arc<Notify>)> = HashMap::new();
    let mut turns: HashMap<Target, Arc<Semaphore>> = HashMap::new();
    loop {
        for line in here.read(|db| db.busy_lines())? {
            let (kicks, kick) = working.entry(line.id).or_insert_with(|| {
                let kick = Arc::new(Notify::new());
                let turns = line.is_for_responses.then(|| {
                    turns
                        .entry(line.route.target.clone())
                        .or_insert_with(|| Arc::new(Semaphore::new(PORTS_AT_ONCE)))
                        .clone()
                });
                couriers.spawn(carry_apart(here.clone(), line.clone(), kick.clone(), turns));
                (line.kicks, kick)
            });
            if std::mem::replace(kicks, line.kicks) != line.kicks {
                kick.notify_one();
            }
        }
        // Under load every commit queues a receipt, and one look will do for several.
        sleep(Duration::from_millis(1)).await;
        tokio::select! {
            () = here.signals.outbox.notified() => {}
            Some(ended) = couriers.join_next() => drop(working.remove(&crate::tasks::joined(ended)?)),
        }
    }
}

/// Whatever goes wrong with one line, the others go on.
async fn carry_apart(
    here: LocalNode,
    line: Line,
    kick: Arc<Notify>,
    turns: Option<Arc<Semaphore>>,
) -> LineId {
    if let Err(error) = carry(&here, &line, &kick, turns.as_deref()).await {
        tracing::warn!(peer = line.name, %error, "a courier failed");
        sleep(Duration::from_secs(1)).await;
    }
    line.id
}

/// Takes a line from the command that has it. One that does not let go may have been stopped, and then the
/// daemon goes on without the lock: what both send is a repeat.
async fn take_over(mailbox: &Mailbox, line: LineId) -> Option<Lock> {
    let wait = async {
        loop {
            match mailbox.home.try_lock(&line.lock_name()).ok()? {
                Some(lock) => return Some(lock),
                None => sleep(BREATH).await,
            }
        }
    };
    timeout(HANDOVER, wait).await.ok().flatten()
}

/// Works one line until it has been empty for a while.
async fn carry(here: &LocalNode, line: &Line, kick: &Notify, turns: Option<&Semaphore>) -> Result<()> {
    let mut courier = Courier::new(here, line, CONNECT)?;
    let mut returned = News::of(&line.route.target, &here.signals.returned);
    let mut called = News::of(&line.route.target, &here.signals.called);
    let mut failures = 0;
    loop {
        let turn = match turns {
            Some(turns) => turns.acquire().await.ok(),
            None => None,
        };
        let lock = take_over(here, line.id).await;
        let mut is_back = false;
        let pass = tokio::select! {
            biased;
            // What is still under way by then went to where the node used to be, and may hang for long.
            () = async { returned.next().await; is_back = true; sleep(SETTLING).await } => None,
            pass = attempt(&mut courier, &mut called) => Some(pass?),
        };
        drop((turn, lock));
        if is_back {
            courier.hang_up();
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
                // Not even a flush may cut short what Telegram has asked for.
                let (least, asked_for) = match line.route.target {
                    Target::Source(_) => (asked_for.unwrap_or(BREATH), None),
                    _ => (BREATH, asked_for),
                };
                sleep(least).await;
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
    /// `None` for a chat, of which there is never any.
    node: Option<NodeId>,
    receiver: broadcast::Receiver<Option<NodeId>>,
}

impl News {
    pub fn of(target: &Target, channel: &broadcast::Sender<Option<NodeId>>) -> Self {
        let node = if let Target::Node(node) = target { Some(node.clone()) } else { None };
        Self { node, receiver: channel.subscribe() }
    }

    /// Safe to drop. Having missed some news counts as news.
    pub async fn next(&mut self) {
        let Some(node) = &self.node else { return std::future::pending().await };
        while matches!(self.receiver.recv().await, Ok(Some(other)) if other != *node) {}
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
