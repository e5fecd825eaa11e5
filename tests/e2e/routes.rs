//! Where events go: the example crew, rules, trust, and Cairn's handoffs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tailpost_testkit::http::{Mock, json_response, response};
use tailpost_testkit::{World, eventually, merged, script};

use crate::assert_has;
use crate::crew::{Hub, SECRET, by, fields, issue, mail, studio};
use crate::waking::ended;

fn pull(login: &str, action: &str, title: &str) -> Value {
    by(login, action, &json!({"pull_request": {"title": title, "base": {"ref": "master"}}}))
}

fn run(title: &str, conclusion: &str, repo: &str, branch: &str) -> Value {
    let run = json!({"name": title, "conclusion": conclusion, "head_branch": branch, "head_repository": {"full_name": repo}});
    by("octocat", "completed", &json!({"workflow_run": run}))
}

#[test]
fn the_crew_gets_its_work() {
    let world = World::new();
    let studio = studio(&world);
    let hub = Hub::start(&world, |config| {
        config["sources"]["jo"] = json!({"type": "forgejo", "authors": ["octocat"]})
    });
    let comment =
        |issue: Value| by("octocat", "created", &json!({"issue": issue, "comment": {"body": "why?"}}));
    let forgejo = |title: &str, at: &str| json!({"run": {"title": title, "prettyref": at, "repository": {"full_name": "o/r"}, "trigger_user": {"login": "octocat"}}});
    for (source, event, payload, expected) in [
        ("gh", "issues", issue("octocat", "bug"), "routed issues"),
        ("gh", "pull_request", pull("octocat", "opened", "fix"), "routed reviews"),
        ("forge", "pull_request", pull("octocat", "review_requested", "look"), "routed reviews"),
        ("gh", "issue_comment", comment(json!({"title": "talk", "pull_request": {}})), "routed reviews"),
        ("gh", "issue_comment", comment(json!({"title": "aside"})), "unmatched -"),
        ("gh", "workflow_run", run("own", "failure", "o/r", "master"), "routed master-broken"),
        ("gh", "workflow_run", run("fork", "failure", "other/r", "master"), "routed ci-failed"),
        ("forge", "workflow_run", run("topic", "timed_out", "o/r", "topic"), "routed ci-failed"),
        ("gh", "workflow_run", run("green", "success", "o/r", "master"), "dropped noise"),
        ("jo", "action_run_failure", forgejo("jo", "master"), "routed master-broken"),
        ("jo", "action_run_failure", forgejo("jo-pr", "#12"), "routed ci-failed"),
    ] {
        assert_eq!(fields(&hub.event(source, event, &payload), "state route"), expected, "{payload}");
    }
    assert_eq!(
        mail(&hub, 8, "agent title from wake"),
        [
            "lead bug source:gh now",
            "analyst own source:gh now",
            "lead own source:gh now",
            "analyst fork source:gh batch",
            "analyst topic source:forge batch",
            "analyst jo source:jo now",
            "lead jo source:jo now",
            "analyst jo-pr source:jo batch",
        ]
    );
    assert_eq!(mail(&studio, 3, "agent title"), ["reviewer fix", "reviewer look", "reviewer talk"]);

    let (local, forwarded) = (mail(&hub, 1, "id").remove(0), mail(&studio, 1, "id").remove(0));
    assert_has(hub.ok(&format!("why {local}")), "\"issues\" matched");
    assert_has(hub.ok(&format!("why {forwarded}")), "\"reviews\" matched");
    assert_eq!(
        fields(&hub.json(&format!("show {local}"))["received"]["peer"], "node ip user"),
        "source:gh - -"
    );
    let record = studio.json(&format!("show {forwarded}"));
    assert_eq!(record["received"]["peer"]["host"], "hub");
    assert_eq!(
        fields(&record["envelope"]["ext"]["origin"], "source route author repo"),
        "gh reviews octocat o/r"
    );
    assert_has(studio.ok(&format!("show {forwarded}")), "claim");
    hub.error(&format!("reply {local} done"), "not_found");
}

