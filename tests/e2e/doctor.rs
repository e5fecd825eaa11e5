//! `doctor`: each finding, from the fault that causes it.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tailpost_tailnet::sim::Link;
use tailpost_testkit::http::{Mock, json_response};
use tailpost_testkit::{Machine, World, eventually};

/// The codes found. Every finding must have a fix, and only an error may fail the command.
fn codes(machine: &Machine, peer: &str) -> Vec<String> {
    let output = machine.run(&format!("doctor {peer} --json"));
    let findings: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    assert!(findings.iter().all(|finding| finding["fix"] != ""), "{findings:?}");
    assert_eq!(output.code, Some(findings.iter().any(|finding| finding["severity"] == "error").into()));
    findings.iter().map(|finding| finding["code"].as_str().unwrap().into()).collect()
}

#[track_caller]
fn assert_finds(machine: &Machine, peer: &str, code: &str) {
    eventually(code, || codes(machine, peer).iter().any(|found| found == code));
}

/// A machine about which `doctor` has nothing to say.
fn healthy(world: &World, name: &str) -> Machine {
    let machine = world.node(name, |_| {});
    for (path, mode) in [(machine.home.clone(), 0o700), (machine.home.join("config.json"), 0o600)] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    }
    machine.serve();
    assert_eq!(codes(&machine, ""), [""; 0]);
    machine
}

#[test]
fn it_finds_what_is_wrong_with_tailscale() {
    let world = World::new();
    let server = healthy(&world, "server");
    world.net.update("server", |node| node.shields_up = true);
    assert_finds(&server, "", "shields_up");
    world.net.update("server", |node| node.dns_name = "server.other.ts.net".into());
    assert_finds(&server, "", "tailnet_changed");
    world.net.update("server", |node| node.state = "NeedsLogin");
    assert_finds(&server, "", "tailscale_logged_out");
    world.net.stop("server");
    assert_finds(&server, "", "tailscaled_unreachable");
}

#[test]
fn it_finds_what_is_wrong_with_the_daemon() {
    let server = healthy(&World::new(), "server");
    let path = server.home.join("state/daemon.json");
    let mut report = crate::read_json(&path);
    report["version"] = "0.0.1".into();
    report["problems"] = json!({"sweeper": "it failed"});
    std::fs::write(path, report.to_string()).unwrap();
    assert_eq!(codes(&server, ""), ["daemon_outdated", "daemon_degraded"]);

    let other = Mock::start(0, |_| Vec::new());
    let mut config = crate::read_json(&server.home.join("config.json"));
    config["port"] = other.port.into();
    std::fs::write(server.home.join("config.json"), config.to_string()).unwrap();
    assert_finds(&server, "", "not_listening");
    server.kill();
    assert_eq!(codes(&server, ""), ["daemon_not_running", "port_taken"]);
}

#[test]
fn it_finds_what_is_wrong_with_the_config() {
    let server = healthy(&World::new(), "server");
    for (code, config) in [
        ("rule_hidden", json!({"wake_policy": {"peers": {"tag:ci": "now", "a tag:ci": "none"}}})),
        ("owner_not_pinned", json!({"allow": ["laptop"]})),
        ("nobody_admitted", json!({"access_policy": "allowlist"})),
        ("nothing_wakes", json!({"agents": {"codex": {}}})),
        ("adapter_broken", json!({"wake_adapter": {"type": "exec", "argv": ["/no/such/program"]}})),
        ("disk_low", json!({"min_free_bytes": 1u64 << 60})),
        (
            "route_to_nobody",
            json!({"routes": [{"id": "all", "expr": "true", "action": {"to": ["@nobody"]}}]}),
        ),
        ("source_secret", json!({"sources": {"forge": {"type": "generic", "secret_file": "absent"}}})),
        ("bad_config", json!({"alow": []})),
        ("bad_config", json!({"default_agent": "Codex", "agents": {"codex": {}}})),
    ] {
        server.configure(&config);
        let found = codes(&server, "");
        assert!(found.iter().any(|it| it == code), "{code}: {}", server.run("doctor").stdout);
    }
}

#[test]
fn it_finds_what_is_wrong_with_the_home() {
    let server = healthy(&World::new(), "server");
    std::fs::set_permissions(&server.home, PermissionsExt::from_mode(0o755)).unwrap();
    assert_eq!(codes(&server, ""), ["file_modes"]);
    server.kill();
    for file in ["tailpost.db", "tailpost.db-wal"] {
        std::fs::write(server.home.join("state").join(file), [b'x'; 8192]).unwrap();
    }
    assert_finds(&server, "", "store_damaged");
}

#[test]
fn it_finds_what_is_wrong_on_the_way_to_a_peer() {
    let world = World::new();
    let (laptop, server) = (healthy(&world, "laptop"), healthy(&world, "server"));
    assert_eq!(codes(&laptop, "server"), [""; 0]);
    assert_finds(&laptop, "sever", "peer_unknown");
    assert_finds(&laptop, "server/codx", "peer_lacks_agent");
    server.configure(&json!({"deny": ["laptop"]}));
    assert_finds(&laptop, "server", "peer_refuses");
    server.kill();
    assert_finds(&laptop, "server", "peer_not_listening");
    world.net.set_link("laptop", "server", Link::Blocked);
    assert_finds(&laptop, "server", "peer_blocked");
    world.net.update("server", |node| node.online = false);
    assert_finds(&laptop, "server", "peer_offline");

    let [old, unwell] = ["old", "unwell"].map(|name| world.node(name, |_| {}));
    let info =
        json!({"v": 1, "product": "yobiru", "version": "0.9.0", "generated_at": "2020-01-01T00:00:00Z"});
    let _old = Mock::start(old.port(), move |_| json_response(200, &info));
    assert_eq!(codes(&laptop, "old"), ["peer_old_version", "clock_skew"]);
    let _unwell = Mock::start(unwell.port(), |_| json_response(500, &json!({"error": "broken"})));
    assert_eq!(codes(&laptop, "unwell"), ["peer_unwell"]);
}
