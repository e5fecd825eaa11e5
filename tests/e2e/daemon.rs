//! The daemon's life, and its home.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tailpost_testkit::{World, eventually, script, until};

use crate::assert_has;

#[test]
fn it_starts_before_tailscaled_and_lives_through_its_restart_a_rename_and_a_move() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    server.configure(&json!({"wake_adapter": script("touch woken")}));
    world.net.stop("server");
    server.launch(&mut server.command("serve"));
    server.ok("send localhost 'no tailscale yet' --wake now");
    eventually("the local wake", || server.home.join("woken").exists());

    let accepts = || eventually("an acceptance", || laptop.post(&server, &json!({})).status == 202);
    server.start_tailscale();
    server.await_listening();
    accepts();

    world.net.stop("server");
    let refusal = until("a refusal", || Some(laptop.post(&server, &json!({}))).filter(|it| it.status != 202));
    assert_eq!((refusal.status, refusal.header("retry-after")), (503, Some("1")));
    server.start_tailscale();
    accepts();

    // Logged out, tailscaled knows no peer. That is no reason to refuse one for good.
    world.net.update("server", |node| node.state = "NeedsLogin");
    assert_eq!(laptop.post(&server, &json!({})).status, 503);
    world.net.update("server", |node| {
        (node.state, node.dns_name, node.ips) =
            ("Running", "moved.example.ts.net".into(), vec![[100, 64, 9, 9].into()]);
    });
    accepts();
    assert_eq!(laptop.json("send moved hello")["state"], "delivered");
}

#[test]
fn on_another_tailnet_peers_wait_until_the_rules_are_confirmed() {
    let world = World::new();
    let (ci, server) = (
        world.node("ci", |node| node.tags = vec!["tag:ci".into()]),
        world.daemon("server", &json!({"allow": ["tag:ci"]})),
    );
    for name in ["server", "ci"] {
        world.net.update(name, |node| node.dns_name = format!("{name}.other.ts.net"));
    }
    eventually("the notice", || ci.post(&server, &json!({})).json()["code"] == "receiver_identity_changed");
    server.error("whoami", "tailnet_changed");
    assert_eq!(server.texts(), Vec::<String>::new());
    server.ok("policy set --this-tailnet --apply");
    eventually("an acceptance", || ci.post(&server, &json!({})).status == 202);
}

#[test]
fn sigterm_lets_a_running_adapter_finish() {
    let adapter = script(&format!("touch started; {}", crate::waking::UNTIL_GO));
    let server = World::new().daemon("server", &json!({"wake_adapter": adapter}));
    let id = server.id("send localhost hello --wake now");
    eventually("the adapter", || server.home.join("started").exists());
    server.with_daemon(|daemon| daemon.signal("TERM"));
    eventually("the listener to close", || {
        std::net::TcpStream::connect(("127.0.0.1", server.port())).is_err()
    });
    std::fs::write(server.home.join("go"), "").unwrap();
    assert_eq!(server.with_daemon(|daemon| daemon.exit_code()), Some(0));
    assert_eq!(server.json(&format!("show {id}"))["wake_delivery"]["ok"], true);
}

#[test]
fn a_second_daemon_names_the_first_and_a_taken_port_names_the_remedy() {
    let world = World::new();
    let server = world.daemon("server", &json!({}));
    let pid = server.with_daemon(|daemon| daemon.child.id());
    assert_has(&server.error("serve", "daemon_running")["message"], &format!("pid {pid}"));
    let taken = server.port();
    let rival = world.node("rival", |node| node.port = taken);
    assert_has(&rival.error("serve", "port_taken")["hint"], "another port");
}

#[test]
fn a_new_port_applies_without_a_restart() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    world.net.update("server", |node| node.port = tailpost_tailnet::sim::free_port().unwrap());
    server.configure(&json!({}));
    server.await_listening();
    assert_eq!(laptop.post(&server, &json!({})).status, 202);
}

/// Every path under `path` that others may use.
pub fn exposed(path: &Path) -> Vec<String> {
    let mut found: Vec<_> =
        path.read_dir().into_iter().flatten().flat_map(|entry| exposed(&entry.unwrap().path())).collect();
    if path.metadata().unwrap().permissions().mode() & 0o077 != 0 {
        found.push(path.display().to_string());
    }
    found
}

#[test]
fn the_home_is_private_whatever_the_umask_and_is_never_guessed() {
    let world = World::new();
    let machine = world.node("solo", |_| {});
    let steps = r#"umask 0; "$0" wake-config --exec true --apply && "$0" wake "$("$0" send localhost hi | head -c 20)""#;
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", steps, env!("CARGO_BIN_EXE_tailpost")])
        .env("HOME", world.path(""))
        .env_remove("TAILPOST_HOME");
    assert!(shell.output().unwrap().status.success());
    assert!(world.path(".tailpost/inbox").exists());
    assert_eq!(exposed(&world.path(".tailpost")), [""; 0]);

    machine.error("--home missing inbox", "home_missing");
    assert!(!world.path("missing").exists());
}

#[test]
fn a_store_from_a_newer_version_is_refused_untouched_and_stops_the_daemon() {
    let server = World::new().daemon("server", &json!({}));
    let path = server.home.join("state/tailpost.db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 999).unwrap();
    assert_eq!(server.with_daemon(|daemon| daemon.exit_code()), Some(1));
    server.error("inbox", "store_too_new");
    let before = std::fs::read(&path).unwrap();
    server.error("send localhost hello", "store_too_new");
    server.error("serve", "store_too_new");
    assert!(std::fs::read(&path).unwrap() == before);
}
