//! The `webhook` adapter. Its errors come from a fixed list, because a URL or a reply may hold a secret.

use std::time::Duration;

use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Client, ClientBuilder, RequestBuilder, Url};
use serde_json::json;
use tailpost_config::{Webhook, text};
use tailpost_mailbox::inbox::Message;
use tailpost_mailbox::wakes::Outcome;
use tokio::sync::OnceCell;

use crate::App;
use crate::link::retry_after;
use crate::secret::read_secret;

pub(super) async fn call(app: &App, hook: &Webhook, message: &Message) -> Outcome {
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
    let request = match request(app, hook).await {
        Ok(request) => request.json(&notice).timeout(app.config().hook_timeout()),
        Err(code) => return Outcome::failed(code),
    };
    match request.send().await {
        Ok(response) if response.status().is_success() => Outcome::Delivered,
        Ok(response) => refusal(response.status(), retry_after(response.headers())),
        Err(error) => Outcome::failed(network_code(&error)),
    }
}

pub(crate) fn client_builder() -> ClientBuilder {
    tailpost_tailnet::http_client().user_agent(concat!("tailpost/", env!("CARGO_PKG_VERSION")))
}

/// The client for hosts outside the tailnet. Only HTTPS pays for loading the system's roots.
pub(crate) async fn client_for(url: &Url) -> Result<&'static Client, String> {
    static PLAIN: OnceCell<Client> = OnceCell::const_new();
    static SECURE: OnceCell<Client> = OnceCell::const_new();
    let builder = client_builder();
    let (cell, builder) = match url.scheme() {
        "https" => (&SECURE, builder),
        "http" => (&PLAIN, builder.tls_certs_only([])),
        _ => return Err("url_invalid".into()),
    };
    cell.get_or_try_init(|| async { builder.build() }).await.map_err(|_| "tls_error".into())
}

async fn request(app: &App, hook: &Webhook) -> Result<RequestBuilder, String> {
    let home = app.home.path();
    let url = read_secret(hook.url().ok_or("url_missing")?, home).map_err(|fault| format!("url_{fault}"))?;
    let url = Url::parse(&url).map_err(|_| "url_invalid")?;
    let request = client_for(&url).await?.post(url);
    let Some(secret) = hook.secret() else { return Ok(request) };
    let secret = read_secret(secret, home).map_err(|fault| format!("secret_{fault}"))?;
    let name: HeaderName =
        hook.header.as_deref().unwrap_or("Authorization").parse().map_err(|_| "header_invalid")?;
    let value = format!("{} {secret}", hook.scheme.as_deref().unwrap_or("Bearer"));
    let mut value: HeaderValue = value.trim_start().parse().map_err(|_| "secret_invalid")?;
    value.set_sensitive(true);
    Ok(request.header(name, value))
}

fn refusal(status: reqwest::StatusCode, wait: Option<Duration>) -> Outcome {
    let code = match status.as_u16() {
        300..=399 => "redirect",
        401 | 403 => "unauthorized",
        404 | 410 => "not_found",
        429 => "rate_limited",
        500.. => "server_error",
        _ => "rejected",
    };
    let after = wait.map_or_default(|wait| format!(", Retry-After {}", wait.as_secs()));
    Outcome::Failed { error: format!("{code} (HTTP {}{after})", status.as_u16()), wait }
}

pub(crate) fn network_code(error: &reqwest::Error) -> &'static str {
    // `io::Error::source` skips the error that it wraps, which is where rustls's is.
    fn next<'a>(
        error: &&'a (dyn std::error::Error + 'static),
    ) -> Option<&'a (dyn std::error::Error + 'static)> {
        match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
            Some(inner) => Some(inner),
            None => error.source(),
        }
    }
    match () {
        () if error.is_timeout() => "timeout",
        () if std::iter::successors(Some(error as _), next)
            .any(<dyn std::error::Error>::is::<rustls::Error>) =>
        {
            "tls_error"
        }
        () if error.is_connect() => "connect_failed",
        () => "connection_broken",
    }
}
