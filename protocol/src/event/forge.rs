//! The payloads of GitHub, Gitea and Forgejo, as events.

use serde_json::Value;
use tailpost_config::routing::renamed_kind;

use super::{Event, found, post_pointer, text, texts, writers};

/// What a person would read of an event.
#[derive(Default)]
pub(super) struct Words {
    pub title: String,
    pub text: String,
    pub url: String,
}

pub(super) fn event(name: &str, payload: &Value) -> Event {
    let is_pull = payload["is_pull"] == true || !payload["issue"]["pull_request"].is_null();
    let kind =
        if name == "issue_comment" && is_pull { "pr_comment" } else { renamed_kind(name).unwrap_or(name) };
    let branch = text(payload, &BRANCHES);
    let mut event = Event {
        kind: kind.into(),
        action: text(payload, &["/action"]),
        author: text(payload, &["/sender/login", "/run/trigger_user/login"]),
        repo: text(payload, &["/repository/full_name", "/run/repository/full_name"]),
        branch: branch.strip_prefix("refs/heads/").unwrap_or(&branch).into(),
        tags: texts(&subject(payload)["labels"], Some("name")),
        ..Event::default()
    };
    if kind == "ci" {
        describe_run(&mut event, name, payload);
    } else {
        event.add("conclusion", found(payload, &CONCLUSIONS).map(verdict));
    }
    let Words { title, text, url } = words(&event, payload);
    event.add("writer", writers::of_text(&event, payload));
    Event { title, text, url, ..event }
}

const BRANCHES: [&str; 4] = ["/pull_request/base/ref", "/workflow_run/head_branch", "/run/prettyref", "/ref"];

/// Where a check, a job, a commit's status or a deployment says how it went.
const CONCLUSIONS: [&str; 6] = [
    "/deployment_status/state",
    "/check_run/conclusion",
    "/check_suite/conclusion",
    "/workflow_job/conclusion",
    "/job/status",
    "/state",
];

fn verdict(conclusion: &str) -> &str {
    match conclusion {
        "failure" | "timed_out" | "startup_failure" | "error" => "failed",
        "success" | "recover" => "succeeded",
        other => other,
    }
}

fn describe_run(event: &mut Event, name: &str, payload: &Value) {
    let run = &payload["workflow_run"];
    // Forgejo calls whatever did not succeed a failure, in the event's name.
    let conclusion = found(payload, &["/run/status"])
        .or(name.strip_prefix("action_run_"))
        .or(name.strip_prefix("workflow_run_"))
        .or(run["conclusion"].as_str().filter(|_| event.action == "completed"));
    if let Some(conclusion) = conclusion {
        event.action = verdict(conclusion).into();
    }
    // A fork's branch may be called master too, so it is never given as a bare name.
    let head = text(run, &["/head_repository/full_name"]);
    let may_be_fork =
        if head.is_empty() { text(run, &["/event"]).starts_with("pull_request") } else { head != event.repo };
    if may_be_fork {
        event.branch = format!("{head}:{}", event.branch);
    }
}

/// What Forgejo's reports of one run's end share. It sends up to three, under different names.
pub(super) fn run_key(event: &Event, payload: &Value) -> Option<String> {
    let run = &payload["run"];
    let has_ended = matches!(&*event.action, "succeeded" | "failed" | "cancelled" | "skipped");
    let id = run["id"].as_i64().filter(|_| event.kind == "ci" && has_ended)?;
    let times = format!("{} {}", text(run, &["/started"]), text(run, &["/stopped"]));
    Some(format!("run {} {id} {} {times}", event.repo, event.action))
}

/// What a comment or a review is on.
fn subject(payload: &Value) -> &Value {
    let subjects = ["issue", "pull_request", "discussion"].map(|key| &payload[key]);
    subjects.into_iter().find(|it| !it.is_null()).unwrap_or(&Value::Null)
}

