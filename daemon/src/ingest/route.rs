//! Turns stored events into messages: trust first, then the first rule that matches.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use tailpost_config::routing::{Action, Tried};
use tailpost_config::{Config, Dest, Source, SourceKind, Time, text};
use tailpost_mailbox::envelope::Ext;
use tailpost_mailbox::files::{Attached, new_token};
use tailpost_mailbox::ingest::{Event, EventState, Outcome, Routing, Stored};
use tailpost_mailbox::outbox::{Letter, Route};
use tailpost_mailbox::{Code, Envelope, Error, Result};

use super::engine::Engine;
use crate::App;
use crate::files::Snapshot;

/// How long an event that could not be completed is tried again.
const PATIENCE: Duration = Duration::from_hours(1);

/// What routing makes of an event.
#[derive(Debug, Serialize)]
pub struct Routed {
    pub state: EventState,
    pub route: Option<String>,
    pub reason: Option<String>,
    pub trace: Vec<Tried>,
    #[serde(flatten)]
    pub action: Action,
}

/// A config, compiled, with the addresses that have been looked up under it.
#[derive(Clone)]
pub(crate) struct Switchboard {
    app: App,
    config: Arc<Config>,
    engine: Arc<Engine>,
    routes: HashMap<String, Vec<Route>>,
}

/// What is to be stored for one event. The snapshot goes again unless that is done.
pub(crate) struct Decided {
    outcome: Outcome,
    snapshot: Option<Snapshot>,
}

impl Switchboard {
    pub fn new(app: &App) -> Self {
        let config = app.config();
        Self { app: app.clone(), engine: Arc::new(Engine::new(app, &config)), config, routes: HashMap::new() }
    }

    /// A copy with the config now in force, and no addresses. The rules are compiled only if they have changed.
    pub fn renewed(&self) -> Self {
        let config = self.app.config();
        if !Arc::ptr_eq(&config, &self.config) {
            return Self::new(&self.app);
        }
        Self { routes: HashMap::new(), ..self.clone() }
    }

    /// Tries the rules on each event, up to and including the first on which one passes its limits.
    pub async fn trace(&self, events: impl IntoIterator<Item = (&Event, &str)>) -> Result<Vec<Vec<Tried>>> {
        let events: Vec<_> = events.into_iter().map(|(event, payload)| event.with_payload(payload)).collect();
        self.engine.trace(&events).await
    }

    /// Decides, and changes nothing.
    pub async fn judge(
        &mut self,
        source: &Source,
        event: &Event,
        trace: Vec<Tried>,
        released: bool,
    ) -> Routed {
        let last = trace.last().filter(|last| last.matched || last.error.is_some());
        let mut action = last
            .filter(|last| last.matched)
            .map(|_| self.config.routes[trace.len() - 1].action.clone())
            .unwrap_or_default();
        let mut own = None;
        if let Some((_, account)) =
            source.accounts.iter().find(|(login, _)| login.eq_ignore_ascii_case(&event.author))
        {
            for dest in std::mem::take(&mut action.to) {
                if self.is_same(&dest, account).await {
                    own = Some(format!("it is {dest}'s own event"))
                } else {
                    action.to.push(dest)
                }
            }
        }
        let (state, reason) = match (event.doubt(source).filter(|_| !released), last) {
            (Some(doubt), _) => (EventState::Quarantined, Some(doubt)),
            (None, None) => (EventState::Unmatched, None),
            (None, Some(Tried { error: Some(error), .. })) => (EventState::Failed, Some(error.clone())),
            (None, Some(_)) => {
                (if action.to.is_empty() { EventState::Dropped } else { EventState::Routed }, own)
            }
        };
        Routed { state, route: last.map(|last| last.id.clone()), reason, trace, action }
    }

    /// Two addresses may spell one agent differently.
    async fn is_same(&mut self, a: &Dest, b: &Dest) -> bool {
        a == b
            || (a.agent == b.agent
                && matches!((self.routes(a).await, self.routes(b).await), (Ok(a), Ok(b)) if a == b))
    }

    async fn routes(&mut self, dest: &Dest) -> Result<Vec<Route>> {
        if let Some(known) = self.routes.get(&dest.to_string()) {
            return Ok(known.clone());
        }
        let found = self.app.routes(dest).await?;
        Ok(self.routes.entry(dest.to_string()).or_insert(found).clone())
    }

    /// A failure that may pass is an error. Any other is the event's result.
    pub async fn decide(
        &mut self,
        stored: Stored,
        payload: &str,
        trace: Vec<Tried>,
        released: bool,
    ) -> Result<Decided> {
        let routing = Routing { released, ..Routing::default() };
        let mut outcome = Outcome { stored, state: EventState::Failed, routing, letters: Vec::new() };
        let mut snapshot = None;
        if let Err(error) = self.prepare(&mut outcome, &mut snapshot, payload, trace).await {
            let may_pass = matches!(
                error.code,
                Code::Unreachable | Code::TailscaleUnavailable | Code::DiskFull | Code::Storage
            );
            if may_pass
                && outcome.stored.state == EventState::New
                && Time::now() < outcome.stored.received_at + PATIENCE
            {
                return Err(error);
            }
            (outcome.state, outcome.routing.reason, outcome.letters) =
                (EventState::Failed, Some(error.to_string()), Vec::new());
        }
        Ok(Decided { outcome, snapshot })
    }

