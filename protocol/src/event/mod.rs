//! Each provider's payload as one kind of event, so that one rule serves them all.

pub mod chat;
mod delivered;
mod forge;
mod trust;
mod writers;

pub use delivered::{Delivered, form_payload};
pub use forge::name_by_shape;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tailpost_config::SourceKind;

/// What routes are matched against, together with the provider's own `payload`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub source: String,
    pub kind: String,
    pub action: String,
    pub author: String,
    pub repo: String,
    pub branch: String,
    pub title: String,
    pub text: String,
    pub url: String,
    pub tags: Vec<String>,
    /// What only some kinds have, such as a handoff's `lane`.
    #[serde(flatten)]
    pub facts: Map<String, Value>,
}

/// The first of these JSON pointers that holds text. Anything may be absent or null.
pub fn found<'a>(payload: &'a Value, pointers: &[&str]) -> Option<&'a str> {
    pointers.iter().find_map(|pointer| payload.pointer(pointer)?.as_str().filter(|text| !text.is_empty()))
}

pub fn text(payload: &Value, pointers: &[&str]) -> String {
    found(payload, pointers).unwrap_or_default().into()
}

fn texts(list: &Value, key: Option<&str>) -> Vec<String> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(|item| key.map_or(item, |key| &item[key]).as_str())
        .map(Into::into)
        .collect()
}

impl Event {
    /// `name` is a forge's event header.
    pub fn of(source: &str, kind: SourceKind, name: &str, payload: &Value) -> Self {
        let mut event = match kind {
            SourceKind::Github | SourceKind::Gitea | SourceKind::Forgejo => forge::event(name, payload),
            SourceKind::Cairn => cairn(payload),
            SourceKind::Telegram => chat::event(&payload["message"]),
            SourceKind::Generic => generic(payload),
        };
        event.source = source.into();
        event.note_other_writers(kind, payload);
        event
    }

    /// The JSON that rules see.
    pub fn with_payload(&self, payload: &str) -> String {
        let object = serde_json::to_string(self).expect("an event has only string keys");
        format!("{},\"payload\":{payload}}}", &object[..object.len() - 1])
    }

    /// Who wrote its text, if that is known.
    pub fn writer(&self) -> Option<&str> {
        self.facts.get("writer")?.as_str()
    }

    /// Whether it tells of a run, a check or a deployment that has failed.
    pub fn is_failure(&self) -> bool {
        (self.kind == "ci" && self.action == "failed")
            || self.facts.get("conclusion").is_some_and(|conclusion| conclusion == "failed")
    }

    fn add(&mut self, fact: &str, value: Option<impl Into<Value>>) {
        self.facts.extend(value.map(|value| (fact.into(), value.into())));
    }
}

fn generic(body: &Value) -> Event {
    let is_extra =
        |(key, _): &(&String, &Value)| !["key", "title", "text", "tags", "payload"].contains(&key.as_str());
    let extra = body.as_object().into_iter().flatten().filter(is_extra);
    let extra: Map<_, _> = extra.map(|(key, value)| (key.clone(), value.clone())).collect();
    Event {
        kind: "generic".into(),
        title: text(body, &["/title"]),
        text: text(body, &["/text"]),
        tags: texts(&body["tags"], None),
        facts: (!extra.is_empty()).then(|| ("extra".into(), extra.into())).into_iter().collect(),
        ..Event::default()
    }
}

fn cairn(payload: &Value) -> Event {
    let data = &payload["data"];
    let (tags, happening) = (texts(&data["tags"], None), text(payload, &["/kind"]));
    let tagged = |key: &str| tags.iter().find_map(|tag| tag.strip_prefix(key)?.strip_prefix(':'));
    let (subject, action) = happening.split_once('.').unwrap_or((&happening, ""));
    let is_handoff = happening == "artifact.created" && tags.iter().any(|tag| tag == "handoff");
    let mut event = Event {
        kind: if is_handoff { "handoff" } else { subject }.into(),
        action: action.into(),
        author: text(data, &["/actor_id"]),
        repo: tagged("repo").unwrap_or_default().into(),
        title: text(data, &["/title"]),
        text: text(data, &["/comment/body", "/reaction/emoji", "/run/status"]),
        url: text(data, &["/url"]),
        tags: tags.clone(),
        ..Event::default()
    };
    if data["comment"]["body_truncated"] == true {
        event.text.push_str("\n(Cairn has cut this short. The link has the rest.)");
    }
    event.add("writer", found(data, &["/actor_id"]));
    for key in ["issue", "lane", "size", "reply"] {
        event.add(key, tagged(key));
    }
    event
}

/// Where an event has something that one person has written and signed.
fn post_pointer(event: &Event) -> Option<&'static str> {
    Some(match (&*event.kind, &*event.action) {
        ("issue", _) => "/issue",
        ("pull_request", _) => "/pull_request",
        ("issue_comment" | "pr_comment" | "commit_comment" | "discussion_comment", _) => "/comment",
        ("review", _) => "/review",
        ("pull_request_review_thread", _) => "/thread/comments/0",
        ("discussion", "answered") => "/answer",
        ("discussion", "unanswered") => "/old_answer",
        ("discussion", _) => "/discussion",
        ("sub_issues", _) => "/sub_issue",
        ("issue_dependencies", _) => "/blocked_issue",
        ("release", _) => "/release",
        ("milestone", _) => "/milestone",
        ("project", _) => "/project",
        ("project_card", _) => "/project_card",
        ("projects_v2", _) => "/projects_v2",
        ("projects_v2_status_update", _) => "/projects_v2_status_update",
        ("repository_advisory", _) => "/repository_advisory",
        _ => return None,
    })
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum EventState {
    /// Stored, and not yet routed.
    New,
    Routed,
    /// A rule dropped it, or it was its only recipient's own.
    Dropped,
    Unmatched,
    /// Its rule failed, or it could not be sent where the rule said.
    Failed,
    /// Its author or a tag is not known. Nothing is made of it until it is replayed.
    Quarantined,
}
