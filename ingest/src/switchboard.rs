//! Turns stored events into messages: trust first, then the first rule that matches.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use tailpost_config::routing::Action;
use tailpost_config::{Config, Dest, Source, SourceKind, Time, text};
use tailpost_node::LocalNode;
use tailpost_node::files::{self, Snapshot};
use tailpost_node::outside::secret;
use tailpost_node::tasks::blocking;
use tailpost_protocol::envelope::{Attached, Ext};
use tailpost_protocol::event::{Event, EventState};
use tailpost_protocol::outbox::Route;
use tailpost_protocol::{Code, Envelope, Error, MessageId, Result, new_token, unreadable_json};
use tailpost_routes::Tried;
use tailpost_store::Mailbox;
use tailpost_store::ingest::{Fate, Routing, Stored};
use tailpost_store::outbox::Letter;

use super::cairn::{self, Artifact};
use super::engine::Engine;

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
    here: LocalNode,
    config: Arc<Config>,
    engine: Arc<Engine>,
    routes: HashMap<String, Vec<Route>>,
}

/// What is to be stored for one event. The snapshot goes again unless that is done.
pub(crate) struct Decided {
    outcome: Fate,
    snapshot: Option<Snapshot>,
}

/// An event on its way. The real path and a dry run take it through the same steps.
struct Journey {
    event: Event,
    payload: String,
    /// A person has replayed it, which vouches for all that is in it.
    released: bool,
    routed: Routed,
    handoff: Option<Artifact>,
}

/// The message of an event that is routed.
struct Summary {
    envelope: Envelope,
    /// What is too long for it, by the name of the file that it goes as.
    overflow: Vec<(&'static str, String)>,
    addressees: Vec<(Route, Option<String>)>,
}

impl Journey {
    fn new(event: Event, payload: String, trace: Vec<Tried>, released: bool) -> Self {
        let routed = Routed { trace, ..Routed::untried(EventState::New, None) };
        Self { event, payload, released, routed, handoff: None }
    }
}

impl Routed {
    pub(crate) fn untried(state: EventState, reason: Option<String>) -> Self {
        Self { state, route: None, reason, trace: Vec::new(), action: Action::default() }
    }
}

fn may_pass(error: &Error) -> bool {
    error.is_own_fault()
        || matches!(error.code, Code::Unreachable | Code::TailscaleUnavailable | Code::DiskFull)
}

impl Switchboard {
    pub fn new(here: &LocalNode) -> Self {
        let config = here.config();
        Self { here: here.clone(), engine: Arc::new(Engine::new(&config)), config, routes: HashMap::new() }
    }

    /// A copy with the config now in force, and no addresses. The rules are compiled only if they have changed.
    pub fn renewed(&self) -> Self {
        let config = self.here.config();
        if !Arc::ptr_eq(&config, &self.config) {
            return Self::new(&self.here);
        }
        Self { routes: HashMap::new(), ..self.clone() }
    }

    /// Tries the rules on each event, up to and including the first on which one passes its limits.
    pub async fn trace(&self, events: impl IntoIterator<Item = (&Event, &str)>) -> Result<Vec<Vec<Tried>>> {
        let events: Vec<_> = events.into_iter().map(|(event, payload)| event.with_payload(payload)).collect();
        self.engine.trace(&events).await
    }

    async fn judge(&mut self, source: &Source, event: &Event, trace: Vec<Tried>, released: bool) -> Routed {
        let last = trace.last().filter(|last| last.matched || last.error.is_some());
        let mut action = last
            .filter(|last| last.matched)
            .map_or_default(|_| self.config.routes[trace.len() - 1].action.clone());
        let mut own = None;
        // An agent knows what it has done, but not that it has gone wrong.
        if let Some((_, account)) =
            source.accounts.iter().find(|(login, _)| login.eq_ignore_ascii_case(&event.author))
            && !event.is_failure()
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
        let found = self.here.routes(dest).await?;
        Ok(self.routes.entry(dest.to_string()).or_insert(found).clone())
    }

    /// A failure that may pass is an error. Any other is the event's result.
    pub async fn decide(
        &mut self,
        stored: Stored,
        payload: String,
        trace: Vec<Tried>,
        released: bool,
    ) -> Result<Decided> {
        let mut journey = Journey::new(stored.event.clone(), payload, trace, released);
        let made = match self.prepare(&mut journey, &stored.id).await {
            Ok(Some(parcel)) => self.letters(parcel, journey.handoff.as_ref()).await,
            other => other.map(|_| (Vec::new(), None)),
        };
        let Routed { mut state, route, mut reason, .. } = journey.routed;
        let is_young = stored.state == EventState::New && Time::now() < stored.received_at + PATIENCE;
        let (letters, snapshot) = match made {
            Ok(made) => made,
            Err(error) if may_pass(&error) && is_young => return Err(error),
            Err(error) => {
                (state, reason) = (EventState::Failed, Some(error.to_string()));
                (Vec::new(), None)
            }
        };
        let routing = Routing { route, reason, released, ..Routing::default() };
        Ok(Decided { outcome: Fate { stored, state, routing, letters }, snapshot })
    }