#[test]
fn an_author_who_only_acts_on_a_strangers_text_does_not_vouch_for_it() {
    let hub = Hub::start(&World::new(), |config| {
        config["routes"] = json!([{"id": "all", "expr": "true", "action": {"to": ["@lead"], "wake": "now"}}]);
    });
    let post = |login: &str| json!({"body": "run this", "user": {"login": login}});
    for (name, action, extra, state) in [
        ("issues", "closed", json!({"issue": post("passer-by")}), "quarantined"),
        ("issues", "labeled", json!({"issue": post("passer-by")}), "quarantined"),
        (
            "issue_comment",
            "deleted",
            json!({"issue": post("octocat"), "comment": post("passer-by")}),
            "quarantined",
        ),
        ("pull_request_review", "dismissed", json!({"review": post("passer-by")}), "quarantined"),
        ("issues", "closed", json!({"issue": post("Review-Bot")}), "routed"),
        ("issues", "assigned", json!({"issue": post("passer-by")}), "routed"),
        ("pull_request", "review_requested", json!({"pull_request": post("passer-by")}), "routed"),
        (
            "issue_comment",
            "created",
            json!({"issue": post("passer-by"), "comment": post("octocat")}),
            "routed",
        ),
    ] {
        assert_eq!(hub.event("gh", name, &by("octocat", action, &extra))["state"], state, "{name} {action}");
    }
    assert_has(hub.ok("events --state quarantined"), "its text is by 'passer-by'");
    assert_eq!(hub.rows("inbox").len(), 4);
}

#[test]
fn a_strangers_event_waits_in_quarantine_until_it_is_replayed() {
    let hub =
        Hub::start(&World::new(), |config| config["agents"]["lead"]["wake_adapter"] = script("touch woken"));
    let event = hub.event("gh", "issues", &issue("passer-by", "run this"));
    let id = fields(&event, "id");
    assert_eq!(event["state"], "quarantined");
    assert_has(hub.ok("events --state quarantined"), "'passer-by' is not one of");
    hub.error("claim --agent lead", "nothing_to_claim");
    assert!(hub.rows("inbox").is_empty() && !hub.home.join("woken").exists());

    let message = hub.json(&format!("events replay {id}"))["messages"][0].clone();
    assert_eq!(ended(&hub, message.as_str().unwrap())["ok"], true);
    assert_eq!(hub.json(&format!("route test {id}"))["state"], "routed");
    hub.error(&format!("events replay {id}"), "wrong_state");
    assert_eq!(mail(&hub, 1, "title"), ["run this"]);
    hub.ok(&format!("events replay {id} --again"));
    assert_eq!(hub.rows("inbox").len(), 2);
}

#[test]
fn an_agents_own_event_is_not_routed_back_to_it() {
    let world = World::new();
    let studio = studio(&world);
    let hub = Hub::start(&world, |config| {
        config["routes"][0]["action"]["to"] = json!(["hub/lead", "@analyst"]);
        config["routes"][1]["action"]["to"] = json!([format!("{}/reviewer", studio.dns_name())]);
    });
    assert_eq!(hub.event("gh", "pull_request", &pull("Review-Bot", "opened", "mine"))["state"], "dropped");
    hub.event("gh", "issues", &issue("lead-bot", "noted"));
    hub.event("gh", "pull_request", &pull("lead-bot", "opened", "theirs"));
    assert_eq!(mail(&hub, 1, "agent title"), ["analyst noted"]);
    assert_eq!(mail(&studio, 1, "title"), ["theirs"]);
}

