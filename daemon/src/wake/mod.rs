//! Runs the wakes that the store owes.

pub(crate) mod check;
pub(crate) mod exec;
pub(crate) mod webhook;

use std::collections::HashMap;
use std::path::PathBuf;

use tailpost_config::{Adapter, Time};
use tailpost_mailbox::Result;
use tailpost_mailbox::home::{Keep, replace_file};
use tailpost_mailbox::inbox::Message;
use tailpost_mailbox::wakes::Outcome;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::App;
use crate::bridge::{claude, codex};
use crate::serve::{joined, sleep_until};

/// Adapters that may run at once. An agent that has none running may always start one, however many hang.
const AT_ONCE: u32 = 32;
const AT_ONCE_FOR_AN_AGENT: usize = 4;

/// The daemon's task. After `stop` it starts nothing new, and returns when the running ones have ended.
pub(crate) async fn dispatch(app: App, stop: CancellationToken) -> Result<()> {
    app.change(|tx, _, now| tx.recover_wakes(now)).await?;
    let mut runs = JoinSet::new();
    let mut running: HashMap<i64, String> = HashMap::new();
    while !stop.is_cancelled() {
        let config = app.config();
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
        let monitored = app.monitored(&config);
        let owed = app.read(|db| db.owed_wakes(&busy, &monitored, 2 * AT_ONCE, Time::now()))?;
        let (now, before) = (Time::now(), running.len());
        for wake in owed.iter().filter(|wake| wake.due_at <= now) {
            if !is_busy(&running, &wake.agent) && !running.contains_key(&wake.seq) {
                running.insert(wake.seq, wake.agent.clone());
                let (app, seq) = (app.clone(), wake.seq);
                runs.spawn(attempt_apart(app, seq));
            }
        }
        // One agent's backlog may have filled the page, and hidden another's wake.
        if running.len() > before && owed.len() == 2 * AT_ONCE as usize {
            continue;
        }
        tokio::select! {
            () = app.signals.wakes.notified() => {}
            () = sleep_until(owed.iter().map(|wake| wake.due_at).find(|at| *at > now)) => {}
            () = stop.cancelled() => {}
            Some(ended) = runs.join_next() => drop(running.remove(&joined(ended)?)),
        }
    }
    while runs.join_next().await.is_some() {}
    Ok(())
}

/// A failure here must not end the task, which would kill every other adapter.
async fn attempt_apart(app: App, seq: i64) -> i64 {
    if let Err(error) = attempt(&app, seq).await {
        tracing::warn!(%error, "a wake could not be recorded");
        app.signals.stop.run_until_cancelled(tokio::time::sleep(std::time::Duration::from_secs(1))).await;
    }
    seq
}

/// Runs one wake that is due. The attempt is on disk before the adapter starts.
pub(crate) async fn attempt(app: &App, seq: i64) -> Result<()> {
    let started = app.change(move |tx, config, now| tx.start_wake(config, seq, now)).await?;
    let Some((message, adapter)) = started else { return Ok(()) };
    let outcome = match &adapter {
        Adapter::Exec { argv } => exec::run(app, argv, &message).await,
        Adapter::Webhook(hook) => webhook::call(app, hook, &message).await,
        Adapter::Codex(bridge) => codex::dispatch(app, bridge, &message).await,
        Adapter::Claude(bridge) => claude::launch(app, bridge, &message).await,
    };
    match &outcome {
        Outcome::Delivered | Outcome::Enqueued(_) => {
            tracing::info!(id = %message.id(), agent = message.agent(), "woken")
        }
        Outcome::Failed { error, .. } | Outcome::Uncertain(error) | Outcome::Later(error) => {
            tracing::warn!(id = %message.id(), agent = message.agent(), error, "wake failed");
        }
    }
    app.record(move |tx, config, now| tx.finish_wake(config, &message, &outcome, now)).await
}

impl App {
    /// Writes a message's record for a program that is given its path.
    pub(crate) fn write_record(&self, message: &Message) -> Result<PathBuf> {
        let path = self.home.record(message.id());
        replace_file(&path, &serde_json::to_vec(&message.record())?, Keep::AsCopy)?;
        Ok(path)
    }
}
