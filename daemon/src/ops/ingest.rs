//! Sources, routes and events, as the owner sees and changes them.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tailpost_config::{Source, SourceKind};
use tailpost_mailbox::ingest::{Event, EventState, Stored};
use tailpost_mailbox::{Code, Result};

use super::plan::{Consent, Plan};
use crate::App;
use crate::ingest::{Routed, Switchboard};
use crate::wake::check::secret_fault;

#[derive(Serialize)]
pub struct SourceRow {
    pub name: String,
    /// Where to point its webhook.
    pub url: Option<String>,
    #[serde(flatten)]
    pub source: Source,
}

#[derive(Serialize)]
pub struct EventDetail {
    #[serde(flatten)]
    pub stored: Stored,
    pub payload: Option<Box<RawValue>>,
}

#[derive(Serialize)]
pub struct DryRun {
    pub event: Event,
    #[serde(flatten)]
    pub routed: Routed,
}

impl App {
    pub fn sources(&self) -> Vec<SourceRow> {
        let config = self.config();
        let row = |(name, source): (&String, &Source)| SourceRow {
            name: name.clone(),
            url: self.hook_url(name, source),
            source: source.clone(),
        };
        config.sources.iter().map(row).collect()
    }

    fn hook_url(&self, name: &str, source: &Source) -> Option<String> {
        (source.kind != SourceKind::Telegram)
            .then(|| format!("http://{}/hooks/{name}", self.config().ingest_listen))
    }

    pub async fn add_source(&self, name: &str, mut source: Source, consent: Consent) -> Result<Plan> {
        let mut draft = self.draft(consent)?;
        for rule in &mut source.allow {
            *rule = self.pin(rule, &mut draft).await?;
        }
        draft.set(&["sources", name], &source)?;
        draft.notes.extend(source.secrets().filter_map(|secret| secret_fault(secret, self.home.path())));
        draft.notes.extend(
            self.hook_url(name, &source).map(|url| {
                format!("it takes JSON at {url}; `tailscale serve` or `funnel` can give that HTTPS")
            }),
        );
        if source.kind == SourceKind::Telegram && source.chat_id.is_none() {
            draft.notes.push(
                "write to the bot to be told your chat's id, then add it with --chat-id and --replace".into(),
            );
        }
        if draft.before.routes.is_empty() {
            draft.notes.push(
                "the config has no routes yet, so its events are only kept; see `tailpost events`".into(),
            );
        }
        self.finish(draft)
    }

    pub fn remove_source(&self, name: &str, consent: Consent) -> Result<Plan> {
        let mut draft = self.draft(consent)?;
        self.source(name)?;
        draft.editor.remove(&["sources", name]);
        self.finish(draft)
    }

    /// Visits events newest first, until `visit` gives `false`.
    pub fn list_events(
        &self,
        state: Option<EventState>,
        limit: Option<u32>,
        mut visit: impl FnMut(Stored) -> bool,
    ) -> Result<()> {
        let (mut before, mut left) = (i64::MAX, limit.map_or(usize::MAX, |limit| limit as usize));
        loop {
            let page: Vec<Stored> =
                self.read(|db| db.event_page(state, before))?.into_iter().take(left).collect();
            let Some(last) = page.last() else { return Ok(()) };
            (before, left) = (last.seq, left - page.len());
            if !page.into_iter().all(&mut visit) {
                return Ok(());
            }
        }
    }

    pub fn event(&self, id: &str) -> Result<EventDetail> {
        let stored = self.read(|db| db.find_event(id))?;
        let payload = self
            .read(|db| db.event_payload(stored.seq))
            .ok()
            .and_then(|json| RawValue::from_string(json).ok());
        Ok(EventDetail { stored, payload })
    }

    /// Routes an event by today's rules, whoever wrote it. One that has made messages needs `again`.
    pub async fn replay(&self, id: &str, again: bool) -> Result<Stored> {
        let stored = self.read(|db| db.find_event(id))?;
        if !stored.routing.messages.is_empty() && !again {
            return Err(Code::WrongState
                .because(format!("{} has been routed already", stored.id))
                .hint("--again makes its messages a second time"));
        }
        let payload = self.read(|db| db.event_payload(stored.seq))?;
        let mut board = Switchboard::new(self);
        let trace = board.trace([(&stored.event, payload.as_str())]).await?.remove(0);
        if let Some((_, error)) =
            self.store_decided(vec![board.decide(stored, &payload, trace, true).await?]).await?.pop()
        {
            return Err(error);
        }
        self.read(|db| db.find_event(id))
    }

    /// Tries the rules on a stored event, or on a provider's payload in a file. Nothing is sent or fetched.
    pub async fn test_route(
        &self,
        what: &str,
        source: Option<&str>,
        event_name: Option<&str>,
    ) -> Result<DryRun> {
        let ((event, payload), released) = if Path::new(what).is_file() {
            (self.event_in_file(what, source, event_name)?, false)
        } else {
            let stored = self.read(|db| db.find_event(what))?;
            ((stored.event, self.read(|db| db.event_payload(stored.seq))?), stored.routing.released)
        };
        let mut board = Switchboard::new(self);
        let trace = board.trace([(&event, payload.as_str())]).await?.remove(0);
        Ok(DryRun { routed: board.judge(&self.source(&event.source)?, &event, trace, released).await, event })
    }

    fn event_in_file(
        &self,
        path: &str,
        source: Option<&str>,
        event_name: Option<&str>,
    ) -> Result<(Event, String)> {
        let payload: Value =
            serde_json::from_str(fs_err::read_to_string(path)?.trim_start_matches('\u{feff}'))
                .map_err(|error| Code::Usage.because(format!("{path} is not JSON: {error}")))?;
        let config = self.config();
        // What `events show --json` prints is an event already.
        if payload["source"].as_str().is_some_and(|name| config.sources.contains_key(name))
            && payload.get("payload").is_some()
        {
            let mut event: Event = serde_json::from_value(payload.clone())
                .map_err(|error| Code::Usage.because(format!("{path}: {error}")))?;
            // Rules never see what became of it.
            let fate = ["payload", "id", "received_at", "state", "route", "reason", "messages", "released"];
            event.facts.retain(|key, _| !fate.contains(&key.as_str()));
            return Ok((event, payload["payload"].to_string()));
        }
        let only = config.sources.keys().next().filter(|_| config.sources.len() == 1).map(String::as_str);
        let name =
            source.or(only).ok_or_else(|| Code::Usage.because("say whose payload it is with --source"))?;
        let kind = self.source(name)?.kind;
        // A forge names the event in a header, which a file has lost.
        let shapes = [
            ("workflow_run", "workflow_run"),
            ("review", "pull_request_review"),
            ("comment", "issue_comment"),
            ("pull_request", "pull_request"),
            ("issue", "issues"),
        ];
        let guessed = shapes.into_iter().find(|(key, _)| !payload[key].is_null()).map(|(_, name)| name);
        let event = Event::of(name, kind, event_name.or(guessed).unwrap_or_default(), &payload);
        Ok((event, if kind == SourceKind::Generic { &payload["payload"] } else { &payload }.to_string()))
    }
}
