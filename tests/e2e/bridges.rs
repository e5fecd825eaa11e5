//! The bridges' own logic, against stand-ins. tests/agents runs the real programs.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World, eventually, script};

use crate::assert_has;
use crate::waking::{UNTIL_GO, ended};

const THREAD: &str = "0199a213-81c0-7800-8aa1-bbab2a035a53";

/// A program that runs `body` in the home.
fn stand_in(machine: &Machine, body: &str) -> String {
    let path = machine.world.path("stand-in");
    std::fs::write(&path, format!("#!/bin/sh\ncd '{}'\n{body}\n", machine.home.display())).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o700)).unwrap();
    path.display().to_string()
}

fn with_codex(flags: &str, body: &str) -> Machine {
    let machine = World::new().daemon("server", &json!({"wake_backoff_s": 0.01, "wake_rate": 100}));
    let codex = stand_in(&machine, &format!("test \"$1\" = queue || exit 1\necho \"$5\" >> queued\n{body}"));
    machine.ok(&format!("codex-bridge install --thread-id {THREAD} --codex-path {codex} {flags} --apply"));
    machine
}

fn wake(machine: &Machine, id: &str) -> Value {
    machine.json(&format!("show {id}"))["wake_delivery"].clone()
}

#[test]
fn codex_gets_a_marker_once_wherever_the_daemon_is_killed() {
    let server = with_codex("", &format!("{UNTIL_GO}; echo 'Queued message q1 for thread x.'"));
    // While the program runs.
    let during = server.id("send @codex sesame --wake now");
    eventually("the dispatch", || server.lines("queued").len() == 1);
    server.kill();
    std::fs::write(server.home.join("go"), "").unwrap();
    // Before the intent is stored.
    let before = server.id("send @codex sesame --wake now");
    server.serve();
    assert_eq!(ended(&server, &before)["receipt"], "q1");
    // After the receipt.
    server.serve();
    let last = server.id("send @codex sesame --wake now");
    assert_eq!(
        [&ended(&server, &last)["state"], &wake(&server, &during)["state"]],
        ["enqueued", "uncertain"]
    );

    let queued = server.lines("queued");
    assert_eq!(queued.len(), 3);
    for (marker, id) in queued.iter().zip([&during, &before, &last]) {
        assert!(
            marker.starts_with(&format!("[tailpost wake {id}]")) && !marker.contains("sesame"),
            "{marker}"
        );
    }
    assert_eq!(server.json("codex-bridge status")["wakes"][0]["execution_unknown"], "uncertain_dispatch");
}

#[test]
fn a_stale_socket_is_retried_and_the_policy_is_checked_again() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("s");
    drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
    let server = with_codex(
        &format!("--codex-remote unix://{}", socket.display()),
        "echo 'Queued message q1 for thread x.'",
    );
    let laptop = server.world.node("laptop", |_| {});
    server.ok("wake-config --peer-max laptop=now --apply");
    let (local, remote) =
        (server.id("send @codex one --wake now"), laptop.id("send server/codex two --wake now"));
    eventually("more tries than wake_attempts", || wake(&server, &local)["attempts"].as_u64() > Some(3));
    assert_eq!(wake(&server, &local)["error"], "socket_stale");

    server.ok("policy set --deny laptop --apply");
    assert_eq!(ended(&server, &remote)["state"], "skipped");
    std::fs::remove_file(&socket).unwrap();
    let _alive = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_eq!((&ended(&server, &local)["state"], server.lines("queued").len()), (&json!("enqueued"), 1));
}

