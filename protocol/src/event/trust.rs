//! Whose words reach an agent: an event is quarantined, or passes without what strangers wrote in it.

use std::collections::BTreeSet;

use serde_json::Value;
use tailpost_config::{Source, SourceKind, text};

use super::writers::{self, Passage};
use super::{Event, forge};
use crate::Result;
use crate::error::unreadable_json;

const OTHER_WRITERS: &str = "other_writers";
/// How many of those whose text is withheld are named.
const MOST_NAMED: usize = 10;

impl Event {
    /// Why it must wait for a person, if it must.
    pub fn doubt(&self, source: &Source) -> Option<String> {
        let nearest = |login: &str| {
            let near = text::nearest(login, source.authors.iter().map(String::as_str));
            near.map_or_default(|near| format!(" (the nearest is '{near}')"))
        };
        let author = &self.author;
        if !source.trusts(author) {
            return Some(format!(
                "its author '{author}' is not one of the source's authors{}",
                nearest(author)
            ));
        }
        // Without its post such an event says nothing. A push or a run is news whoever worded it.
        let is_about_a_post = super::post_pointer(self).is_some() && !self.is_handed_over();
        if let Some(writer) = self.writer().filter(|writer| is_about_a_post && !source.trusts(writer)) {
            let near = nearest(writer);
            return Some(format!("its text is by '{writer}', who is not one of the source's authors{near}"));
        }
        let prefix = |tag: &str| tag.split_once(':').map(|(prefix, _)| prefix.to_owned());
        let is_governed = |tag: &&String| {
            prefix(tag).is_some() && source.tags.iter().any(|known| prefix(known) == prefix(tag))
        };
        self.tags
            .iter()
            .filter(is_governed)
            .find(|tag| !source.tags.contains(tag))
            .map(|tag| format!("the source's tags do not have '{tag}'"))
    }

    /// Those with text in it that the source does not trust.
    pub fn strangers(&self, source: &Source) -> Vec<String> {
        let others = self.facts.get(OTHER_WRITERS).and_then(Value::as_array).into_iter().flatten();
        let strangers = others.map(Value::as_str).filter(|writer| !source.trusts(writer.unwrap_or_default()));
        let name = |writer: Option<&str>| text::prefix(writer.unwrap_or("an unknown writer"), 100).to_owned();
        strangers.take(MOST_NAMED).map(name).collect()
    }

    /// The event and its payload, with all that [`Self::strangers`] wrote left empty.
    pub fn screened(mut self, source: &Source, payload: &str) -> Result<(Self, String)> {
        let mut payload: Value = serde_json::from_str(payload).map_err(unreadable_json)?;
        for Passage { pointer, writer } in self.passages(source.kind, &payload) {
            if !source.trusts(&writer.unwrap_or_default())
                && let Some(text) = payload.pointer_mut(&pointer)
            {
                *text = "".into();
            }
        }
        if source.kind == SourceKind::Cairn {
            self.title.clear();
        } else {
            let words = forge::words(&self, &payload);
            (self.title, self.text) = (words.title, words.text);
        }
        self.add("withheld", Some(self.strangers(source)));
        Ok((self, payload.to_string()))
    }

    /// So that routing need not read the payload again, unless there is something to withhold.
    pub(super) fn note_other_writers(&mut self, kind: SourceKind, payload: &Value) {
        let others: BTreeSet<_> = self.passages(kind, payload).into_iter().map(|it| it.writer).collect();
        self.add(OTHER_WRITERS, (!others.is_empty()).then(|| others.into_iter().collect::<Value>()));
    }

    fn passages(&self, kind: SourceKind, payload: &Value) -> Vec<Passage> {
        match kind {
            SourceKind::Github | SourceKind::Gitea | SourceKind::Forgejo => writers::passages(self, payload),
            // Anyone may react to an artifact, and Cairn does not say whose it is.
            SourceKind::Cairn if self.kind == "reaction" && !self.title.is_empty() => {
                vec![Passage { pointer: "/data/title".into(), writer: None }]
            }
            _ => Vec::new(),
        }
    }
}
