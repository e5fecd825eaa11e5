//! Sources, routes and events, as the owner sees and changes them.

mod dry_run;

use serde::Serialize;

use serde_json::value::RawValue;
use tailpost_config::lint::Warning;
use tailpost_config::{Config, Source, SourceKind, routing};
use tailpost_mailbox::ingest::{EventState, Stored};
use tailpost_mailbox::{Code, Result};

pub use self::dry_run::DryRun;
use super::plan::{Consent, Plan};
use crate::App;
pub use crate::ingest::Refused;
use crate::ingest::Switchboard;
use crate::wake::check::secret_fault;

#[derive(Serialize)]
pub struct SourceRow {
    pub name: String,
    /// Where to point its webhook.
    pub url: Option<String>,
    #[serde(flatten)]
    pub source: Source,
    /// The id that its group has had since it became a supergroup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved_to: Option<i64>,
    /// The latest first. Each source with a URL also has those that named no source.
    pub refusals: Vec<Refused>,
}

#[derive(Serialize)]
pub struct EventDetail {
    #[serde(flatten)]
    pub stored: Stored,
    pub payload: Option<Box<RawValue>>,
}

impl App {
    pub fn sources(&self) -> Vec<SourceRow> {
        let (config, refusals) = (self.config(), self.source_refusals());
        let row = |(name, source): (&String, &Source)| {
            let url = self.hook_url(name, source);
            let is_ours = |it: &&Refused| it.source.as_ref().map_or(url.is_some(), |meant| meant == name);
            let chat = self.read(|db| db.chat_of(name, source)).ok().flatten();
            SourceRow {
                name: name.clone(),
                source: source.clone(),
                moved_to: chat.filter(|_| chat != source.chat_id),
                refusals: refusals.iter().filter(is_ours).cloned().collect(),
                url,
            }
        };
        config.sources.iter().map(row).collect()
    }

    pub(crate) fn ingest_warnings(&self, config: &Config) -> Vec<Warning> {
        routing::lint::warnings(config, |source| self.read(|db| db.seen_logins(source)).unwrap_or_default())
    }

    fn hook_url(&self, name: &str, source: &Source) -> Option<String> {
        (source.kind != SourceKind::Telegram)
            .then(|| format!("http://{}/hooks/{name}", self.config().ingest_listen))
    }

    pub async fn add_source(&self, name: &str, mut source: Source, consent: Consent) -> Result<Plan> {
        let logins = |typed: &str| source.kind.logins(typed).map_err(|why| Code::Usage.because(why));
        source.authors =
            source.authors.iter().map(|typed| logins(typed)).collect::<Result<Vec<_>>>()?.concat();
        for (typed, agent) in std::mem::take(&mut source.accounts) {
            source.accounts.extend(logins(&typed)?.into_iter().map(|login| (login, agent.clone())));
        }
        if source.is_open_group() {
            return Err(Code::Usage
                .because("that chat is a group, so it needs authors: whoever joins it can write there")
                .hint("add --author USER_ID for each who counts, or --author '*'; a private chat's id is its user's id"));
        }
        let mut draft = self.draft(consent)?;
        for rule in &mut source.allow {
            *rule = self.pin(rule, &mut draft).await?;
        }
        draft.set(&["sources", name], &source)?;
        draft.notes.extend(source.secrets().filter_map(|secret| secret_fault(secret, self.home.path())));
        draft.notes.extend(self.hook_url(name, &source).map(|url| {
            format!("it takes webhooks at {url}; `tailscale serve` or `funnel` can give that HTTPS")
        }));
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
            self.store_decided(vec![board.decide(stored, payload, trace, true).await?]).await?.pop()
        {
            return Err(error);
        }
        self.read(|db| db.find_event(id))
    }
}