#[test]
fn install_registers_the_server_keeps_allow_replies_and_rolls_back() {
    let machine = World::new().node("server", |_| {});
    let toml = machine.world.path(".codex/config.toml");
    std::fs::create_dir(toml.parent().unwrap()).unwrap();
    std::fs::write(&toml, "# mine\nmodel = \"m\"\n").unwrap();
    machine.configure(&json!({"agents": {"codex": {"wake_adapter": script("true")}}}));
    let (install, agent) =
        (format!("codex-bridge install --thread-id {THREAD}"), || machine.rows("agents").remove(0));

    assert_has(machine.ok(&format!("{install} --apply")), "keeps its own adapter");
    assert!(!std::fs::read_to_string(&toml).unwrap().contains("tailpost"));
    assert_has(machine.ok(&format!("{install} --replace --apply")), "only reads");
    assert_eq!((&agent()["adapter"], &agent()["allow_replies"]), (&json!("codex"), &json!(false)));
    machine.ok(&format!("{install} --allow-replies --apply"));
    assert_eq!(machine.json(&format!("{install} --apply"))["changes"], json!([]));
    assert_eq!(agent()["allow_replies"], true);
    assert_has(std::fs::read_to_string(&toml).unwrap(), r#""mcp", "--agent", "codex"]"#);

    machine.ok("codex-bridge rollback --apply");
    assert_eq!(
        (&agent()["adapter"], std::fs::read_to_string(&toml).unwrap()),
        (&json!("exec"), "# mine\nmodel = \"m\"\n".into())
    );
    machine.error("codex-bridge install --thread-id 7 --replace", "usage");

    std::fs::write(&toml, "[mcp_servers.tailpost]\nurl = \"http://127.0.0.1:1\"\n").unwrap();
    machine.configure(&json!({}));
    machine.error(&format!("{install} --apply"), "already_set");
}

#[test]
fn claude_is_launched_once_and_an_uncertain_launch_is_settled_by_listing() {
    let server = World::new().daemon("server", &json!({"wake_backoff_s": 0.01}));
    let listing = "test \"$1\" = agents && exec cat sessions";
    let claude = stand_in(&server, &format!("{listing}\necho \"$4\" >> launched; {UNTIL_GO}"));
    server.ok(&format!("claude-bridge install --claude-path {claude} --workdir . --apply"));
    assert_eq!(server.lines("launched"), Vec::<String>::new());
    let first = server.id("send @claude one --wake now");
    eventually("the launch", || server.lines("launched").len() == 1);
    server.serve();
    assert_eq!(ended(&server, &first)["state"], "uncertain");
    std::fs::write(server.home.join("sessions"), json!([{"name": server.lines("launched")[0]}]).to_string())
        .unwrap();
    eventually("the sighting", || wake(&server, &first)["ok"] == true);

    // The next wake waits for that session's monitor, which prints only wakes, and to one session.
    let second = server.id("send @claude two --wake now");
    eventually("the wait", || wake(&server, &second)["error"] == "session_starting");
    server.ok("send @claude quiet");
    let mut monitor = server.spawn("claude-bridge monitor");
    assert_has(monitor.line(), &second);
    let mut rival = server.spawn("claude-bridge monitor");
    let third = server.id("send @claude three --wake now");
    assert_has(monitor.line(), &third);
    assert_eq!(ended(&server, &third)["ok"], true);
    rival.child.kill().unwrap();
    assert_eq!((rival.line(), server.lines("launched").len()), (String::new(), 1));
}

#[test]
fn excluded_kinds_go_to_their_own_program() {
    let agent = json!({"wake_adapter": script("echo model >> ran"), "excluded_kinds": ["ping"], "excluded_kind_adapter": script("echo other >> ran")});
    let server = World::new().daemon("server", &json!({"agents": {"a": agent}}));
    for kind in ["ping", "text"] {
        ended(&server, &server.id(&format!("send @a hello --wake now --kind {kind}")));
    }
    assert_eq!(server.lines("ran"), ["other", "model"]);
}

#[test]
fn catch_up_gives_one_wake_for_all_that_was_held_back() {
    let config = |rate: u32| json!({"wake_rate": rate, "wake_policy": {"catch_up": true}, "wake_adapter": script("echo $TAILMSG_MSG_ID >> ran")});
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &config(1)));
    let ids: Vec<_> = (0..4).map(|_| server.id("send localhost hello --wake now")).collect();
    laptop.ok("send server capped --wake now");
    server.ok(&format!("ack {}", ids[1]));
    assert_eq!(
        [&ended(&server, &ids[0])["state"], &wake(&server, &ids[3])["state"]],
        ["delivered", "deferred"]
    );

    server.configure(&config(10));
    eventually("the catch-up", || {
        ids.iter().all(|id| ["delivered", "skipped"].contains(&wake(&server, id)["state"].as_str().unwrap()))
    });
    assert_eq!(server.lines("ran"), [ids[0].as_str(), &ids[2]]);
    assert_has(server.ok(&format!("why {}", ids[3])), &format!("one catch-up wake, for {}", ids[2]));
    assert!(!server.ok("status").contains("held back"));
}

