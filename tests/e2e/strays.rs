//! Mail that nobody will be given: for an agent that does not exist, or passed over by a worker.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_testkit::http::json_response;
use tailpost_testkit::{Running, World, eventually};

use crate::assert_has;
use crate::claims::reaches;
use crate::mcp::Client;
use crate::worker::work;
use crate::yobiru::Yobiru;

const GUESS: &str = "did you mean 'codex'?";

#[test]
fn the_sender_hears_of_an_unknown_agent_at_every_level_and_door() {
    let world = World::new();
    // So many that `/info` cannot list them all.
    let names = (0..40).map(|n| format!("w{n}")).chain(["codex".into()]);
    let agents: serde_json::Map<_, _> = names.map(|name| (name, json!({}))).collect();
    let (laptop, server) =
        (world.daemon("laptop", &json!({})), world.daemon("server", &json!({"agents": agents})));
    for good in ["server/codex", "server/operator", "server"] {
        assert!(!laptop.ok(&format!("send {good} hi")).contains("agent"), "{good}");
    }
    assert_eq!(server.finding("mail_stranded"), None);
    for (name, wake) in [("codx", "none"), ("codx", "batch"), ("Codex", "now"), ("@codex", "batch")] {
        let said = laptop.ok(&format!("send server/{name} hi --wake {wake}"));
        assert_has(&said, &format!("unknown agent '{name}' on server"));
        assert_has(&said, GUESS);
        assert_has(laptop.ok(&format!("why {}", &said[..20])), GUESS);
        assert_has(server.ok(&format!("why {}", &said[..20])), "the nearest is 'codex'");
    }
    assert_has(laptop.ok("outbox"), GUESS);
    assert_has(server.finding("mail_stranded").unwrap(), "'codx' has 2 messages, but is no agent here");
    assert_has(laptop.ok("send server/zzz hi"), "tailpost agents server");
    assert_has(
        laptop.run("request send server/codx hi --transport pull --wait").stdout,
        "Did you mean 'codex'?",
    );
    let sent = Client::start(&laptop, "operator").call("send", &json!({"to": "server/codx", "text": "hi"}));
    assert_has(&sent["warning"], GUESS);
    let wake = &sent["sent"][0]["wake"];
    assert_eq!([&wake["nearest_agent"], &wake["reason"]], ["codex", "unknown agent 'codx': nobody woken"]);

    server.ok("agents add codx --apply");
    assert!(!laptop.ok("send server/codx hi").contains("agent"));
    assert!(!server.finding("mail_stranded").unwrap().contains("codx"));
}

#[test]
fn an_older_peers_list_of_agents_tells_the_same_unless_it_is_cut_short() {
    let world = World::new();
    let info = Arc::new(Mutex::new(Value::Null));
    let list = |names: &[&str], is_cut: bool| {
        let agents: Vec<_> = names.iter().map(|name| json!({"agent": name})).collect();
        *info.lock().unwrap() =
            json!({"agents": agents, "agents_truncated": is_cut, "generated_at": Time::now()});
    };
    let served = info.clone();
    let _old = Yobiru::with(&world, "old", move |request| {
        (request.target == "GET /info").then(|| json_response(200, &served.lock().unwrap()))
    });
    let laptop = world.daemon("laptop", &json!({}));
    list(&["codex"], false);
    assert_has(laptop.ok("send old/codx hi"), GUESS);
    assert!(!laptop.ok("send old/codex hi").contains("unknown agent"));
    for (names, is_cut) in [(["codex", "codx"], false), (["codex", "claude"], true)] {
        list(&names, is_cut);
        assert!(!laptop.ok("send old/codx hi").contains("unknown agent"));
    }
}

#[test]
fn mail_that_a_worker_passes_over_is_named_by_it_and_by_why_and_doctor() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"agents": {"a": {}}})));
    let early = laptop.id("send server/a job");
    assert_eq!(server.finding("mail_passed_over"), None, "no worker has ever served the agent");
    let drained = server.run(&work("--drain", "true")).stderr;
    let why = server.ok(&format!("why {early}"));
    assert_has(&drained, &format!("Passing over {early} from laptop"));
    assert_has(server.finding("mail_passed_over").unwrap(), &early);

    let notes = std::fs::File::create(server.home.join("notes")).unwrap();
    let _worker = Running::start(server.command(&work("--complete-on-exit", "true")).stderr(notes));
    eventually("the first note", || server.lines("notes").concat().contains(&early));
    let late = laptop.id("send server/a job");
    eventually("the second note", || server.lines("notes").concat().contains(&late));
    assert_eq!(server.lines("notes").concat().matches(&early).count(), 1);

    let remedy = why.split('`').nth(1).unwrap();
    assert_has(&drained, remedy);
    server.ok(remedy.strip_prefix("tailpost ").unwrap());
    reaches(&server, &late, "done");
    assert_eq!(server.finding("mail_passed_over"), None);
}
