//! Carries the outbox: one courier for each line that has mail, so a dead peer delays nobody else.

mod attempt;
mod exchange;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tailpost_config::{NodeId, Time};
use tailpost_mailbox::Result;
use tailpost_mailbox::outbox::{Line, LineId, backoff};
use tokio::sync::{Notify, broadcast};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub(crate) use self::attempt::{Courier, Pass};
use crate::App;

/// How long an idle courier keeps its connection. Servers close theirs after 10 s.
const LINGER: Duration = Duration::from_secs(5);
/// The least time between a failure and the next attempt, however often a line is kicked.
const BREATH: Duration = Duration::from_millis(50);

/// The daemon's task: starts couriers, passes kicks on, and expires what has waited too long.
pub(crate) async fn dispatch(app: App) -> Result<()> {
    let mut couriers = JoinSet::new();
    let mut working: HashMap<LineId, (i64, Arc<Notify>)> = HashMap::new();
    loop {
        let (lines, expiry) = app.read(|db| Ok((db.busy_lines()?, db.next_expiry()?)))?;
        if expiry.is_some_and(|at| at <= Time::now()) {
            app.change(|tx, _, now| tx.expire_outbox(now)).await?;
            continue;
        }
        for line in lines {
            let (kicks, kick) = working.entry(line.id).or_insert_with(|| {
                let kick = Arc::new(Notify::new());
                couriers.spawn(carry(app.clone(), line.clone(), kick.clone()));
                (line.kicks, kick)
            });
            if std::mem::replace(kicks, line.kicks) != line.kicks {
                kick.notify_one();
            }
        }
        tokio::select! {
            () = app.signals.outbox.notified() => {}
            () = crate::serve::sleep_until(expiry) => {}
            Some(ended) = couriers.join_next() => drop(working.remove(&crate::serve::joined(ended)??)),
        }
    }
}

/// Works one line until it has been empty for a while.
async fn carry(app: App, line: Line, kick: Arc<Notify>) -> Result<LineId> {
    let mut returned = app.signals.returned.subscribe();
    let mut courier = loop {
        match Courier::take(&app, &line)? {
            Some(courier) => break courier,
            None => sleep(BREATH).await,
        }
    };
    let node = courier.link.node().clone();
    let mut failures = 0;
    loop {
        let pass = if courier.link.is_open() {
            courier.drain().await?
        } else {
            // A dial to a node that was off is waiting to retransmit; a fresh one gets through at once.
            returned = returned.resubscribe();
            tokio::select! {
                biased;
                dialled = courier.dial() => courier.drain_after(dialled).await?,
                () = async {
                    has_returned(&mut returned, &node).await;
                    failures = 0;
                    sleep(BREATH * 4).await;
                } => courier.drain().await?,
            }
        };
        match pass {
            Pass::Emptied => {
                failures = 0;
                if timeout(LINGER, kick.notified()).await.is_err() {
                    return Ok(line.id);
                }
            }
            Pass::Failed { reached, asked_for } => {
                failures += 1;
                sleep(BREATH).await;
                tokio::select! {
                    () = sleep(backoff(failures, asked_for, rand::random())) => {}
                    () = kick.notified() => {}
                    // Two daemons that refuse each other must not take each other's calls as good news.
                    () = has_returned(&mut returned, &node), if !reached => failures = 0,
                }
            }
        }
    }
}

/// Waits until Tailscale reports a node online, or it calls us.
pub(crate) async fn has_returned(news: &mut broadcast::Receiver<Option<NodeId>>, node: &NodeId) {
    while matches!(news.recv().await, Ok(Some(other)) if other != *node) {}
}
