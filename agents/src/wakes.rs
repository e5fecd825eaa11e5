//! Runs the wakes that the store owes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tailpost_config::{Adapter, Time};
use tailpost_node::LocalNode;
use tailpost_node::tasks::{joined, sleep_until};
use tailpost_protocol::wake::{Wake, WakeOutcome, WakeState};
use tailpost_protocol::{Code, Result};
use tokio::task::JoinSet;

use crate::bridge::{claude, codex};
use crate::{exec, webhook};

/// Adapters that may run at once. An agent that has none running may always start one, however many hang.
const AT_ONCE: u32 = 32;
const AT_ONCE_FOR_AN_AGENT: usize = 4;

/// The daemon's task. After a stop it starts nothing new, and returns when the running ones have ended.
pub async fn dispatch(here: LocalNode) -> Result<()> {
    let stop = &here.signals.stop;
    here.change(|tx, _, now| tx.recover_wakes(now)).await?;
    let mut runs = JoinSet::new();
    let mut running: HashMap<i64, String> = HashMap::new();
    while !stop.is_cancelled() {
        let config = here.config();
        let is_busy = |running: &HashMap<i64, String>, agent: &str| {
            // A thread takes its markers in order, and one launch may serve for several.
            let is_bridged = config
                .agents
                .get(agent)
                .is_some_and(|own| matches!(own.wake_adapter, Some(Adapter::Codex(_) | Adapter::Claude(_))));
            let most = if is_bridged || running.len() >= AT_ONCE as usize { 1 } else { AT_ONCE_FOR_AN_AGENT };
            running.values().filter(|other| *other == agent).count() >= most
        };
        let busy: Vec<&str> =
            running.values().map(String::as_str).filter(|agent| is_busy(&running, agent)).collect();
        let monitored = claude::monitored(&here, &config);
        let owed = here.read(|db| db.owed_wakes(&busy, &monitored, 2 * AT_ONCE, Time::now()))?;
        let (now, before) = (Time::now(), running.len());
        for wake in owed.iter().filter(|wake| wake.due_at <= now) {
            if !is_busy(&running, &wake.agent) && !running.contains_key(&wake.seq) {
                running.insert(wake.seq, wake.agent.clone());
                let (here, seq) = (here.clone(), wake.seq);
                runs.spawn(attempt_apart(here, seq));
            }
        }
        // One agent's backlog may have filled the page, and hidden another's wake.
        if running.len() > before && owed.len() == 2 * AT_ONCE as usize {
            continue;
        }
        tokio::select! {
            () = here.signals.wakes.notified() => {}
            () = sleep_until(owed.iter().map(|wake| wake.due_at).find(|at| *at > now)) => {}
            () = stop.cancelled() => {}
            Some(ended) = runs.join_next() => drop(running.remove(&joined(ended)?)),
        }
    }
    while runs.join_next().await.is_some() {}
    Ok(())
}

/// A failure here must not end the task, which would kill every other adapter.
async fn attempt_apart(here: LocalNode, seq: i64) -> i64 {
    if let Err(error) = attempt(&here, seq).await {
        tracing::warn!(%error, "a wake could not be recorded");
        here.signals.stop.run_until_cancelled(tokio::time::sleep(std::time::Duration::from_secs(1))).await;
    }
    seq
}

/// Runs one wake that is due. The attempt is on disk before the adapter starts.
pub(crate) async fn attempt(here: &LocalNode, seq: i64) -> Result<()> {
    let started = here.change(move |tx, config, now| tx.start_wake(config, seq, now)).await?;
    let Some((message, adapter)) = started else { return Ok(()) };
    let outcome = match &adapter {
        Adapter::Exec { argv } => exec::run(here, argv, &message).await,
        Adapter::Webhook(hook) => webhook::call(here, hook, &message).await,
        Adapter::Codex(bridge) => codex::dispatch(here, bridge, &message).await,
        Adapter::Claude(bridge) => claude::launch(here, bridge, &message).await,
    };
    match &outcome {
        WakeOutcome::Delivered | WakeOutcome::Enqueued(_) => {
            tracing::info!(id = %message.id(), agent = message.agent(), "woken")
        }
        WakeOutcome::Failed { error, .. } | WakeOutcome::Uncertain(error) | WakeOutcome::Later(error) => {
            tracing::warn!(id = %message.id(), agent = message.agent(), error, "wake failed");
        }
    }
    here.record(move |tx, config, now| tx.finish_wake(config, &message, &outcome, now)).await
}

/// Runs a message's adapter once more, and waits for the result.
pub async fn wake_again(here: &LocalNode, id: &str) -> Result<Wake> {
    let message = here.read(|db| db.find_message(id))?;
    let seq = message.seq;
    let served = here.home.daemon_runs()?;
    if served && message.wake_delivery.as_ref().is_some_and(|wake| wake.state == WakeState::Running) {
        return Err(Code::WrongState
            .because("its adapter is running right now")
            .hint("wait for that run to end"));
    }
    here.change(move |tx, config, now| tx.wake_again(config, &message, now)).await?;
    // It may wait behind other runs, but a daemon that has been stopped never gets to it.
    let give_up_at = Instant::now() + 2 * here.config().hook_timeout() + Duration::from_secs(30);
    let wake = loop {
        // The daemon's environment may hold the adapter's secrets, so it runs the wake if it can.
        if !here.home.daemon_runs()? {
            attempt(here, seq).await?;
        }
        let ended = here.until(|db| {
            Ok(db
                .message_at(seq)?
                .wake_delivery
                .filter(|wake| !matches!(wake.state, WakeState::Due | WakeState::Running)))
        });
        match tokio::time::timeout(tailpost_store::mailbox::BACKSTOP, ended).await {
            Ok(wake) => break wake?,
            Err(_) if Instant::now() >= give_up_at => {
                return Err(Code::Timeout
                    .because("the daemon has not run the adapter yet; the wake stays owed")
                    .owner_hint("see `tailpost doctor`"));
            }
            Err(_) if here.home.daemon_runs()? => {}
            Err(_) => here.change(|tx, _, now| tx.recover_wakes(now)).await?,
        }
    };
    match &wake.error {
        Some(why) if wake.state == WakeState::Skipped => {
            Err(Code::WrongState.because(format!("nobody was woken: {why}")).details(&wake))
        }
        Some(error) => Err(Code::WakeFailed
            .because(format!("the {} adapter failed: {error}", wake.adapter))
            .details(&wake)),
        None => Ok(wake),
    }
}
