//! Each provider's payload as one kind of event, so that one rule serves them all.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tailpost_config::{Source, SourceKind};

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
fn text(payload: &Value, pointers: &[&str]) -> String {
    pointers
        .iter()
        .find_map(|pointer| payload.pointer(pointer)?.as_str().filter(|text| !text.is_empty()))
        .unwrap_or_default()
        .into()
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
        let event = match kind {
            SourceKind::Github | SourceKind::Gitea | SourceKind::Forgejo => forge(name, payload),
            SourceKind::Cairn => cairn(payload),
            SourceKind::Telegram => telegram(&payload["message"]),
            SourceKind::Generic => generic(payload),
        };
        Self { source: source.into(), ..event }
    }

    /// The JSON that rules see.
    pub fn with_payload(&self, payload: &str) -> String {
        let object = serde_json::to_string(self).expect("an event has only string keys");
        format!("{},\"payload\":{payload}}}", &object[..object.len() - 1])
    }

    /// Why it must wait for a person, if it must.
    pub fn doubt(&self, source: &Source) -> Option<String> {
        let is_author =
            |who: &str| source.authors.iter().any(|login| login == "*" || login.eq_ignore_ascii_case(who));
        if source.has_authors() && !is_author(&self.author) {
            return Some(format!("its author '{}' is not one of the source's authors", self.author));
        }
        // Closing a stranger's issue does not vouch for its text. Asking someone to take it on does.
        let is_handed_over = matches!(&*self.action, "assigned" | "review_requested");
        if let Some(writer) = self.facts.get("writer").and_then(Value::as_str)
            && !is_handed_over
            && !is_author(writer)
        {
            return Some(format!("its text is by '{writer}', who is not one of the source's authors"));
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

fn forge(name: &str, payload: &Value) -> Event {
    let is_pull = payload["is_pull"] == true || !payload["issue"]["pull_request"].is_null();
    let kind = match name {
        "issues" => "issue",
        "issue_comment" if is_pull => "pr_comment",
        "pull_request_review_comment" => "pr_comment",
        "pull_request_review"
        | "pull_request_approved"
        | "pull_request_rejected"
        | "pull_request_comment" => "review",
        "workflow_run" => "ci",
        _ if name.starts_with("action_run_") => "ci",
        other => other,
    };
    let (run, mut action) = (&payload["workflow_run"], text(payload, &["/action"]));
    let mut branch =
        text(payload, &["/pull_request/base/ref", "/workflow_run/head_branch", "/run/prettyref", "/ref"]);
    let repo = text(payload, &["/repository/full_name", "/run/repository/full_name"]);
    if kind == "ci" {
        action = match name
            .strip_prefix("action_run_")
            .or(run["conclusion"].as_str().filter(|_| action == "completed"))
        {
            Some("failure" | "timed_out" | "startup_failure") => "failed".into(),
            Some("success" | "recover") => "succeeded".into(),
            Some(other) => other.into(),
            None => action,
        };
        // A fork's branch may be called master too, so it is never given as a bare name.
        let head = text(run, &["/head_repository/full_name"]);
        let may_be_fork =
            if head.is_empty() { text(run, &["/event"]).starts_with("pull_request") } else { head != repo };
        if may_be_fork {
            branch = format!("{head}:{branch}");
        }
    }
    let subject = if payload["issue"].is_null() { &payload["pull_request"] } else { &payload["issue"] };
    let post = match kind {
        "issue" | "pull_request" => subject,
        _ if payload["comment"].is_null() => &payload["review"],
        _ => &payload["comment"],
    };
    let (author, writer) =
        (text(payload, &["/sender/login", "/run/trigger_user/login"]), text(post, &["/user/login"]));
    let other_writer = (!writer.is_empty() && writer != author).then(|| ("writer".into(), writer.into()));
    Event {
        kind: kind.into(),
        action,
        author,
        repo,
        branch: branch.strip_prefix("refs/heads/").unwrap_or(&branch).into(),
        title: text(
            payload,
            &[
                "/issue/title",
                "/pull_request/title",
                "/workflow_run/display_title",
                "/workflow_run/name",
                "/run/title",
            ],
        ),
        text: text(post, &["/body", "/content"]),
        url: text(
            payload,
            &[
                "/comment/html_url",
                "/review/html_url",
                "/issue/html_url",
                "/pull_request/html_url",
                "/workflow_run/html_url",
                "/run/html_url",
            ],
        ),
        tags: texts(&subject["labels"], Some("name")),
        facts: other_writer.into_iter().collect(),
        ..Event::default()
    }
}

fn cairn(payload: &Value) -> Event {
    let (tags, happening) = (texts(&payload["data"]["tags"], None), text(payload, &["/kind"]));
    let tagged = |key: &str| tags.iter().find_map(|tag| tag.strip_prefix(key)?.strip_prefix(':'));
    let (subject, action) = happening.split_once('.').unwrap_or((&happening, ""));
    let is_handoff = happening == "artifact.created" && tags.iter().any(|tag| tag == "handoff");
    Event {
        kind: if is_handoff { "handoff" } else { subject }.into(),
        action: action.into(),
        author: text(payload, &["/data/actor_id"]),
        repo: tagged("repo").unwrap_or_default().into(),
        title: text(payload, &["/data/title"]),
        url: text(payload, &["/data/url"]),
        facts: ["issue", "lane", "size", "reply"]
            .into_iter()
            .filter_map(|key| Some((key.into(), tagged(key)?.into())))
            .collect(),
        tags,
        ..Event::default()
    }
}

fn telegram(message: &Value) -> Event {
    let entities =
        ["entities", "caption_entities"].into_iter().filter_map(|key| message[key].as_array()).flatten();
    let is_command =
        entities.into_iter().any(|entity| entity["type"] == "bot_command" && entity["offset"] == 0);
    let media = [
        "photo",
        "voice",
        "audio",
        "video",
        "video_note",
        "document",
        "sticker",
        "location",
        "contact",
        "poll",
    ];
    let mut said = text(message, &["/text", "/caption"]);
    if let Some(what) = media.iter().find(|key| said.is_empty() && !message[key].is_null()) {
        said = format!("({what}, with no text)");
    }
    Event {
        // What is left is Telegram's own, such as a member joining, and must not pass for the owner's word.
        kind: if said.is_empty() { "chat_service" } else { "chat" }.into(),
        action: if is_command { "command" } else { "message" }.into(),
        author: message["from"]["id"].as_i64().map(|id| id.to_string()).unwrap_or_default(),
        text: said,
        facts: [
            ("message_id".into(), message["message_id"].clone()),
            ("is_command".into(), is_command.into()),
        ]
        .into_iter()
        .collect(),
        ..Event::default()
    }
}