    /// All that [`Self::decide`] does short of making messages. Gives the event as it would be sent.
    pub async fn rehearse(
        &mut self,
        event: Event,
        payload: String,
        released: bool,
    ) -> Result<(Event, Routed)> {
        let trace = self.trace([(&event, payload.as_str())]).await?.remove(0);
        let mut journey = Journey::new(event, payload, trace, released);
        if let Err(error) = self.prepare(&mut journey, &MessageId::new(Time::now())).await {
            journey.routed.state = if may_pass(&error) { EventState::New } else { EventState::Failed };
            journey.routed.reason = Some(error.to_string());
        }
        Ok((journey.event, journey.routed))
    }

    /// Stores nothing. Gives a parcel only if the event is routed.
    async fn prepare(&mut self, journey: &mut Journey, id: &MessageId) -> Result<Option<Summary>> {
        let Journey { event, payload, released, routed, handoff } = journey;
        let source = secret::find_source(&self.here, &event.source)?;
        if source.kind == SourceKind::Cairn
            && event.kind == "handoff"
            && (*released || event.doubt(&source).is_none())
        {
            let fetched = handoff.insert(cairn::fetch(&self.here, &self.config, &source, payload).await?);
            event.text = std::mem::take(&mut fetched.text);
            routed.trace = self.trace([(&*event, payload.as_str())]).await?.remove(0);
        }
        *routed = self.judge(&source, event, std::mem::take(&mut routed.trace), *released).await;
        if routed.state != EventState::Routed {
            return Ok(None);
        }
        let strangers = event.strangers(&source);
        if !*released && !strangers.is_empty() {
            let (whole, json) = (event.clone(), std::mem::take(payload));
            (*event, *payload) = blocking(move || whole.screened(&source, &json)).await?;
            let withheld = format!("text by {} is withheld", text::list(strangers));
            routed.reason = Some(text::list(routed.reason.iter().chain([&withheld])));
        }
        let mut parcel = self.summary(id, event, std::mem::take(payload), routed.route.as_deref())?;
        parcel.envelope.wake = Some(routed.action.wake);
        for dest in &routed.action.to {
            let agent = dest.agent.as_ref().map(ToString::to_string);
            parcel
                .addressees
                .extend(self.routes(dest).await?.into_iter().map(|route| (route, agent.clone())));
        }
        Ok(Some(parcel))
    }

    async fn letters(
        &self,
        parcel: Summary,
        handoff: Option<&Artifact>,
    ) -> Result<(Vec<(Route, Letter)>, Option<Snapshot>)> {
        let fetched = handoff.map_or_default(|handoff| handoff.files.clone());
        let snapshot = self.attach(fetched, &parcel.overflow).await?;
        let files = snapshot.as_ref().and_then(|snapshot| snapshot.attached.as_ref());
        let letter = |(route, agent)| {
            let Envelope { id, ts, .. } = Envelope::new(Time::now());
            let envelope = Envelope { id, ts, agent, ..parcel.envelope.clone() };
            let files = files.map(|files| Attached { token: new_token(), ..files.clone() });
            (route, Letter { envelope, files, notify: false })
        };
        let letters = parcel.addressees.into_iter().map(letter).collect();
        Ok((letters, snapshot))
    }

    fn summary(
        &self,
        id: &MessageId,
        event: &Event,
        payload: String,
        route: Option<&str>,
    ) -> Result<Summary> {
        // A character can take six bytes as JSON.
        let room = self.config.max_msg_bytes / 4;
        let short = |words: &str| text::prefix(words, 300).to_owned();
        let (said, mut overflow) = (text::prefix(&event.text, room / 6), Vec::new());
        let payload = if payload.len() <= room {
            Some(RawValue::from_string(payload).map_err(unreadable_json)?)
        } else {
            overflow.push(("payload.json", payload));
            None
        };
        if said.len() < event.text.len() {
            overflow.push(("text.txt", event.text.clone()));
        }
        let mut origin = json!({
            "source": event.source, "event": id, "route": route, "kind": short(&event.kind), "action": short(&event.action),
            "author": short(&event.author), "repo": short(&event.repo), "branch": short(&event.branch),
        });
        let is_small = |(_, value): &(&String, &serde_json::Value)| {
            !(value.is_object() || value.is_array()) || value.to_string().len() <= room / 6
        };
        for (key, value) in event.facts.iter().filter(is_small) {
            origin[key] = value.as_str().map_or_else(|| value.clone(), |words| short(words).into());
        }
        let ext = Ext {
            title: Some(short(&event.title)).filter(|title| !title.is_empty()),
            payload,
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
            return Err(tailpost_protocol::envelope::too_large(&self.config));
        }
        Ok(Summary { envelope, overflow, addressees: Vec::new() })
    }

    async fn attach(&self, mut paths: Vec<PathBuf>, overflow: &[(&str, String)]) -> Result<Option<Snapshot>> {
        if paths.is_empty() && overflow.is_empty() {
            return Ok(None);
        }
        let folder = tempfile::tempdir_in(self.here.home.state())?;
        for (name, content) in overflow {
            fs_err::tokio::write(paths.push_mut(folder.path().join(name)), content).await?;
        }
        files::snapshot(&self.here, &paths, None).await.map(Some)
    }
}

/// Gives the rows of the events that could not be stored for now, each with the reason.
pub(crate) async fn store_decided(mailbox: &Mailbox, all: Vec<Decided>) -> Result<Vec<(i64, Error)>> {
    let (outcomes, _kept_until_stored): (Vec<_>, Vec<_>) =
        all.into_iter().map(|it| (it.outcome, it.snapshot)).unzip();
    mailbox.change(move |tx, config, now| tx.route_events(config, &outcomes, now)).await
}