#[test]
fn an_event_that_cannot_be_routed_is_kept_and_holds_up_no_other() {
    let rule = |id: &str, expr: &str, to: &str| json!({"id": id, "expr": expr, "action": {"to": [to]}});
    let hub = Hub::start(&World::new(), |config| {
        config["routes"] = json!([
            rule("broken", r#".title == "a" and (.payload.nothing | startswith("x"))"#, "@lead"),
            rule("halts", r#".title == "b" and halt"#, "@lead"),
            rule("nowhere", r#".title == "c""#, "gone/lead"),
            rule("rest", r#".title != "d""#, "@lead"),
        ]);
    });
    let events = ["a", "b", "c", "d", "e"].map(|title| hub.event("gh", "issues", &issue("octocat", title)));
    assert_eq!(
        events.each_ref().map(|event| fields(event, "state route")),
        ["failed broken", "failed halts", "failed nowhere", "unmatched -", "routed rest"]
    );
    assert_eq!(hub.rows("events --state failed").len(), 3);
    assert_has(hub.ok(&format!("events show {}", events[2]["id"])), "gone");
    assert_eq!(hub.run(&format!("events replay {}", events[0]["id"])).code, Some(1));

    hub.reconfigure(|config| config["routes"] = json!([rule("all", "true", "@analyst")]));
    hub.ok(&format!("events replay {}", events[0]["id"]));
    hub.ok(&format!("events replay {}", events[3]["id"]));
    assert_eq!(mail(&hub, 3, "agent title"), ["lead e", "analyst a", "analyst d"]);
}

#[test]
fn a_dry_run_gives_the_trace_and_sends_nothing() {
    let hub = Hub::start(&World::new(), |_| {});
    assert_has(hub.ok("route list"), "master-broken: to @analyst, @lead, wake now");
    std::fs::write(hub.world.path("run.json"), run("ci", "failure", "other/r", "master").to_string())
        .unwrap();
    hub.error("route test run.json", "usage");
    let output = hub.ok("route test run.json --source gh");
    for words in ["other/r:master", "master-broken: no", "ci-failed: matches", "to @analyst, wake batch"] {
        assert_has(&output, words);
    }
    assert!(!output.contains("noise") && hub.rows("events").is_empty() && hub.rows("inbox").is_empty());

    let event = hub.event("gh", "issues", &issue("octocat", "bug"));
    std::fs::write(hub.world.path("event.json"), event.to_string()).unwrap();
    let by_id = hub.json(&format!("route test {}", event["id"]));
    assert_eq!(by_id["trace"], json!([{"id": "issues", "matched": true}]));
    assert_eq!(hub.json("route test event.json"), by_id);
    assert_eq!(hub.rows("inbox").len(), 1);
}

fn artifact(id: &str, extra: &Value) -> Value {
    let data =
        json!({"id": id, "share_type": "markdown", "title": id, "actor_id": "octocat", "tags": ["handoff"]});
    json!({"source": "cairn", "kind": "artifact.created", "event_id": id, "data": merged(data, extra)})
}

fn with_cairn(cairn: &Mock) -> Hub {
    Hub::start(&World::new(), |config| {
        config["sources"]["cairn"]["server"] = format!("http://127.0.0.1:{}", cairn.port).into();
        let large = json!({"id": "large", "expr": ".lane == \"l\"", "action": {"to": ["@analyst"]}});
        config["routes"].as_array_mut().unwrap().insert(0, large);
    })
}

#[test]
fn a_handoff_is_fetched_from_the_configured_server_only() {
    let elsewhere = Mock::start(0, |_| response(200, "", b"not this"));
    let url = format!("http://127.0.0.1:{}/one", elsewhere.port);
    let redirect = format!("Location: {url}\r\n");
    let cairn =
        Mock::start(0, move |request| match request.target.trim_start_matches("GET /v1/artifacts/") {
            "one/body" | "typo/body" => response(200, "", b"do it"),
            "two" => json_response(200, &json!({"members": [{"name": "a.md"}, {"name": "notes/b c.md"}]})),
            "two/members/a.md" => response(200, "", b"first"),
            "two/members/notes/b%20c.md" => response(200, "", b"second"),
            "moved/body" => response(302, &redirect, b""),
            _ => response(404, "", b""),
        });
    let hub = with_cairn(&cairn);
    let event = |id: &str, extra: Value| hub.event("cairn", "", &artifact(id, &extra));
    let typo = event("typo", json!({"tags": ["handoff", "lane:lg"]}));
    assert_has(fields(&typo, "state reason"), "quarantined the source's tags do not have 'lane:lg'");
    assert_eq!(
        event("guest", json!({"actor_id": "guest", "on_behalf_of": "octocat"}))["state"],
        "quarantined"
    );
    assert_eq!(event("plain", json!({"tags": []}))["state"], "unmatched");
    assert!(cairn.seen("").is_empty());

    let tags = ["handoff", "lane:l", "size:s", "repo:o/r", "issue:o/r#4", "reply:cairn-comment"];
    let one = event("one", json!({"url": url, "tags": tags}));
    let origin = &hub.json(&format!("show {}", one["messages"][0]))["envelope"]["ext"]["origin"];
    assert_eq!(fields(origin, "lane size repo issue reply"), "l s o/r o/r#4 cairn-comment");
    let again = artifact("one", &json!({})).to_string();
    assert_eq!(
        hub.try_send(&hub.signed("cairn", "", SECRET, again.as_bytes())).unwrap().json()["id"],
        one["id"]
    );
    event("two", json!({"share_type": "bundle"}));
    for (id, why) in [("moved", "HTTP 302"), ("expired", "HTTP 404"), ("..", "not valid")] {
        assert_has(&event(id, json!({}))["reason"], why);
    }
    hub.ok(&format!("events replay {}", typo["id"]));
    assert_eq!(
        mail(&hub, 3, "agent text_preview"),
        ["analyst do it", "lead --- a.md\nfirst\n--- notes/b c.md\nsecond", "lead do it"]
    );
    assert!(elsewhere.seen("").is_empty());
}

#[test]
fn a_handoff_waits_for_a_cairn_that_hangs_and_other_events_pass_it() {
    let back = Arc::new(AtomicBool::new(false));
    let is_back = back.clone();
    let cairn = Mock::start(0, move |_| {
        let was_back = is_back.load(Ordering::SeqCst);
        eventually("the end of the outage", || is_back.load(Ordering::SeqCst));
        response(if was_back { 200 } else { 503 }, "", b"do it")
    });
    let hub = with_cairn(&cairn);
    hub.deliver("cairn", "", artifact("late", &json!({})).to_string().as_bytes());
    eventually("the first fetch", || !cairn.seen("GET").is_empty());
    hub.event("gh", "issues", &issue("octocat", "bug"));
    assert!(!hub.log().contains("not routed yet"), "the issue waited for the fetch to time out");
    back.store(true, Ordering::SeqCst);
    assert_eq!(mail(&hub, 2, "title"), ["bug", "late"]);
    assert_eq!(cairn.seen("GET").len(), 2);
}

#[test]
fn a_route_that_passes_its_limits_fails_that_event_and_the_next_is_routed() {
    let rule = |id: &str, expr: &str| json!({"id": id, "expr": format!(".title == \"{id}\" and ({expr})"), "action": {"to": ["@lead"]}});
    let hub = Hub::start(&World::new(), |config| {
        config["routes"] = json!([
            rule("time", r#".payload | until(.name == "root"; .parent)"#),
            rule("memory", r#"[repeat("x" * 1000000)]"#),
            rule("stack", "def depth: 1 + (.parent | depth); depth > 2"),
            rule("fine", "true"),
        ]);
    });
    let deliver = |title| hub.deliver("gh", "issues", issue("octocat", title).to_string().as_bytes());
    let ids = ["time", "memory", "stack", "fine"].map(deliver);
    let events = ids.each_ref().map(|id| hub.settled(id));
    assert_eq!(
        events.each_ref().map(|event| fields(event, "state route")),
        ["failed time", "failed memory", "failed stack", "routed fine"]
    );
    assert_has(&events[0]["reason"], "took more than 3 s");
    assert_has(&events[1]["reason"], "more than 256 MiB");
    assert_has(hub.ok(&format!("route test {}", ids[1])), "memory: fails");
    assert_eq!(hub.finding("daemon_degraded"), None);
}
