//! Telegram's Bot API, by long polling. The token is part of each URL, so no URL is ever logged or stored.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tailpost_config::{Source, SourceKind, text};
use tailpost_mailbox::Result;

use tailpost_mailbox::outbox::backoff;

use super::outside::{client_for, network_fault};
use crate::{App, lock};

const HOLD_SECONDS: u64 = 50;

/// A call that did not succeed.
#[derive(Default)]
pub(super) struct Setback {
    /// `None` if there was no answer.
    pub status: Option<u16>,
    pub error: String,
    pub wait: Option<Duration>,
    /// The call certainly did not reach Telegram.
    pub unsent: bool,
    /// The chat has become a supergroup, with this id.
    pub moved_to: Option<i64>,
}

/// Tries each of the source's tokens, so that one can replace another.
pub(super) async fn call(app: &App, source: &Source, method: &str, params: &Value) -> Result<Value, Setback> {
    let unsent = |error: &str| Setback { error: error.into(), unsent: true, ..Setback::default() };
    let mut last = unsent(&format!(
        "the bot's token cannot be read ({})",
        app.secret_faults(source).unwrap_or_default()
    ));
    for token in app.secrets_of(source) {
        let server = source.server.as_deref().unwrap_or("https://api.telegram.org").trim_end_matches('/');
        let url: reqwest::Url =
            format!("{server}/bot{token}/{method}").parse().map_err(|_| unsent("url_invalid"))?;
        let request = client_for(&url).await.map_err(|code| unsent(&code))?.post(url.clone()).json(params);
        let lost = |error: reqwest::Error| Setback {
            unsent: error.is_connect(),
            ..unsent(&network_fault(&url, &error))
        };
        let response = request.timeout(Duration::from_secs(HOLD_SECONDS + 20)).send().await.map_err(lost)?;
        let status = response.status().as_u16();
        let mut answer: Value = response.json().await.unwrap_or_default();
        if answer["ok"] == true {
            return Ok(answer["result"].take());
        }
        let meaning = match status {
            401 | 404 => "the token is not valid",
            403 => "the bot may not write to this chat",
            409 => "a webhook is set for this bot, or another program polls it",
            429 => "too many requests",
            _ => "the call was refused",
        };
        let wait = answer["parameters"]["retry_after"].as_u64().map(Duration::from_secs);
        last = Setback {
            status: Some(status),
            error: format!("Telegram: {meaning} (HTTP {status}{})", description(&answer, &token)),
            wait,
            unsent: false,
            moved_to: answer["parameters"]["migrate_to_chat_id"].as_i64(),
        };
        if !matches!(status, 401 | 404) {
            break;
        }
    }
    Err(last)
}

/// Telegram's own words, with a colon before them. They may quote the URL, whose secret follows the bot's id.
fn description(answer: &Value, token: &str) -> String {
    let Some(words) = answer["description"].as_str() else { return String::new() };
    let secret = token.rsplit(':').find(|part| !part.is_empty()).unwrap_or(token);
    format!(": {}", text::printable(text::prefix(&words.replace(secret, "…"), 200)))
}

/// The daemon's task: one poller for each Telegram source, started afresh when any of them changes.
pub(crate) async fn poll_all(app: App) -> Result<()> {
    let bots = || {
        app.config()
            .sources
            .clone()
            .into_iter()
            .filter(|(_, source)| source.kind == SourceKind::Telegram)
            .collect::<Vec<_>>()
    };
    let mut changed = app.signals.config.subscribe();
    loop {
        let (polled, problems) = (bots(), Mutex::default());
        tokio::select! {
            _ = join_all(polled.iter().map(|(name, source)| poll(&app, name, source, &problems))), if !polled.is_empty() => {}
            _ = changed.wait_for(|()| bots() != polled) => app.signals.health.set("telegram", None),
        }
    }
}

/// `problems` is shared, so that a bot that works does not hide one that does not.
async fn poll(app: &App, name: &str, source: &Source, problems: &Mutex<BTreeMap<String, Option<String>>>) {
    let (mut offset, mut failures) = (None, 0);
    loop {
        let mut params = json!({"timeout": HOLD_SECONDS, "allowed_updates": ["message"]});
        offset.iter().for_each(|offset: &i64| params["offset"] = (*offset).into());
        let stored = match call(app, source, "getUpdates", &params).await {
            Ok(updates) => store(app, name, source, updates).await.map_err(|error| (error.to_string(), None)),
            Err(setback) => Err((setback.error, setback.wait)),
        };
        let problem = stored.as_ref().err().map(|(error, _)| format!("source:{name}: {error}"));
        lock(problems).insert(name.into(), problem);
        let all = lock(problems).values().flatten().cloned().reduce(|all, next| format!("{all}; {next}"));
        app.signals.health.set("telegram", all);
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
async fn store(app: &App, name: &str, source: &Source, updates: Value) -> Result<Option<i64>> {
    let Value::Array(mut updates) = updates else { return Ok(None) };
    let next = updates.iter().filter_map(|update| update["update_id"].as_i64()).max().map(|last| last + 1);
    // One that could not be read back is confirmed all the same, or it would come again for ever.
    updates.retain(|update| {
        let checked = tailpost_mailbox::json::check(&update.to_string());
        checked
            .inspect_err(|why| app.note_refused(Some(name), &format!("an update cannot be kept: {why}")))
            .is_ok()
    });
    let (owner, source) = (name.to_owned(), source.clone());
    let others = app.change(move |tx, config, now| {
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
        app.note_refused(Some(name), &other_chat(chat));
    }
    Ok(next)
}

pub(crate) fn other_chat(chat: i64) -> String {
    format!("it is from the chat {chat}, which is not the source's chat_id")
}
