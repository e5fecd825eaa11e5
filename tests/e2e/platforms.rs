//! What macOS and containers do differently, as far as Linux can act it out.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;
use tailpost_tailnet::sim::free_port;
use tailpost_testkit::http::{Mock, json_response};
use tailpost_testkit::{Machine, Output, World, eventually};

use crate::assert_has;

/// FSEvents reports a write when the file is closed. The trace shows that no process was told any sooner.
#[cfg(target_os = "linux")]
#[test]
fn the_demo_passes_with_close_only_file_events_and_a_long_tmpdir() {
    let world = World::new();
    let (trace, scratch) = (world.path("trace"), world.path(&"long".repeat(25)));
    std::fs::create_dir(&scratch).unwrap();
    let mut strace = Command::new("strace");
    strace.args(["-f", "--seccomp-bpf", "-e", "trace=inotify_add_watch", "-o"]).arg(&trace);
    world.node("solo", |_| {}).wrap(&mut strace, "demo");
    let output = Output::from(strace.env("TMPDIR", &scratch).output().expect("strace is installed"));
    assert_eq!(output.code, Some(0), "{output:#?}");
    let trace = std::fs::read_to_string(trace).unwrap();
    assert!(trace.contains("IN_CLOSE_WRITE") && !trace.contains("IN_MODIFY"), "{trace}");
}

#[test]
fn processes_that_stay_running_hear_of_each_others_commits_at_once() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let mut watch = server.spawn("watch");
    laptop.post(&server, &json!({"text": "first"}));
    assert_has(watch.line(), "first");
    // Left to the backstop, each of these would take 5 s.
    let started = Instant::now();
    for _ in 0..5 {
        laptop.post(&server, &json!({"text": "more"}));
        assert_has(watch.line(), "more");
    }
    assert!(started.elapsed() < Duration::from_secs(10));
}

/// What `launchctl` does to one job, with its exit codes. Its state is in files beside it.
const LAUNCHCTL: &str = r#"#!/bin/sh
cd "${0%/*}"
[ ! -e no-desktop ] || { echo "Domain does not support specified action" >&2; exit 125; }
case "$1 $2" in
  "enable gui/"*/tailpost) rm -f disabled ;;
  "bootout gui/"*/tailpost)
    [ -e loaded ] || exit 3
    [ ! -e stuck ] || { echo "Operation not permitted" >&2; exit 1; }
    rm loaded; : >unloading ;;
  "bootstrap gui/"*)
    if [ -e unloading ]; then rm unloading; exit 5; fi
    [ ! -e loaded ] && [ ! -e disabled ] || exit 5
    cp "$3" loaded; echo start >>starts ;;
  "kickstart gui/"*/tailpost) [ -e loaded ] || exit 113 ;;
  "print gui/"*/tailpost)
    [ -e loaded ] || exit 113
    if [ -e crashes ]; then state="spawn scheduled"; else state=running; fi
    printf '%s = {\n\tstate = %s\n\tcoalition = {\n\t\tstate = active\n\t}\n}\n' "$2" "$state" ;;
  *) echo "Load failed: 5: Input/output error" >&2 ;;
esac
"#;

struct Mac {
    machine: Machine,
    launchd: PathBuf,
}

impl Mac {
    fn new() -> Self {
        let world = World::new();
        let (mut machine, launchd) = (world.node("mac", |_| {}), world.path("launchd"));
        std::fs::create_dir(&launchd).unwrap();
        std::fs::write(launchd.join("launchctl"), LAUNCHCTL).unwrap();
        std::fs::set_permissions(launchd.join("launchctl"), PermissionsExt::from_mode(0o700)).unwrap();
        machine.environment.push(("PATH", format!("{}:/usr/bin:/bin", launchd.display()).into()));
        Self { machine, launchd }
    }

    fn set(&self, state: &str) {
        std::fs::write(self.launchd.join(state), "").unwrap();
    }

