//! The `webhook` adapter. Its errors come from a fixed list, because a URL or a reply may hold a secret.

use std::time::Duration;

use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{RequestBuilder, Url};
use serde_json::json;
use tailpost_config::{Webhook, text};
use tailpost_node::link::retry_after;
use tailpost_node::outside::secret::read_secret;
use tailpost_node::outside::{direct_client, network_code};
use tailpost_protocol::wake::WakeOutcome;
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;

pub(super) async fn call(mailbox: &Mailbox, hook: &Webhook, message: &Message) -> WakeOutcome {
    let mut notice = json!({
        "v": 1, "event": "tailmsg.wake", "id": message.id(), "from": message.sender.name(),
        "kind": message.envelope.kind(), "text_preview": text::prefix(message.envelope.text(), 200),
        "received_at": message.received_at,
    });
    for (key, name) in
        [("agent", Some(message.agent())), ("from_agent", message.envelope.from_agent.as_deref())]
    {
        if let Some(name) = name.filter(|name| !name.is_empty()) {
            notice[key] = name.into();
        }
    }
    let request = match request(mailbox, hook).await {
        Ok(request) => request.json(&notice).timeout(mailbox.config().hook_timeout()),
        Err(code) => return WakeOutcome::failed(code),
    };
    match request.send().await {
        Ok(response) if response.status().is_success() => WakeOutcome::Delivered,
        Ok(response) => refusal(response.status(), retry_after(response.headers())),
        Err(error) => WakeOutcome::failed(network_code(&error)),
    }
}

async fn request(mailbox: &Mailbox, hook: &Webhook) -> Result<RequestBuilder, String> {
    let home = mailbox.home.path();
    let url = read_secret(hook.url().ok_or("url_missing")?, home).map_err(|fault| format!("url_{fault}"))?;
    let url = Url::parse(&url).map_err(|_| "url_invalid")?;
    let request = direct_client(&url).await?.post(url);
    let Some(secret) = hook.secret() else { return Ok(request) };
    let secret = read_secret(secret, home).map_err(|fault| format!("secret_{fault}"))?;
    let name: HeaderName =
        hook.header.as_deref().unwrap_or("Authorization").parse().map_err(|_| "header_invalid")?;
    let value = format!("{} {secret}", hook.scheme.as_deref().unwrap_or("Bearer"));
    let mut value: HeaderValue = value.trim_start().parse().map_err(|_| "secret_invalid")?;
    value.set_sensitive(true);
    Ok(request.header(name, value))
}

fn refusal(status: reqwest::StatusCode, wait: Option<Duration>) -> WakeOutcome {
    let code = match status.as_u16() {
        300..=399 => "redirect",
        401 | 403 => "unauthorized",
        404 | 410 => "not_found",
        429 => "rate_limited",
        500.. => "server_error",
        _ => "rejected",
    };
    let after = wait.map_or_default(|wait| format!(", Retry-After {}", wait.as_secs()));
    WakeOutcome::Failed { error: format!("{code} (HTTP {}{after})", status.as_u16()), wait }
}
