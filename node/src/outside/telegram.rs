//! Calls to Telegram's Bot API. The token is part of each URL, so no URL is ever logged or stored.

use std::time::Duration;

use serde_json::Value;
use tailpost_config::{Source, text};
use tailpost_protocol::Result;
use tailpost_store::Mailbox;

use super::{network_fault, proxied_client, secret};

pub const HOLD_SECONDS: u64 = 50;

/// A call that did not succeed.
#[derive(Default)]
pub struct Setback {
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
pub async fn call(
    mailbox: &Mailbox,
    source: &Source,
    method: &str,
    params: &Value,
) -> Result<Value, Setback> {
    let unsent = |error: &str| Setback { error: error.into(), unsent: true, ..Setback::default() };
    let mut last = unsent(&format!(
        "the bot's token cannot be read ({})",
        secret::secret_faults(mailbox, source).unwrap_or_default()
    ));
    for token in secret::secrets_of(mailbox, source) {
        let server = source.server.as_deref().unwrap_or("https://api.telegram.org").trim_end_matches('/');
        let url: reqwest::Url =
            format!("{server}/bot{token}/{method}").parse().map_err(|_| unsent("url_invalid"))?;
        let request =
            proxied_client(&url).await.map_err(|code| unsent(&code))?.post(url.clone()).json(params);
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
