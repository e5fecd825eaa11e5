//! `route test`: an event's way through the routes, with nothing stored or sent.

use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use tailpost_config::{SourceKind, text};
use tailpost_mailbox::ingest::{Delivered, Event, EventState, name_by_shape};
use tailpost_mailbox::{Code, Result};

use crate::App;
use crate::ingest::{LARGEST_BODY, Routed, Switchboard, other_chat};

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

impl App {
    /// Tries a stored event, or a provider's payload in a file.
    pub async fn test_route(&self, what: &str, source: Option<&str>, header: Option<&str>) -> Result<DryRun> {
        if !Path::new(what).exists() || Path::new(what).is_dir() {
            let stored = self.read(|db| db.find_event(what)).map_err(|error| {
                error.hint("there is no such file either; `tailpost events` lists the events")
            })?;
            let payload = self.read(|db| db.event_payload(stored.seq))?;
            return self.rehearse(stored.event, payload, stored.routing.released).await;
        }
        let mut body = Vec::new();
        if fs_err::File::open(what)?.take(LARGEST_BODY as u64 + 1).read_to_end(&mut body)? > LARGEST_BODY {
            return Err(Code::TooLarge
                .because(format!("{what} is too large for a webhook (max {LARGEST_BODY} bytes)")));
        }
        let json = text::decode(&body).ok().and_then(|text| serde_json::from_str::<Value>(&text).ok());
        match json.as_ref().and_then(|json| self.shown_event(json).zip(Some(json))) {
            Some((event, json)) => {
                self.rehearse(event, json["payload"].to_string(), json["released"] == true).await
            }
            None => self.test_delivery(what, &body, source, header).await,
        }
    }

    /// The event in what `events show --json` has printed.
    fn shown_event(&self, json: &Value) -> Option<Event> {
        let mut event: Event = serde_json::from_value(json.clone()).ok()?;
        event.facts.retain(|key, _| !FATE.contains(&key.as_str()));
        (self.config().sources.contains_key(&event.source) && json.get("payload").is_some()).then_some(event)
    }

    async fn test_delivery(
        &self,
        file: &str,
        body: &[u8],
        source: Option<&str>,
        header: Option<&str>,
    ) -> Result<DryRun> {
        let config = self.config();
        let only = config.sources.keys().next().filter(|_| config.sources.len() == 1).map(String::as_str);
        let name =
            source.or(only).ok_or_else(|| Code::Usage.because("say whose payload it is with --source"))?;
        let source = self.source(name)?;
        let parse = |header| {
            Delivered::parse(name, source.kind, header, body)
                .map_err(|error| Code::Usage.because(format!("{file} would be refused: {error}")))
        };
        let mut delivered = parse(header.unwrap_or_default())?;
        let payload: Value = serde_json::from_str(&delivered.payload)?;
        match source.kind {
            SourceKind::Github | SourceKind::Gitea | SourceKind::Forgejo if header.is_none() => {
                delivered = parse(name_by_shape(&payload).ok_or_else(|| {
                    Code::Usage
                        .because(format!(
                            "{file} does not show which event it is: a forge says that in a header"
                        ))
                        .hint("give the header's value with --event, as in --event commit_comment")
                })?)?;
            }
            SourceKind::Telegram
                if !self.read(|db| db.is_own_chat(name, &source, &payload["message"]))? =>
            {
                let chat = payload["message"]["chat"]["id"].as_i64().ok_or_else(|| {
                    Code::Usage.because(format!(
                        "{file} is not one of Telegram's updates with a message and its chat"
                    ))
                })?;
                let routed = Routed::untried(EventState::Dropped, Some(other_chat(chat)));
                return Ok(DryRun { event: delivered.event, routed });
            }
            _ => {}
        }
        self.rehearse(delivered.event, delivered.payload, false).await
    }

    async fn rehearse(&self, event: Event, payload: String, released: bool) -> Result<DryRun> {
        let (event, routed) = Switchboard::new(self).rehearse(event, payload, released).await?;
        Ok(DryRun { event, routed })
    }
}
