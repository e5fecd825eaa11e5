//! Long polls of Telegram, whose updates become events.

use std::collections::BTreeMap;
use std::sync::Mutex;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tailpost_config::{Source, SourceKind};
use tailpost_node::LocalNode;
use tailpost_node::outside::telegram::{HOLD_SECONDS, call};
use tailpost_protocol::Result;
use tailpost_protocol::outbox::backoff;
use tailpost_store::Mailbox;
use tailpost_store::mailbox::lock;

use crate::refusals::Refusals;

/// The daemon's task: one poller for each Telegram source, started afresh when any of them changes.
pub async fn poll_all(here: LocalNode, refusals: Refusals) -> Result<()> {
    let bots = || {
        here.config()
            .sources
            .clone()
            .into_iter()
            .filter(|(_, source)| source.kind == SourceKind::Telegram)
            .collect::<Vec<_>>()
    };
    let mut changed = here.signals.config.subscribe();
    loop {
        let (polled, problems) = (bots(), Mutex::default());
        tokio::select! {
            _ = join_all(polled.iter().map(|(name, source)| poll(&here, &refusals, name, source, &problems))), if !polled.is_empty() => {}
            _ = changed.wait_for(|()| bots() != polled) => here.signals.health.set("telegram", None),
        }
    }
}

/// `problems` is shared, so that a bot that works does not hide one that does not.
async fn poll(
    mailbox: &Mailbox,
    refusals: &Refusals,
    name: &str,
    source: &Source,
    problems: &Mutex<BTreeMap<String, Option<String>>>,
) {
    let (mut offset, mut failures) = (None::<i64>, 0);
    loop {
        let mut params = json!({"timeout": HOLD_SECONDS, "allowed_updates": ["message"]});
        if let Some(offset) = offset {
            params["offset"] = json!(offset);
        }
        let stored = match call(mailbox, source, "getUpdates", &params).await {
            Ok(updates) => store(mailbox, refusals, name, source, updates)
                .await
                .map_err(|error| (error.to_string(), None)),
            Err(setback) => Err((setback.error, setback.wait)),
        };
        let problem = stored.as_ref().err().map(|(error, _)| format!("source:{name}: {error}"));
        lock(problems).insert(name.into(), problem);
        let all = lock(problems).values().flatten().cloned().reduce(|all, next| format!("{all}; {next}"));
        mailbox.signals.health.set("telegram", all);
        match stored {
            // Asking past an update discards it, so that happens only once it is on disk. With nothing left to
            // confirm the offset is dropped, because ids start again at random after an idle week.
            Ok(next) => (offset, failures) = (next, 0),
            Err((_, wait)) => {
                failures += 1;
                tokio::time::sleep(backoff(failures + 1, None, rand::random()).max(wait.unwrap_or_default()))
                    .await;
            }
        }
    }
}

/// Gives the offset that confirms these updates.
async fn store(
    mailbox: &Mailbox,
    refusals: &Refusals,
    name: &str,
    source: &Source,
    updates: Value,
) -> Result<Option<i64>> {
    let Value::Array(all) = updates else { return Ok(None) };
    let next = all.iter().filter_map(|update| update["update_id"].as_i64()).max().map(|last| last + 1);
    // One that could not be read back is confirmed all the same, or it would come again for ever.
    let mut updates = Vec::new();
    for update in all {
        match tailpost_protocol::json::check(&update.to_string()) {
            Ok(()) => updates.push(update),
            Err(why) => refusals.note(Some(name), &format!("an update cannot be kept: {why}")).await,
        }
    }
    let (owner, source) = (name.to_owned(), source.clone());
    let others = mailbox.change(move |tx, config, now| {
        let mut others = Vec::new();
        for update in &updates {
            let message = &update["message"];
            if tx.is_own_chat(&owner, &source, message)? {
                tx.receive_update(config, &owner, update, now)?;
            } else {
                tx.greet_stranger(config, &owner, message, now)?;
                others.extend(message["chat"]["id"].as_i64());
            }
        }
        Ok(others)
    });
    for chat in others.await? {
        refusals.note(Some(name), &other_chat(chat)).await;
    }
    Ok(next)
}

pub(crate) fn other_chat(chat: i64) -> String {
    format!("it is from the chat {chat}, which is not the source's chat_id")
}
