//! `route test`: an event's way through the routes, with nothing stored or sent.

use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use tailpost_config::{SourceKind, text};
use tailpost_node::LocalNode;
use tailpost_node::outside::secret;
use tailpost_protocol::event::{Delivered, Event, EventState, name_by_shape};
use tailpost_protocol::{Code, Result, unreadable_json};
use tailpost_store::Mailbox;

use crate::sources::LARGEST_BODY;
use crate::switchboard::{Routed, Switchboard};
use crate::telegram::other_chat;

/// What `events show --json` adds to an event. Rules never see it.
const FATE: [&str; 9] =
    ["payload", "id", "received_at", "state", "route", "reason", "messages", "released", "restored"];

#[derive(Serialize)]
pub struct DryRun {
    /// As the recipients would get it.
    pub event: Event,
    #[serde(flatten)]
    pub routed: Routed,
}

/// Tries a stored event, or a provider's payload in a file.
pub async fn test_route(
    here: &LocalNode,
    what: &str,
    source: Option<&str>,
    header: Option<&str>,
) -> Result<DryRun> {
    if !Path::new(what).exists() || Path::new(what).is_dir() {
        let stored = here.read(|db| db.find_event(what)).map_err(|error| {
            error.hint("there is no such file either; `tailpost events` lists the events")
        })?;
        let payload = here.read(|db| db.event_payload(stored.seq))?;
        return rehearse(here, stored.event, payload, stored.routing.released).await;
    }
    let mut body = Vec::new();
    if fs_err::File::open(what)?.take(LARGEST_BODY as u64 + 1).read_to_end(&mut body)? > LARGEST_BODY {
        return Err(
            Code::TooLarge.because(format!("{what} is too large for a webhook (max {LARGEST_BODY} bytes)"))
        );
    }
    let json = text::decode(&body).ok().and_then(|text| serde_json::from_str::<Value>(&text).ok());
    match json.as_ref().and_then(|json| shown_event(here, json).zip(Some(json))) {
        Some((event, json)) => {
            rehearse(here, event, json["payload"].to_string(), json["released"] == true).await
        }
        None => test_delivery(here, what, &body, source, header).await,
    }
}

/// The event in what `events show --json` has printed.
fn shown_event(mailbox: &Mailbox, json: &Value) -> Option<Event> {
    let mut event: Event = serde_json::from_value(json.clone()).ok()?;
    event.facts.retain(|key, _| !FATE.contains(&key.as_str()));
    (mailbox.config().sources.contains_key(&event.source) && json.get("payload").is_some()).then_some(event)
}

async fn test_delivery(
    here: &LocalNode,
    file: &str,
    body: &[u8],
    source: Option<&str>,
    header: Option<&str>,
) -> Result<DryRun> {
    let config = here.config();
    let only = config.sources.keys().next().filter(|_| config.sources.len() == 1).map(String::as_str);
    let name = source.or(only).ok_or_else(|| Code::Usage.because("say whose payload it is with --source"))?;
    let source = secret::find_source(here, name)?;
    let parse = |header| {
        Delivered::parse(name, source.kind, header, body)
            .map_err(|error| Code::Usage.because(format!("{file} would be refused: {error}")))
    };
    let mut delivered = parse(header.unwrap_or_default())?;
    let payload: Value = serde_json::from_str(&delivered.payload).map_err(unreadable_json)?;
    match source.kind {
        SourceKind::Github | SourceKind::Gitea | SourceKind::Forgejo if header.is_none() => {
            delivered = parse(name_by_shape(&payload).ok_or_else(|| {
                Code::Usage
                    .because(format!("{file} does not show which event it is: a forge says that in a header"))
                    .hint("give the header's value with --event, as in --event commit_comment")
            })?)?;
        }
        SourceKind::Telegram if !here.read(|db| db.is_own_chat(name, &source, &payload["message"]))? => {
            let chat = payload["message"]["chat"]["id"].as_i64().ok_or_else(|| {
                Code::Usage
                    .because(format!("{file} is not one of Telegram's updates with a message and its chat"))
            })?;
            let routed = Routed::untried(EventState::Dropped, Some(other_chat(chat)));
            return Ok(DryRun { event: delivered.event, routed });
        }
        _ => {}
    }
    rehearse(here, delivered.event, delivered.payload, false).await
}

async fn rehearse(here: &LocalNode, event: Event, payload: String, released: bool) -> Result<DryRun> {
    let (event, routed) = Switchboard::new(here).rehearse(event, payload, released).await?;
    Ok(DryRun { event, routed })
}
