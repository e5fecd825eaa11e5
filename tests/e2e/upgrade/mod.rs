//! Homes that released versions wrote open whole. Each fixture has a home, and what that version listed in it.

mod record;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World, eventually, merged, script};

use crate::files::contents;
use crate::{assert_has, read_json};

const LISTINGS: [&str; 4] = ["inbox", "outbox", "request list", "events"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/fixtures/{name}.tar.gz"))
}

/// The same nodes in the same order, so that they have the ids which the fixtures know them by.
fn tailnet() -> [Machine; 3] {
    let world = World::new();
    ["server", "laptop", "away"].map(|name| world.node(name, |_| {}))
}

fn config(extra: &Value) -> Value {
    let agents = json!({
        "a": {"accept_from": ["laptop"]},
        "bell": {"wake_adapter": script("echo $TAILMSG_MSG_ID >>woken; grep -qv fails $1")},
        "closed": {"accept_from": ["tag:none"]},
    });
    merged(json!({"agents": agents, "wake_attempts": 1, "wake_policy": {"default_max": "now"}}), extra)
}

fn open(name: &str, extra: &Value) -> [Machine; 3] {
    let machines = tailnet();
    machines[0].restore(&fixture(name));
    machines[0].configure(&config(extra));
    machines
}

/// What the commands say, by command line, with the home's path masked.
fn listed(machine: &Machine, lines: &[String]) -> Value {
    let say = |line: &String| {
        let text = machine.json(line).to_string().replace(machine.home.to_str().unwrap(), "HOME");
        (line.clone(), serde_json::from_str(&text).unwrap())
    };
    Value::Object(lines.iter().map(say).collect())
}

/// Later versions may add keys.
#[track_caller]
fn assert_covers(new: &Value, old: &Value, place: &str) {
    match old {
        Value::Object(keys) => {
            for (key, old) in keys {
                assert_covers(&new[key], old, &format!("{place} {key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(new.as_array().unwrap().len(), items.len(), "{place}");
            for (n, old) in items.iter().enumerate() {
                assert_covers(&new[n], old, &format!("{place} {n}"));
            }
        }
        _ => assert_eq!(new, old, "{place}"),
    }
}

fn id_of(machine: &Machine, list: &str, text: &str) -> String {
    machine.rows(list).iter().find(|row| row["text_preview"] == text).unwrap()["id"].as_str().unwrap().into()
}

#[test]
fn a_home_of_0_1_0_with_mail_in_every_state_opens_whole_and_goes_on() {
    let [server, laptop, away] = open("home-0.1.0", &json!({}));
    let old = read_json(&server.home.join("listed.json"));
    let lines: Vec<String> = old.as_object().unwrap().keys().cloned().collect();
    let mut new = listed(&server, &lines);
    // Its own port is another now, so the old one is spelled out in addresses.
    let old_port = old["request list"][0]["port"].to_string();
    for row in new["outbox"].as_array_mut().unwrap() {
        row["to"] = row["to"].as_str().unwrap().replace(&format!(":{old_port}"), "").into();
    }
    // 0.1.0 said only whether all the files were here.
    for row in new["inbox"].as_array_mut().unwrap() {
        row["files_fetched"] = (row["files"] != 0 && row["files_fetched"] == row["files"]).into();
    }
    assert_covers(&new, &old, "");
    let states = |list: &str| {
        let states: std::collections::BTreeSet<_> =
            old[list].as_array().unwrap().iter().map(|row| row["state"].as_str().unwrap()).collect();
        states.into_iter().collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        LISTINGS.map(states),
        [
            "archived claimed done held ready",
            "cancelled delivered expired queued refused",
            "completed failed pending received rejected running timed_out",
            "quarantined routed unmatched",
        ]
    );
    for code in ["set_aside", "store_damaged", "store_restored"] {
        assert_eq!(server.finding(code), None);
    }

    assert_eq!(contents(&server, &id_of(&server, "inbox", "with a file")), [b"the report"]);
    assert_eq!(server.json("send @a keyed --key nightly")["replayed"], true);
    server.serve();
    assert_eq!(laptop.post(&server, &json!({"id": "pruned-message"})).status, 409);
    eventually("the wake that was due", || server.lines("woken").contains(&id_of(&server, "inbox", "due")));
    away.serve();
    server.ok("outbox flush");
    eventually("the queued mail", || away.texts() == ["queued", "queued with a file", "a queued request"]);
    assert_eq!(contents(&away, &id_of(&away, "inbox", "queued with a file")), [b"the report"]);
    server.ok(&format!(
        "complete {} done --token {}",
        id_of(&server, "inbox", "claimed"),
        server.lines("token")[0]
    ));

    // Its pending mail has come over into the sender's account, and leaves it again.
    server.configure(&config(&json!({"max_pending_bytes": 6000})));
    let large = json!({"text": "x".repeat(1500)});
    laptop.post(&server, &large).assert_refused(429, "max_pending_bytes");
    server.ok(&format!("ack {}", id_of(&server, "inbox", &"ready ".repeat(500)[..500])));
    assert_eq!(laptop.post(&server, &large).status, 202);
}

#[test]
fn a_home_that_0_1_0_could_no_longer_read_recovers() {
    let [server, ..] = open("poisoned-0.1.0", &json!({"max_msg_bytes": 2048}));
    assert_eq!(server.texts().len(), 4);
    assert_has(server.ok("claim --agent a"), "ordinary");
    let set_aside = server.finding("set_aside").unwrap();
    for id in ["poison-message", "poison-request", "long-names"] {
        assert_has(&set_aside, id);
        server.ok(&format!("ack {id}"));
    }
    assert_eq!(server.finding("set_aside"), None);
}

#[test]
fn a_backup_that_0_1_0_made_is_known_for_one() {
    let [server, ..] = open("backup-0.1.0", &json!({}));
    assert_has(server.finding("store_restored").unwrap(), "1 received message");
    server.error("claim --agent a", "nothing_to_claim");
}

#[test]
fn a_node_that_got_an_id_before_the_upgrade_gets_none_of_the_mail_that_0_1_0_queued() {
    let [server, _, away] = open("home-0.1.0", &json!({}));
    // The fixture is dated in 2100, so that nothing in it expires.
    let created = "2101-01-01T00:00:00Z";
    server.world.net.update("away", |node| {
        (node.dns_name, node.created) = ("stranger.example.ts.net".into(), Some(created.into()));
    });
    away.serve();
    assert_has(server.ok("outbox flush"), "another machine, stranger");
    assert_eq!(away.texts(), Vec::<String>::new());
}
