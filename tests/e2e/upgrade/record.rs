//! How the fixtures were made.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World, merged};

use super::{LISTINGS, config, fixture, listed, tailnet};
use crate::assert_has;
use crate::files::write;
use crate::requests::asking;

fn pack(folder: &Path, name: &str) {
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--numeric-owner", "-czf"])
        .arg(fixture(name))
        .arg("-C")
        .arg(folder)
        .arg(".");
    assert!(tar.status().unwrap().success());
}

/// Mail in every state. The clocks are in 2100, so that nothing in it lapses while the tests still use it.
fn record_home() {
    let mut machines = tailnet();
    let (usual, faked) = (Vec::new(), std::env::var_os("FAKETIME_LIBRARY").unwrap());
    for machine in &mut machines {
        machine.environment = vec![
            ("LD_PRELOAD", faked.clone()),
            ("FAKETIME", "+26660d".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
            ("NO_FAKE_STAT", "1".into()),
        ];
    }
    let [mut server, laptop, _away] = machines;
    let hooks = record_events(&server);
    laptop.configure(&json!({"agents": {"b": {}, "closed": {"accept_from": ["tag:none"]}}}));
    laptop.serve();
    write(&server.world, &[("report", b"the report")]);

    laptop.post(&server, &json!({"id": "pruned-message", "text": "pruned"}));
    server.ok("ack pruned-message");
    server.ok("prune --older-than 0s --apply");
    let token =
        server.json(&format!("claim {} --lease 1h", laptop.id("send server/a claimed")))["token"].clone();
    std::fs::write(server.home.join("token"), token.as_str().unwrap()).unwrap();
    for (text, program) in [("held", "false"), ("completed", "--complete-on-exit -- echo 42")] {
        laptop.ok(&format!("send server/a {text}"));
        server.ok(&format!("work --agent a --drain {}{program}", if text == "held" { "-- " } else { "" }));
    }
    for rest in
        ["a archived --wake none", "bell woken --wake now", "bell fails --wake now", "ghost 'for nobody'"]
    {
        laptop.ok(&format!("send server/{rest}"));
    }
    laptop.ok(&format!("send server/a '{}'", "ready ".repeat(500)));
    server
        .ok(&format!("ack {}", laptop.id("send server/a acked --title title --payload '{\"n\":1}' --tag t")));
    let with_file = laptop.id(&format!("send server:{}/a 'with a file' --file report", server.port()));
    server.ok(&format!("fetch {with_file}"));
    server.ok(&format!("ack {with_file}"));
    for (asker, answerer, to) in [(&laptop, &server, "server/a"), (&server, &laptop, "laptop/b")] {
        for state in ["running", "completed", "failed"] {
            let id = asker.id(&format!("request send {to} {state}"));
            answerer.ok(&format!("request respond {id} {state} --state {state}"));
            crate::requests::reaches(asker, &id, state);
        }
        crate::requests::reaches(
            asker,
            &asker.id(&format!("request send {to} late --timeout-seconds 2")),
            "timed_out",
        );
    }
    crate::requests::reaches(&server, &server.id("request send laptop/b received"), "received");
    crate::requests::reaches(&server, &server.id("request send laptop/ghost rejected"), "rejected");
    server.run("send laptop/closed refused");
    server.ok(&format!("outbox cancel {}", server.id("send away cancelled")));
    server.configure(&merged(hooks.clone(), &json!({"outbox_give_up": "1ms"})));
    server.run("send away expired");
    server.configure(&hooks);
    for rest in ["queued", "'queued with a file' --file report", "'a queued request' --kind request"] {
        server.ok(&format!("send away {rest}"));
    }
    server.ok("send @a keyed --key nightly");
    // Killed, so that part of the store is still in its log.
    server.kill();
    server.environment = usual;
    let store = server.store();
    store.query_row("SELECT count(*) FROM meta", [], |_| Ok(())).unwrap();
    server.ok("send @bell due --wake now");
    let mut lines = LISTINGS.map(String::from).to_vec();
    lines.extend(server.rows("inbox").iter().map(|row| format!("show {}", row["id"])));
    std::fs::write(server.home.join("listed.json"), listed(&server, &lines).to_string()).unwrap();
    pack(&server.home, "home-0.1.0");
}

/// Starts the daemon, and gives it an event that is routed, one that is not, and a stranger's. Gives its config.
fn record_events(server: &Machine) -> Value {
    let hooks = tailpost_tailnet::sim::free_port().unwrap();
    let secret = crate::waking::write_secret(server, "secret", crate::crew::SECRET);
    let config = config(&json!({
        "ingest_listen": format!("127.0.0.1:{hooks}"),
        "sources": {"gh": {"type": "github", "secret_file": secret, "authors": ["octocat"]}},
        "routes": [{"id": "r", "expr": ".title == \"routed\"", "action": {"to": ["@closed"]}}],
    }));
    server.configure(&config);
    server.serve();
    crate::crew::await_port(hooks);
    for (login, title) in [("octocat", "routed"), ("octocat", "unmatched"), ("stranger", "routed")] {
        let body = crate::crew::issue(login, title).to_string();
        let signature = format!("sha256={}", crate::crew::signature(crate::crew::SECRET, body.as_bytes()));
        let headers = [("X-GitHub-Event", "issues"), ("X-Hub-Signature-256", &signature)];
        let mut wire =
            tailpost_testkit::http::Wire::new(std::net::TcpStream::connect(("127.0.0.1", hooks)).unwrap());
        assert_eq!(wire.request("POST /hooks/gh", &headers, Some(body.as_bytes())).status, 202);
    }
    config
}

/// An ordinary message, and three that 0.1.0 accepted and could not get past. Before those, a backup.
fn record_poison() {
    let [server, laptop, away] = tailnet();
    server.configure(&config(&json!({"max_msg_bytes": 2048})));
    server.serve();
    laptop.ok("send server/a ordinary");
    server.ok("backup server.tar");
    away.restore(&server.world.path("server.tar"));
    pack(&away.home, "backup-0.1.0");

    let ext = json!({"origin": {"$serde_json::private::RawValue": "0"}});
    let poison = |id: &str| json!({"id": id, "agent": "a", "ext": ext, "wake": "now"});
    let mut long = laptop
        .envelope(&server, &merged(asking(5), &json!({"id": "long-names", "agent": "a", "wake": "now"})));
    let from = |dots| json!(format!("{}{}", laptop.dns_name(), ".".repeat(dots)));
    let is_taken = |dots: &usize| {
        long["from"] = from(*dots);
        laptop.connect(&server).post("/msg", &long).status == 202
    };
    (1500..1900).rev().find(is_taken).unwrap();
    for envelope in [poison("poison-message"), merged(asking(5), &poison("poison-request"))] {
        assert_eq!(laptop.post(&server, &envelope).status, 202);
    }
    server.kill();
    pack(&server.home, "poisoned-0.1.0");
}

#[test]
#[ignore = "it writes the fixtures, and needs TAILPOST to be 0.1.0 and FAKETIME_LIBRARY to be libfaketime"]
fn record_the_fixtures() {
    assert_has(World::new().node("solo", |_| {}).ok("--version"), "0.1.0");
    record_home();
    record_poison();
}
