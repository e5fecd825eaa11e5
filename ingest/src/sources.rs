//! The sources, as their owner sees them.

use serde::Serialize;
use tailpost_config::{Source, SourceKind};
use tailpost_store::Mailbox;

use crate::refusals::{self, RefusedDelivery};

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
    pub refusals: Vec<RefusedDelivery>,
}

pub fn sources(mailbox: &Mailbox) -> Vec<SourceRow> {
    let (config, refusals) = (mailbox.config(), refusals::saved(&mailbox.home));
    let row = |(name, source): (&String, &Source)| {
        let url = hook_url(mailbox, name, source);
        let is_ours = |it: &&RefusedDelivery| it.source.as_ref().map_or(url.is_some(), |meant| meant == name);
        let chat = mailbox.read(|db| db.chat_of(name, source)).ok().flatten();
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

pub fn hook_url(mailbox: &Mailbox, name: &str, source: &Source) -> Option<String> {
    (source.kind != SourceKind::Telegram)
        .then(|| format!("http://{}/hooks/{name}", mailbox.config().ingest_listen))
}

pub const LARGEST_BODY: usize = 25 << 20;
