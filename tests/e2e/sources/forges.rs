//! The words of each kind of event, and who wrote them.

use serde_json::{Value, json};
use tailpost_testkit::merged;

use super::{envelope, open_hub};
use crate::assert_has;
use crate::crew::{SECRET, by, fields, mail};

fn post(login: &str, key: &str, words: &str) -> Value {
    json!({"title": words, "body": words, "html_url": "https://forge.example/1", key: {"login": login}})
}

/// Each event that is about one post, with `login` as its writer.
fn posts(login: &str) -> Vec<(&'static str, &'static str, Value)> {
    let (said, own) = (post(login, "user", "words"), post("octocat", "user", "words"));
    let milestone = json!({"description": "words", "body": null});
    vec![
        ("discussion", "labeled", json!({"discussion": said})),
        ("discussion", "answered", json!({"discussion": own, "answer": said})),
        ("discussion_comment", "edited", json!({"discussion": own, "comment": said})),
        ("commit_comment", "created", json!({"comment": said})),
        (
            "pull_request_review_thread",
            "resolved",
            json!({"pull_request": own, "thread": {"comments": [said]}}),
        ),
        ("release", "published", json!({"release": post(login, "author", "words")})),
        ("milestone", "closed", json!({"milestone": merged(post(login, "creator", "words"), &milestone)})),
        ("repository_advisory", "published", json!({"repository_advisory": post(login, "author", "words")})),
    ]
}

#[test]
fn a_post_of_any_kind_has_its_words_and_its_writer_is_checked() {
    let hub = open_hub(|_| {});
    for (name, action, extra) in posts("review-bot") {
        let event = hub.event("gh", name, &by("octocat", action, &extra));
        let expected = "routed words words https://forge.example/1 review-bot";
        assert_eq!(fields(&event, "state title text url writer"), expected, "{name} {action}");
    }
    for (name, action, extra) in posts("passer-by") {
        let event = hub.event("gh", name, &by("octocat", action, &extra));
        assert_has(fields(&event, "state reason"), "quarantined its text is by 'passer-by'");
    }
    let repository = json!({"repository": {"full_name": "o/r", "html_url": "https://forge.example/o/r"}});
    let star = hub.event("gh", "star", &by("octocat", "created", &repository));
    assert_eq!(fields(&star, "title url"), "star created in o/r https://forge.example/o/r");
    let wiki =
        hub.event("forge", "wiki", &by("octocat", "edited", &json!({"page": "Home", "comment": "tidy"})));
    assert_eq!(fields(&wiki, "title text writer"), "Home tidy octocat");
}

#[test]
fn what_a_stranger_or_nobody_known_wrote_is_left_out_of_the_message_until_it_is_replayed() {
    let hub = open_hub(|_| {});
    let (theirs, own) = (post("passer-by", "user", "LURE"), post("octocat", "user", "mine"));
    let commit = |login: &str, message: &str| json!({"message": message, "author": {"name": message, "username": login}});
    let commits = [commit("passer-by", "LURE"), commit("", "LURE"), commit("octocat", "mine")];
    let signed = json!({"message": "LURE", "verification": {"payload": "LURE"}});
    let rerun = json!({"name": "tests", "display_title": "LURE", "actor": {"login": "passer-by"}, "head_commit": signed});
    for (name, action, extra, text) in [
        ("push", "", json!({"commits": commits, "head_commit": commits[2]}), "mine"),
        ("push", "", json!({"commits": [commits[0]], "head_commit": commits[0]}), ""),
        ("discussion_comment", "created", json!({"discussion": theirs, "comment": own}), "mine"),
        (
            "pull_request_review_thread",
            "resolved",
            json!({"pull_request": theirs, "thread": {"comments": [own, theirs]}}),
            "mine",
        ),
        (
            "issues",
            "edited",
            json!({"issue": {"body": "LURE", "user": null}, "changes": {"body": {"from": "LURE"}}}),
            "",
        ),
        ("discussion", "closed", json!({"discussion": {"title": "LURE"}}), ""),
        ("workflow_run", "completed", json!({"workflow_run": rerun}), ""),
        ("check_suite", "completed", json!({"check_suite": {"head_commit": signed}}), ""),
        (
            "check_run",
            "completed",
            json!({"check_run": {"app": {"slug": "lint"}, "output": {"summary": "LURE"}}}),
            "",
        ),
        (
            "status",
            "",
            json!({"description": "mine", "commit": {"author": {"login": "passer-by"}, "commit": signed}}),
            "mine",
        ),
        ("not_yet_invented", "linked", json!({"links": [{"a/b": theirs}]}), ""),
    ] {
        let event = hub.event("gh", name, &by("octocat", action, &extra));
        let sent = envelope(&hub, &event);
        assert!(!sent.to_string().contains("LURE"), "{name}: {sent}");
        assert_eq!(sent["text"], text, "{name}");
        assert!(sent["ext"]["title"].is_string() && sent["ext"]["origin"]["withheld"].is_array(), "{sent}");
        assert_has(&event["reason"], "is withheld");
        assert_has(envelope(&hub, &hub.json(&format!("events replay {} --again", event["id"]))), "LURE");
    }
    hub.reconfigure(|config| config["sources"]["gh"]["authors"] = json!(["*"]));
    let event = hub.event("gh", "push", &by("octocat", "", &json!({"commits": commits})));
    assert_eq!(envelope(&hub, &event)["text"], "LURE\n\nLURE\n\nmine");
}

#[test]
fn a_forgejo_run_ends_once_and_as_its_status_says() {
    let hub = open_hub(|config| config["sources"]["jo"] = json!({"type": "forgejo", "authors": ["octocat"]}));
    for (name, id, status, stopped, expected) in [
        ("action_run_failure", 1, "cancelled", "10:00", Some("cancelled")),
        ("action_run_failure", 2, "skipped", "10:00", Some("skipped")),
        ("workflow_run_running", 3, "running", "", Some("running")),
        ("workflow_run_failure", 3, "failure", "10:00", Some("failed")),
        ("action_run_failure", 3, "failure", "10:00", None),
        ("workflow_run_failure", 3, "failure", "10:05", Some("failed")),
        ("action_run_success", 3, "success", "10:09", Some("succeeded")),
        ("action_run_recover", 3, "success", "10:09", None),
        ("workflow_run_success", 3, "success", "10:09", None),
    ] {
        let run =
            json!({"id": id, "status": status, "stopped": stopped, "trigger_user": {"login": "octocat"}});
        let body = json!({"action": name, "run": run}).to_string();
        let reply = hub.try_send(&hub.signed("jo", name, SECRET, body.as_bytes())).unwrap().json();
        let event = (reply["duplicate"] == false).then(|| hub.settled(&fields(&reply, "id")));
        let told = event.map(|event| fields(&event, "state kind action"));
        assert_eq!(told, expected.map(|action| format!("routed ci {action}")), "{name} {status}");
    }
}

#[test]
fn an_agent_is_told_that_its_own_push_has_failed_but_not_that_it_passed() {
    let hub = open_hub(|_| {});
    for conclusion in ["success", "failure"] {
        for name in ["workflow_run", "check_run"] {
            let run = json!({name: {"name": conclusion, "conclusion": conclusion}});
            hub.event("gh", name, &by("lead-bot", "completed", &run));
        }
    }
    assert_eq!(mail(&hub, 2, "agent kind title"), ["lead ci failure", "lead check_run failure"]);
}
