//! `source add` and `source remove`.

use tailpost_config::{Source, SourceKind};
use tailpost_node::LocalNode;
use tailpost_node::outside::secret::{self, secret_fault};
use tailpost_protocol::{Code, Result};

use crate::plan::{self, Consent, Plan};

pub async fn add_source(here: &LocalNode, name: &str, mut source: Source, consent: Consent) -> Result<Plan> {
    let logins = |typed: &str| source.kind.logins(typed).map_err(|why| Code::Usage.because(why));
    source.authors = source.authors.iter().map(|typed| logins(typed)).collect::<Result<Vec<_>>>()?.concat();
    for (typed, agent) in std::mem::take(&mut source.accounts) {
        source.accounts.extend(logins(&typed)?.into_iter().map(|login| (login, agent.clone())));
    }
    if source.is_open_group() {
        return Err(Code::Usage
            .because("that chat is a group, so it needs authors: whoever joins it can write there")
            .hint("add --author USER_ID for each who counts, or --author '*'; a private chat's id is its user's id"));
    }
    let mut draft = plan::begin_edit(here, consent)?;
    for rule in &mut source.allow {
        *rule = plan::pin(here, rule, &mut draft).await?;
    }
    draft.set(&["sources", name], &source)?;
    draft.notes.extend(source.secrets().filter_map(|secret| secret_fault(secret, here.home.path())));
    draft.notes.extend(
        tailpost_ingest::sources::hook_url(here, name, &source).map(|url| {
            format!("it takes webhooks at {url}; `tailscale serve` or `funnel` can give that HTTPS")
        }),
    );
    if source.kind == SourceKind::Telegram && source.chat_id.is_none() {
        draft.notes.push(
            "write to the bot to be told your chat's id, then add it with --chat-id and --replace".into(),
        );
    }
    if draft.before.routes.is_empty() {
        draft
            .notes
            .push("the config has no routes yet, so its events are only kept; see `tailpost events`".into());
    }
    plan::finish_edit(here, draft)
}

pub fn remove_source(here: &LocalNode, name: &str, consent: Consent) -> Result<Plan> {
    let mut draft = plan::begin_edit(here, consent)?;
    secret::find_source(here, name)?;
    draft.editor.remove(&["sources", name]);
    plan::finish_edit(here, draft)
}