    async fn prepare(
        &mut self,
        outcome: &mut Outcome,
        snapshot: &mut Option<Snapshot>,
        payload: &str,
        mut trace: Vec<Tried>,
    ) -> Result<()> {
        let (source, mut event) =
            (self.app.source(&outcome.stored.event.source)?, outcome.stored.event.clone());
        let released = outcome.routing.released;
        if source.kind == SourceKind::Cairn
            && event.kind == "handoff"
            && (released || event.doubt(&source).is_none())
        {
            event.text = super::cairn::body(&source, payload).await?;
            trace = self.trace([(&event, payload)]).await?.remove(0);
        }
        let routed = self.judge(&source, &event, trace, released).await;
        (outcome.state, outcome.routing.route, outcome.routing.reason) =
            (routed.state, routed.route, routed.reason);
        if routed.state != EventState::Routed {
            return Ok(());
        }
        let (mut envelope, overflow) =
            self.summary(&outcome.stored, &event, payload, outcome.routing.route.as_deref())?;
        envelope.wake = Some(routed.action.wake);
        let files = self.attach(&overflow).await?.and_then(|made| snapshot.insert(made).attached.clone());
        for dest in &routed.action.to {
            for route in self.routes(dest).await? {
                let Envelope { id, ts, .. } = Envelope::new(Time::now());
                let envelope = Envelope {
                    id,
                    ts,
                    agent: dest.agent.as_ref().map(ToString::to_string),
                    ..envelope.clone()
                };
                let files = files.clone().map(|files| Attached { token: new_token(), ..files });
                outcome.letters.push((route, Letter { envelope, files, notify: false }));
            }
        }
        Ok(())
    }

    /// The message, and whatever is too long for it, by the name of the file that it goes as.
    fn summary<'a>(
        &self,
        stored: &Stored,
        event: &'a Event,
        payload: &'a str,
        route: Option<&str>,
    ) -> Result<(Envelope, Vec<(&'static str, &'a str)>)> {
        // A character can take six bytes as JSON.
        let room = self.config.max_msg_bytes / 4;
        let short = |words: &str| text::prefix(words, 300).to_owned();
        let (said, fits) = (text::prefix(&event.text, room / 6), payload.len() <= room);
        let overflow = [
            (!fits).then_some(("payload.json", payload)),
            (said.len() < event.text.len()).then_some(("text.txt", event.text.as_str())),
        ];
        let mut origin = json!({
            "source": event.source, "event": stored.id, "route": route, "kind": short(&event.kind), "action": short(&event.action),
            "author": short(&event.author), "repo": short(&event.repo), "branch": short(&event.branch),
        });
        let is_small = |(_, value): &(&String, &serde_json::Value)| {
            !value.is_object() || value.to_string().len() <= room / 6
        };
        event.facts.iter().filter(is_small).for_each(|(key, value)| {
            origin[key] = value.as_str().map_or_else(|| value.clone(), |words| short(words).into())
        });
        let ext = Ext {
            title: Some(short(&event.title)).filter(|title| !title.is_empty()),
            payload: fits.then(|| RawValue::from_string(payload.into())).transpose()?,
            tags: event.tags.iter().take(20).map(|tag| short(tag)).collect(),
            links: Some(short(&event.url)).filter(|url| !url.is_empty()).into_iter().collect(),
            origin: Some(origin),
        };
        // The kind comes from a header, and the request kinds mean something else in an envelope.
        let kind = Some(text::prefix(&event.kind, 32))
            .filter(|kind| !kind.is_empty() && !kind.starts_with("request"))
            .unwrap_or("event");
        let envelope = Envelope {
            kind: Some(kind.into()),
            text: Some(said.into()),
            ext: Some(Box::new(ext)),
            ..Envelope::new(Time::now())
        };
        if envelope.to_json().len() + 1024 > self.config.max_msg_bytes {
            return Err(tailpost_mailbox::intake::too_large(&self.config));
        }
        Ok((envelope, overflow.into_iter().flatten().collect()))
    }

    async fn attach(&self, files: &[(&str, &str)]) -> Result<Option<Snapshot>> {
        if files.is_empty() {
            return Ok(None);
        }
        let folder = tempfile::tempdir_in(self.app.home.state())?;
        let paths: Vec<_> = files.iter().map(|(name, _)| folder.path().join(name)).collect();
        for (path, (_, content)) in paths.iter().zip(files) {
            fs_err::tokio::write(path, content).await?;
        }
        self.app.snapshot(&paths, None).await.map(Some)
    }
}

impl App {
    /// Gives the rows of the events that could not be stored for now, each with the reason.
    pub(crate) async fn store_decided(&self, all: Vec<Decided>) -> Result<Vec<(i64, Error)>> {
        let (outcomes, _kept_until_stored): (Vec<_>, Vec<_>) =
            all.into_iter().map(|it| (it.outcome, it.snapshot)).unzip();
        self.change(move |tx, config, now| tx.route_events(config, &outcomes, now)).await
    }
}