/// Pointers to the title, the text and the address, for kinds that do not keep them in the usual way.
fn layout(kind: &str) -> [&'static [&'static str]; 3] {
    match kind {
        "ci" | "deployment_review" => [
            &["/workflow_run/display_title", "/workflow_run/name", "/workflow/name", "/run/title"],
            &["/comment", "/workflow_run/head_commit/message"],
            &["/workflow_run/html_url", "/run/html_url"],
        ],
        "check_run" => [&[], &["/check_run/output/summary", "/check_run/output/title"], &[]],
        "check_suite" => [&["/check_suite/app/name"], &["/check_suite/head_commit/message"], &[]],
        "merge_group" => [&[], &["/merge_group/head_commit/message"], &[]],
        "status" => [&["/context"], &["/description"], &["/target_url", "/commit/html_url", "/commit/url"]],
        "deployment" | "deployment_status" => [
            &["/deployment/environment"],
            &["/deployment_status/description", "/deployment/description"],
            &["/deployment_status/log_url", "/deployment_status/target_url", "/workflow_run/html_url"],
        ],
        "push" => [&[], &["/head_commit/message"], &["/compare", "/compare_url"]],
        "gollum" => [&["/pages/0/title"], &["/pages/0/summary"], &["/pages/0/html_url"]],
        "wiki" => [&["/page"], &["/comment"], &[]],
        "fork" => [&["/forkee/full_name"], &[], &["/forkee/html_url"]],
        "package" => [&[], &["/package/package_version/description"], &[]],
        "registry_package" => [&[], &["/registry_package/package_version/description"], &[]],
        "ping" => [&[], &["/zen"], &[]],
        "page_build" => [&[], &["/build/error/message"], &[]],
        "workflow_dispatch" => [&["/workflow"], &[], &[]],
        _ if kind.starts_with("workflow_job_") => [&["/job/name"], &[], &["/job/html_url", "/run/html_url"]],
        _ if kind.ends_with("_alert") => [
            &[
                "/alert/security_advisory/summary",
                "/alert/rule/description",
                "/alert/secret_type_display_name",
                "/alert/secret_type",
                "/alert/affected_package_name",
            ],
            &[
                "/alert/security_advisory/description",
                "/alert/rule/full_description",
                "/alert/external_identifier",
            ],
            &["/alert/html_url", "/alert/external_reference"],
        ],
        _ => [&[], &[], &[]],
    }
}

pub(super) fn words(event: &Event, payload: &Value) -> Words {
    let [titles, bodies, urls] = layout(&event.kind);
    // Most other kinds have an object of their own name.
    let thing = post_pointer(event).and_then(|post| payload.pointer(post)).unwrap_or(&payload[&event.kind]);
    let title = found(payload, titles)
        .or(found(subject(payload), &["/title"]))
        .or(found(thing, &["/title", "/name", "/tag_name", "/summary"]))
        .or(found(payload, &["/head_commit/message"]).and_then(|message| message.lines().next()));
    let parts =
        [texts(&payload["commits"], Some("message")), texts(&payload["thread"]["comments"], Some("body"))];
    let parts: Vec<_> =
        parts.iter().flatten().map(|part| part.trim_end()).filter(|part| !part.is_empty()).collect();
    let text = found(payload, bodies).or(found(thing, &["/body", "/content", "/description", "/note"]));
    let url = found(payload, urls)
        .or(found(thing, &["/html_url"]))
        .or(found(subject(payload), &["/html_url"]))
        .or(found(payload, &["/repository/html_url", "/installation/html_url", "/sender/html_url"]))
        .or(found(thing, &["/references/0/url"]));
    Words {
        title: title.map_or_else(|| headline(event, payload), Into::into),
        text: if parts.is_empty() { text.unwrap_or_default().into() } else { parts.join("\n\n") },
        url: url.unwrap_or_default().into(),
    }
}

/// A title for an event that has none, such as `star created in o/r`.
fn headline(event: &Event, payload: &Value) -> String {
    let names = [
        "/ref",
        "/member/login",
        "/membership/user/login",
        "/blocked_user/login",
        "/team/name",
        "/rule/name",
        "/key/title",
    ];
    let place =
        found(payload, &["/repository/full_name", "/organization/login"]).map(|place| format!("in {place}"));
    let words =
        [&event.kind.replace('_', " "), &event.action, &text(payload, &names), &place.unwrap_or_default()];
    words.map(String::as_str).into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

/// The event's header, where the objects in a payload leave no doubt of it.
pub fn name_by_shape(payload: &Value) -> Option<&'static str> {
    const TELL_NOTHING: [&str; 15] = [
        "repository",
        "sender",
        "organization",
        "enterprise",
        "installation",
        "changes",
        "label",
        "milestone",
        "assignee",
        "requested_reviewer",
        "requested_team",
        "answer",
        "old_answer",
        "head_commit",
        "last_run",
    ];
    let objects = payload.as_object()?.iter().filter(|(_, value)| value.is_object());
    let mut keys: Vec<_> =
        objects.map(|(key, _)| key.as_str()).filter(|key| !TELL_NOTHING.contains(key)).collect();
    keys.sort_unstable();
    Some(match keys[..] {
        ["issue"] => "issues",
        ["pull_request"] => "pull_request",
        ["comment", "issue"] | ["comment", "issue", "pull_request"] => "issue_comment",
        ["comment", "pull_request"] => "pull_request_review_comment",
        ["pull_request", "review"] => "pull_request_review",
        ["discussion"] => "discussion",
        ["comment", "discussion"] => "discussion_comment",
        ["release"] => "release",
        ["pusher"] => "push",
        ["workflow_run"] | ["workflow", "workflow_run"] => "workflow_run",
        ["run"] if payload["run"]["status"].is_string() => "workflow_run",
        _ => return None,
    })
}