    fn read(&self, state: &str) -> String {
        std::fs::read_to_string(self.launchd.join(state)).unwrap_or_default()
    }

    fn status(&self) -> [bool; 2] {
        let status = self.machine.json("service status --manager launchd");
        ["installed", "active"].map(|key| status[key] == true)
    }
}

const INSTALL: &str = "service install --manager launchd --apply";
const UNINSTALL: &str = "service uninstall --manager launchd --apply";

#[test]
fn launchd_starts_the_daemon_anew_at_each_install() {
    let mac = Mac::new();
    mac.set("disabled");
    mac.machine.ok(INSTALL);
    assert_eq!(mac.status(), [true, true]);
    mac.machine.ok(INSTALL);
    assert_eq!(mac.read("starts").lines().count(), 2);
    assert_has(mac.read("loaded"), mac.machine.home.to_str().unwrap());
    mac.machine.ok(UNINSTALL);
    assert_eq!((mac.status(), mac.read("loaded")), ([false, false], String::new()));
}

#[test]
fn what_launchd_does_not_do_is_not_reported_as_done() {
    let mac = Mac::new();
    mac.set("crashes");
    assert_has(mac.machine.error(INSTALL, "service_failed"), "daemon.log");
    assert_eq!(mac.status(), [true, false]);

    std::fs::remove_file(mac.launchd.join("crashes")).unwrap();
    mac.set("stuck");
    assert_has(mac.machine.error(UNINSTALL, "service_failed"), "not permitted");
    assert_eq!(mac.status(), [true, true]);

    mac.set("no-desktop");
    assert_has(mac.machine.error(INSTALL, "service_failed"), "desktop");
}

#[test]
fn no_unit_is_written_where_there_is_no_systemd() {
    let world = World::new();
    let mut server = world.node("server", |_| {});
    server.environment.push(("PATH", world.path("nothing").into()));
    assert_has(server.error("service install --manager systemd --apply", "service_failed"), "no systemctl");
    assert!(!world.path(".config").exists());
}

/// The simulated tailscaled passes connections on to the node's `port`, so another port is another network.
fn move_tailscaled(machine: &Machine, port: u16) {
    machine.world.net.update(&machine.name, |node| node.port = port);
}

#[test]
fn doctor_tests_the_way_in() {
    let world = World::new();
    let (server, other) = (world.daemon("server", &json!({})), world.daemon("other", &json!({})));
    assert_eq!(server.finding("not_reachable"), None);
    let own = server.port();
    let web = Mock::start(0, |_| json_response(200, &json!({"ok": true})));
    for (port, why) in [
        (free_port().unwrap(), "another network namespace"),
        (web.port, "another program"),
        (other.port(), "another program"),
    ] {
        move_tailscaled(&server, port);
        assert_has(server.finding("not_reachable").unwrap(), why);
    }
    move_tailscaled(&server, own);
    server.signal("STOP");
    assert_has(server.finding("not_reachable").unwrap(), "nothing answers");
}

#[test]
fn a_daemon_ends_if_tailscaled_comes_back_in_another_network_and_only_then() {
    let world = World::new();
    let [left, followed, apart] = ["left", "followed", "apart"].map(|name| world.daemon(name, &json!({})));
    move_tailscaled(&apart, free_port().unwrap());
    for machine in [&followed, &left] {
        world.net.stop(&machine.name);
        eventually("the daemon to notice", || machine.log().contains("cannot reach tailscaled"));
    }
    move_tailscaled(&left, free_port().unwrap());
    followed.start_tailscale();
    left.start_tailscale();

    assert_eq!(left.with_daemon(|daemon| daemon.exit_code()), Some(1));
    assert_has(left.log(), "another network namespace");
    for machine in [&followed, &apart] {
        assert!(machine.with_daemon(|daemon| daemon.child.try_wait().unwrap().is_none()));
    }
}
