//! Routes and authors that cannot work, and dry runs that must not mislead.

use serde_json::{Value, json};

use super::{open_hub, write};
use crate::assert_has;
use crate::crew::{by, fields, issue, mail};

fn route(id: &str, expr: &str) -> Value {
    json!({"id": id, "expr": expr, "action": {"to": ["@lead"]}})
}

#[test]
fn a_route_with_one_equals_fails_its_events_and_loses_none() {
    let hub = open_hub(|config| {
        config["routes"] =
            json!([{"id": "noise", "expr": r#".kind = "ping""#, "action": "drop"}, route("rest", "true")])
    });
    let event = hub.event("gh", "issues", &issue("octocat", "bug"));
    assert_eq!(fields(&event, "state route reason"), "failed noise it has = where a comparison needs ==");
    assert_has(hub.ok("config check"), "\"noise\" fails every event");
    assert_has(hub.finding("route_assigns").unwrap(), "noise");
    hub.reconfigure(|config| config["routes"][0]["expr"] = r#".kind == "ping""#.into());
    hub.ok(&format!("events replay {}", event["id"]));
    assert_eq!(mail(&hub, 1, "title"), ["bug"]);
}

#[test]
fn a_route_that_takes_everything_or_nothing_is_named() {
    let hub = crate::crew::Hub::start(&tailpost_testkit::World::new(), |_| {});
    assert_eq!(hub.json("config check")["warnings"], json!([]));
    for (expr, words) in [
        ("true", "nothing reaches \"last\""),
        (r#".kind == "issue" or "ci""#, "matches every event"),
        (r#".kind == "review""#, "has the same expr"),
        (r#".kind == "issues""#, "did you mean 'issue'?"),
        (r#".kind == "pull-request" and .action == "opened""#, "did you mean 'pull_request'?"),
        (r#".source == "froge""#, "did you mean 'forge'?"),
        (r#".author == "octocta""#, "did you mean 'octocat'?"),
        (r#".brnach == "master""#, "did you mean 'branch'?"),
    ] {
        hub.reconfigure(|config| {
            config["routes"] = json!([route("first", expr), route("last", r#".kind == "review""#)])
        });
        let warnings = hub.json("config check")["warnings"].take();
        assert_eq!(warnings.as_array().unwrap().len(), 1, "{warnings}");
        assert_has(fields(&warnings[0], "message fix"), words);
    }
}

#[test]
fn authors_are_taken_as_people_type_them_or_refused() {
    let hub = open_hub(|_| {});
    let add = |flags: &str| format!("source add new --secret-env KEY {flags} --replace --apply");
    hub.ok(&add("--type github --author '@ann, bob' --author '“cy[bot]”' --account @ann=@lead"));
    let added = hub.rows("source list").pop().unwrap();
    assert_eq!(
        (&added["authors"], &added["accounts"]),
        (&json!(["ann", "bob", "cy[bot]"]), &json!({"ann": "@lead"}))
    );
    for (flags, words) in [
        ("--type github --author https://github.com/ann", "not a login"),
        ("--type gitea --author ann@example.com", "not a login"),
        ("--type github --author 'ann*'", "not a login"),
        ("--type github --author ''", "not a login"),
        ("--type telegram --chat-id -5 --author @ann", "is a number"),
        ("--type telegram --chat-id -5", "needs authors"),
    ] {
        assert_has(&hub.error(&add(flags), "usage")["message"], words);
    }
}

#[test]
fn an_author_who_matches_nobody_gets_the_nearest_name() {
    let hub =
        open_hub(|config| config["sources"]["forge"]["authors"] = json!(["octocta", "@ann", "quiet-one"]));
    assert_has(&hub.event("forge", "issues", &issue("octocat", "bug"))["reason"], "the nearest is 'octocta'");
    for line in ["config check", "doctor", "agents add other"] {
        let said = hub.run(&format!("--json {line}")).stdout;
        assert_has(&said, "matches nobody known; the nearest is 'octocat'");
        assert_has(&said, r#"write \"ann\""#);
        assert!(!said.contains("quiet-one"), "{said}");
    }
}

#[test]
fn a_dry_run_gives_what_the_real_path_would_or_asks() {
    let hub = open_hub(|config| {
        config["sources"]["ci"] = json!({"type": "generic"});
        let away = json!({"id": "away", "expr": r#".kind == "release""#, "action": {"to": ["gone/lead"]}});
        config["routes"].as_array_mut().unwrap().insert(0, away);
    });
    let commit = json!({"message": "theirs", "author": {"username": "passer-by"}});
    for (name, flag, extra, state) in [
        ("pull_request_review_comment", "", json!({"comment": {"body": "a"}, "pull_request": {}}), "routed"),
        ("discussion_comment", "", json!({"comment": {"body": "b"}, "discussion": {}}), "routed"),
        ("push", "", json!({"pusher": {}, "head_commit": commit}), "routed"),
        ("release", "", json!({"release": {"name": "v1"}}), "failed"),
        ("commit_comment", "--event commit_comment", json!({"comment": {"body": "c"}}), "routed"),
    ] {
        let payload = by("octocat", "created", &extra);
        write(&hub, "event.json", payload.to_string());
        let (dry, real) =
            (hub.json(&format!("route test event.json --source gh {flag}")), hub.event("gh", name, &payload));
        assert_eq!(fields(&dry, "state route reason"), fields(&real, "state route reason"));
        assert_eq!((&dry["event"]["kind"], &dry["state"]), (&real["kind"], &json!(state)));
    }
    assert_has(hub.error("route test event.json --source gh", "usage"), "--event");
    assert_has(hub.error("route test event.json --source ci", "usage"), "needs a key");
    assert_has(hub.error("route test evnet.json", "not_found"), "no such file");
}
