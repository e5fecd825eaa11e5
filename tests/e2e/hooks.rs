//! The webhook listener: who gets in, and that what was answered is kept.

use std::collections::HashSet;
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tailpost_tailnet::sim::free_port;
use tailpost_testkit::http::{Mock, Wire, json_response, request_bytes, response};
use tailpost_testkit::{World, eventually};

use crate::assert_has;
use crate::crew::{Hub, SECRET, await_port, by, fields, issue, mail, sample, signature, studio};
use crate::waking::write_secret;

#[test]
fn a_source_is_added_with_a_secret_and_the_listener_runs_only_while_it_is_there() {
    let port = free_port().unwrap();
    let hub = World::new().daemon("hub", &json!({"ingest_listen": format!("127.0.0.1:{port}")}));
    let connect = || TcpStream::connect(("127.0.0.1", port));
    for (flags, fault) in [("generic", "unauthenticated"), ("github --secret-env KEY", "needs authors")] {
        let output = hub.run(&format!("source add ci --type {flags} --apply"));
        assert_ne!(output.code, Some(0));
        assert_has(output.stderr, fault);
    }
    assert!(connect().is_err());

    hub.launch(hub.command("serve").env("KEY", SECRET));
    hub.await_listening();
    hub.ok("source add ci --type generic --secret-env KEY --apply");
    assert_has(hub.ok("source list"), &format!("http://127.0.0.1:{port}/hooks/ci"));
    await_port(port);
    let bearer = format!("Bearer {SECRET}");
    let post = |body: &str| {
        Wire::new(connect().unwrap()).request(
            "POST /hooks/ci",
            &[("Authorization", &bearer)],
            Some(body.as_bytes()),
        )
    };
    assert_eq!(post(r#"{"key": "a", "title": "first", "payload": {"n": 1}}"#).status, 202);
    assert_eq!(post(r#"{"key": "a", "title": "second"}"#).json()["duplicate"], true);
    post(r#"{"title": "third"}"#).assert_refused(400, "needs a key");
    post(r#"{"key": "b", "text": ["a list"]}"#).assert_refused(400, "must be strings");
    let odd =
        post(r#"{"key": "b", "title": "odd", "note": "kept", "payload": {"n": 12345678901234567890123}}"#);
    for words in [r#""extra":{"note":"kept"}"#, "12345678901234567890123"] {
        assert_has(hub.ok(&format!("events show {} --json", odd.json()["id"])), words);
    }
    post("key=a").assert_refused(400, "not JSON");

    hub.ok("source remove ci --apply");
    eventually("the listener to close", || connect().is_err());
    assert_eq!(
        hub.rows("events").iter().map(|it| fields(it, "kind title")).collect::<Vec<_>>(),
        ["generic odd", "generic first"]
    );
}

#[test]
fn a_bad_or_missing_signature_stores_nothing_and_nothing_else_is_served() {
    let hub = Hub::start(&World::new(), |config| {
        config["sources"]["jo"] = json!({"type": "forgejo", "authors": ["*"]});
        config["sources"]["ci"] = json!({"type": "generic"});
        config["sources"]["cairn"]["server"] = format!("http://127.0.0.1:{}", free_port().unwrap()).into();
    });
    let (sources, body) = (["gh", "forge", "jo", "cairn", "ci"], br#"{"key": "k"} "#);
    for source in sources {
        let mut altered = hub.signed(source, "ping", SECRET, body);
        *altered.last_mut().unwrap() = b'\n';
        let unsigned = request_bytes(&format!("POST /hooks/{source}"), &[], Some(body));
        let wrong = ["other", ""].map(|secret| hub.signed(source, "ping", secret, body));
        // A bearer secret does not cover the body.
        for request in wrong.into_iter().chain([unsigned]).chain((source != "ci").then_some(altered)) {
            hub.try_send(&request).unwrap().assert_refused(401, "signature");
        }
    }
    for proof in ["", "zz", &signature(SECRET, body)[..32]] {
        assert_eq!(hub.request("POST /hooks/forge", &[("X-Gitea-Signature", proof)], body).status, 401);
    }
    for target in
        ["GET /hooks/gh", "POST /hooks/other", "POST /hooks/gh/x", "POST /msg", "GET /info", "GET /health"]
    {
        hub.request(target, &[], b"").assert_refused(404, "not found");
    }
    assert!(hub.rows("events").is_empty() && hub.rows("inbox").is_empty());
    for source in sources {
        hub.deliver(source, "ping", body);
    }
    assert!(!hub.log().contains(SECRET));
}

#[test]
fn two_secrets_are_valid_during_a_rotation_but_never_one_that_others_can_read() {
    let hub = Hub::start(&World::new(), |_| {});
    let (old, new) = (hub.config["sources"]["gh"]["secret_file"].clone(), write_secret(&hub, "new", "next"));
    let taken = || {
        [SECRET, "next"].map(|key| hub.try_send(&hub.signed("gh", "ping", key, b"{}")).unwrap().status < 300)
    };
    assert_eq!(taken(), [true, false]);
    hub.reconfigure(|config| config["sources"]["gh"]["secret_file"] = json!([old, new]));
    assert_eq!(taken(), [true, true]);
    hub.reconfigure(|config| config["sources"]["gh"]["secret_file"] = json!(new));
    assert_eq!(taken(), [false, true]);
    std::fs::set_permissions(&new, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    assert_eq!(taken(), [false, false]);
    eventually("the log", || hub.log().contains("not_private"));
}

#[test]
fn a_generic_source_may_know_its_callers_by_whois() {
    let world = World::new();
    let hub = world.node("hub", |_| {});
    let (runner, other) =
        (world.node("runner", |node| node.tags = vec!["tag:ci".into()]), world.node("other", |_| {}));
    // The simulated tailnet leads to one port of each node, so here that is the hooks'.
    let config = json!({
        "port": free_port().unwrap(), "tailscale_socket": world.net.socket("hub"),
        "ingest_listen": format!("127.0.0.1:{}", hub.port()),
        "sources": {"ci": {"type": "generic", "allow": ["tag:ci"]}},
        "routes": [{"id": "all", "expr": ".payload.n == 1", "action": {"to": ["localhost"]}}],
    });
    std::fs::write(hub.home.join("config.json"), config.to_string()).unwrap();
    hub.serve();
    let body = json!({"key": "k", "title": "built", "payload": {"n": 1}});
    assert_eq!(other.connect(&hub).post("/hooks/ci", &body).status, 401);
    let page = [("Origin", "https://example.com")];
    assert_eq!(
        runner.connect(&hub).request("POST /hooks/ci", &page, Some(body.to_string().as_bytes())).status,
        401
    );
    assert_eq!(
        Wire::new(TcpStream::connect(("127.0.0.1", hub.port())).unwrap()).post("/hooks/ci", &body).status,
        401
    );
    assert_eq!(runner.connect(&hub).post("/hooks/ci", &body).status, 202);
    assert_eq!(mail(&hub, 1, "from title"), ["source:ci built"]);
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn every_sample_is_verified_normalised_and_routed() {
    let signatures = sample("signatures");
    let cairn = Mock::start(0, |request| match request.target.as_str() {
        "GET /v1/artifacts/7Kq2mZ" => json_response(200, &json!({"members": [{"name": "task.md"}]})),
        _ => response(200, "", b"fix it"),
    });
    let world = World::new();
    let studio = studio(&world);
    let hub = Hub::start(&world, |config| {
        config["sources"]["cairn"]["server"] = format!("http://127.0.0.1:{}", cairn.port).into();
        for source in ["gh", "forge", "cairn"] {
            config["sources"][source]["authors"] = json!(["codertocat", "example", "example2", "joestump"]);
        }
    });
    for (source, name, expected) in [
        ("gh", "github.issues.opened", "issues issue opened Codertocat/Hello-World"),
        ("gh", "github.pull_request.opened", "reviews pull_request opened Codertocat/Hello-World"),
        ("gh", "github.workflow_run.completed-success", "noise ci succeeded octo-org/octo-repo"),
        ("gh", "github.ping.no-repository", "noise ping  "),
        ("forge", "gitea.issues.opened", "issues issue opened example/example"),
        ("forge", "gitea.pull_request.opened", "reviews pull_request opened example/example"),
        ("forge", "gitea.issue_comment.created-on-pr", "reviews pr_comment created example/example"),
        ("cairn", "cairn.artifact.created.handoff", "owner handoff created stump.wtf/cairn"),
    ] {
        let body = sample(name);
        let event = hub.settled(&hub.deliver(source, name.split('.').nth(1).unwrap(), &body));
        assert_eq!(fields(&event, "route kind action repo"), expected);
        assert_eq!(event["payload"], serde_json::from_slice::<Value>(&body).unwrap());
    }
    assert_eq!(mail(&hub, 3, "agent kind"), ["lead issue", "lead issue", "lead handoff"]);
    assert_eq!(mail(&studio, 3, "kind"), ["pull_request", "pull_request", "pr_comment"]);

    // The published body is not JSON, so a 400 shows that its signature was accepted.
    let known = &serde_json::from_slice::<Value>(&signatures).unwrap()["github"];
    let proof = fields(known, "x-hub-signature-256");
    let post = || {
        hub.request("POST /hooks/gh", &[("X-Hub-Signature-256", &proof)], fields(known, "body").as_bytes())
    };
    post().assert_refused(401, "signature");
    write_secret(&hub, "secret", &fields(known, "secret"));
    post().assert_refused(400, "not JSON");
}

#[test]
fn odd_payloads_and_unknown_events_are_no_error() {
    let hub = Hub::start(&World::new(), |config| config["sources"]["gh"]["authors"] = json!(["*"]));
    let odd = [json!(null), json!([1]), json!({"issue": 7, "repository": null, "sender": "x"}), json!({})];
    for (event, payload) in ["issues", "galaxy", "pull_request", ""].into_iter().zip(odd) {
        assert_eq!(hub.event("gh", event, &payload)["state"], "unmatched");
    }
    assert_eq!(
        hub.event("gh", "issues", &json!({"action": "opened", "issue": {"body": null}}))["state"],
        "routed"
    );
}

#[test]
fn a_redelivery_makes_no_second_message_even_under_a_new_id_or_after_a_restart() {
    let hub = Hub::start(&World::new(), |_| {});
    let body = issue("octocat", "once").to_string();
    let proof = signature(SECRET, body.as_bytes());
    let post = |id| {
        let headers = [("X-Gitea-Event", "issues"), ("X-Gitea-Signature", &proof), ("X-Gitea-Delivery", id)];
        let reply = hub.request("POST /hooks/forge", &headers, body.as_bytes());
        (reply.status, reply.json()["id"].clone())
    };
    let (status, id) = post("1");
    assert_eq!((status, post("1")), (202, (200, id.clone())));
    hub.serve();
    await_port(hub.hooks);
    assert_eq!(post("2"), (200, id));
    hub.event("forge", "issues", &issue("octocat", "next"));
    assert_eq!(mail(&hub, 2, "title"), ["once", "next"]);
}

#[test]
fn a_body_of_20_mb_goes_as_a_file_to_both_machines() {
    let world = World::new();
    let studio = studio(&world);
    let hub = Hub::start(&world, |config| {
        config["routes"][0]["action"]["to"] = json!(["@lead", "studio/reviewer"])
    });
    let text = "é".repeat(50_000);
    let extra = json!({"issue": {"title": "big", "body": text}, "padding": "x".repeat(20_000_000)});
    let body = by("octocat", "opened", &extra).to_string();
    hub.deliver("gh", "issues", body.as_bytes());
    eventually("the files", || {
        hub.rows("inbox").iter().any(|row| row["files"] != 0 && row["files_fetched"] == row["files"])
    });
    for machine in [&hub.machine, &studio] {
        let id = mail(machine, 1, "id").remove(0);
        let files = machine.rows(&format!("fetch {id}"));
        let read = |file: &Value| std::fs::read_to_string(fields(file, "path")).unwrap();
        assert!(files.iter().map(read).eq([body.as_str(), text.as_str()]));
        assert!(machine.ok(&format!("--json show {id}")).len() < 64 << 10);
    }
    let headers = [("X-Hub-Signature-256", "sha256=00"), ("Content-Length", "27000000")];
    hub.try_send(&request_bytes("POST /hooks/gh", &headers, None)).unwrap().assert_refused(413, "too large");
}

/// With `TAILPOST_SENDS` set, as in `.ci/run`, the burst is 5,000 events.
#[test]
fn each_answered_event_of_a_burst_is_routed_once_while_the_daemon_is_killed() {
    const SENDERS: usize = 16;
    const KILLS: usize = 4;
    let total = if std::env::var_os("TAILPOST_SENDS").is_some() { 5000 } else { 500 };
    let hub = Hub::start(&World::new(), |_| {});
    let (next, kills) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let send = || {
        let mut answered = Vec::new();
        while let Some(n) = Some(next.fetch_add(1, Ordering::SeqCst)).filter(|n| *n < total) {
            let request =
                hub.signed("gh", "issues", SECRET, issue("octocat", &n.to_string()).to_string().as_bytes());
            // Like a forge, it never tries again.
            match hub.try_send(&request) {
                Some(reply) => {
                    assert_eq!(reply.status, 202);
                    answered.push(n.to_string());
                }
                None => await_port(hub.hooks),
            }
            if n > 0 && n % (total / (KILLS + 1)) == 0 {
                hub.launch(&mut hub.command("serve"));
                kills.fetch_add(1, Ordering::SeqCst);
            }
        }
        answered
    };
    let answered: Vec<String> = std::thread::scope(|scope| {
        let senders: Vec<_> = (0..SENDERS).map(|_| scope.spawn(send)).collect();
        senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect()
    });
    assert!(kills.into_inner() == KILLS && answered.len() > total / 2, "{} answered", answered.len());
    eventually("routing", || hub.rows("events --state new --limit 1").is_empty());
    let titles = mail(&hub, 0, "title");
    let distinct: HashSet<_> = titles.iter().collect();
    assert_eq!([distinct.len(), hub.rows("events").len()], [titles.len(); 2]);
    assert!(answered.iter().all(|title| distinct.contains(title)), "an answered event was lost");
}

#[test]
fn callers_that_prove_nothing_make_room_for_a_genuine_delivery() {
    let hub = Hub::start(&World::new(), |_| {});
    let stall = |length: usize| {
        let mut wire = Wire::new(TcpStream::connect(("127.0.0.1", hub.hooks)).unwrap());
        let headers = [("X-Hub-Signature-256", "sha256=00"), ("Content-Length", &length.to_string())];
        wire.send(&request_bytes("POST /hooks/gh", &headers, None));
        wire
    };
    let mut stalled: Vec<_> = [vec![25 << 20], vec![1 << 20; 11]].concat().into_iter().map(stall).collect();
    hub.request("POST /hooks/gh", &[], b"{}").assert_refused(401, "signature");
    let body = json!({"pad": "x".repeat(2 << 20)}).to_string();
    hub.deliver("gh", "ping", body.as_bytes());
    assert!(stalled[0].receive().is_none(), "the one that had dawdled longest was not sent away");
}