#[test]
fn catch_up_serves_each_adapter_and_obeys_caps_that_were_lowered_meanwhile() {
    let adapter = |name: &str| script(&format!("echo {name} >> ran"));
    let mut config = json!({
        "wake_rate": 0,
        "wake_policy": {"catch_up": true, "default_max": "now"},
        "agents": {
            "both": {"wake_adapter": adapter("own"), "excluded_kinds": ["ping"], "excluded_kind_adapter": adapter("other")},
            "muted": {"wake_adapter": adapter("muted")},
            "remote": {"wake_adapter": adapter("remote")},
        },
    });
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &config));
    let allowed = ["--kind ping", ""].map(|kind| server.id(&format!("send @both x --wake now {kind}")));
    let capped = [server.id("send @muted x --wake now"), laptop.id("send server/remote x --wake now")];
    assert_has(server.ok(&format!("why {}", capped[0])), "put off");

    (config["wake_rate"], config["wake_policy"]["default_max"]) = (10.into(), "batch".into());
    config["agents"]["muted"]["wake_max"] = "batch".into();
    server.configure(&config);
    for (ids, state) in [(allowed, "delivered"), (capped, "skipped")] {
        eventually(state, || ids.iter().all(|id| wake(&server, id)["state"] == state));
    }
    let mut ran = server.lines("ran");
    ran.sort();
    assert_eq!(ran, ["other", "own"]);
}

#[test]
fn peers_see_roles_and_sessions_but_no_paths() {
    let world = World::new();
    let config = json!({"agents": {"codex": {"roles": ["builder"], "wake_adapter": script("secret-path")}}});
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &config));
    server.ok("session bind --agent codex --id s-1 --name 'Night shift' --runtime codex");
    assert_eq!(laptop.ok("agents server"), "server/codex  roles [builder], codex session Night shift\n");
    assert!(!laptop.connect(&server).get("/info").json().to_string().contains("secret-path"));
}

#[test]
fn the_openclaw_example_sends_at_most_one_turn_for_one_node_and_kind() {
    let world = World::new();
    let (laptop, other, server) =
        (world.node("laptop", |_| {}), world.node("other", |_| {}), world.node("server", |_| {}));
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/examples/openclaw-wake");
    let adapter = json!({"type": "exec", "argv": [example, world.net.node("laptop").id, "task"]});
    server.configure(&json!({"wake_policy": {"default_max": "now"}, "wake_adapter": adapter}));
    server.launch(server.command("serve").env("OPENCLAW", stand_in(&server, "echo \"$5\" >> turns; exit 3")));
    server.await_listening();
    ended(&server, &other.id("send server sesame --kind task --wake now"));
    ended(&server, &laptop.id("send server sesame --wake now"));
    let id = laptop.id("send server sesame --kind task --wake now");
    eventually("the failure in its log", || {
        server.lines("openclaw/log").concat().contains("failed with status 3")
    });
    ended(&server, &id);
    server.ok(&format!("wake {id}"));
    let turns = server.lines("turns");
    assert!(turns.len() == 1 && turns[0].contains(&id) && !turns[0].contains("sesame"), "{turns:?}");
}
