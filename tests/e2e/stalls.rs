//! A process that has been stopped, or a reader that has stalled, holds up nothing for ever.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use fs2::FileExt;
use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_testkit::{Machine, Running, World, eventually, script, until};

use crate::assert_has;
use crate::waking::UNTIL_GO;

fn health(from: &Machine, of: &Machine) -> Value {
    from.connect(of).get("/health").json()["maintenance"]["reasons"].clone()
}

fn is_stopped(process: &Running) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", &process.child.id().to_string()]).output();
    state.unwrap().stdout.trim_ascii().starts_with(b"T")
}

#[test]
fn ctrl_z_never_stops_a_command_inside_a_transaction() {
    let world = World::new();
    let laptop = world.node("laptop", |_| {});
    let server = world.daemon("server", &json!({"agents": {"w": {"accept_from": ["laptop"]}}}));
    laptop.connect(&server).batch((0..1000).map(|_| laptop.envelope(&server, &json!({"agent": "w"}))));
    let worker = Running::start(
        server.command("work --agent w --complete-on-exit --concurrency 4 -- true").stderr(Stdio::null()),
    );
    eventually("the first run", || !server.rows("inbox --state done --limit 1").is_empty());
    for _ in 0..40 {
        worker.signal("TSTP");
        eventually("the stop", || is_stopped(&worker));
        assert_eq!(laptop.post(&server, &json!({})).status, 202);
        worker.signal("CONT");
    }
}

#[test]
fn a_gate_or_a_line_that_is_never_let_go_is_passed_by() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    laptop.ok("send server first");
    let _held = ["gate", "line-1", "files"].map(|name| {
        let file = std::fs::File::create(laptop.home.join("state/locks").join(name)).unwrap();
        FileExt::lock_exclusive(&file).unwrap();
        file
    });
    laptop.serve();
    server.serve();
    assert_eq!(server.post(&laptop, &json!({})).status, 202);
    laptop.ok("send server second");
    eventually("the mail", || server.texts() == ["first", "second"]);
}

#[test]
fn a_held_write_lock_is_an_error_in_time_that_names_its_holder() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    assert_eq!(laptop.post(&server, &json!({"text": "before"})).status, 202);
    let store = server.store();
    store.execute_batch("BEGIN IMMEDIATE").unwrap();
    let mut send = server.spawn("--json-envelope send localhost blocked");

    laptop.post(&server, &json!({})).assert_refused(503, "locked");
    assert_eq!(health(&laptop, &server), json!(["store_locked"]));
    let holder = if cfg!(target_os = "linux") {
        format!("process {} (e2e", std::process::id())
    } else {
        "process".into()
    };
    assert_has(server.finding("store_locked").unwrap(), &holder);
    assert_eq!(server.texts(), ["before"]);
    assert_has(send.line(), &holder);

    server.with_daemon(|daemon| {
        daemon.signal("TERM");
        assert_eq!(daemon.exit_code(), Some(0));
    });
    server.serve();
    store.execute_batch("ROLLBACK").unwrap();
    assert_eq!(laptop.post(&server, &json!({"text": "after"})).status, 202);
    eventually("the recovery", || health(&laptop, &server) == json!([]));
    assert_eq!(server.texts(), ["before", "after"]);
}

#[test]
fn a_log_that_nobody_reads_stops_neither_the_mail_nor_sigterm() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.node("server", |_| {}));
    server.configure(&json!({"wake_adapter": script("echo >>woken")}));
    let (log, _unread) = std::os::unix::net::UnixStream::pair().unwrap();
    log.set_nonblocking(true).unwrap();
    while (&log).write(&[b' '; 64]).is_ok() {}
    log.set_nonblocking(false).unwrap();
    let mut daemon = Running::start(server.command("serve").stderr(std::os::fd::OwnedFd::from(log)));

    server.ok("send localhost hello --wake now");
    eventually("the wake", || server.lines("woken").len() == 1);
    until("the listener", || std::net::TcpStream::connect(("127.0.0.1", server.port())).ok());
    // The laptop's daemon knows none of these, and each receipt that it refuses is a line of the log.
    let request =
        json!({"kind": "request", "request": {"timeout_seconds": 900, "reply_port": laptop.port()}});
    for _ in 0..5 {
        laptop.connect(&server).batch((0..1000).map(|_| laptop.envelope(&server, &request)));
    }
    let (store, sql) = (server.store(), "SELECT count(*) FROM outbox WHERE state = 'refused'");
    eventually("the refusals", || store.query_row(sql, [], |row| row.get(0)) == Ok(5000));
    assert_eq!(laptop.post(&server, &json!({})).status, 202);
    daemon.signal("TERM");
    assert_eq!(daemon.exit_code(), Some(0));
}

#[test]
fn sigterm_ends_a_daemon_that_is_stuck_in_a_read() {
    let solo = World::new().node("solo", |_| {});
    solo.configure(&json!({}));
    let mut daemon = Running::start(solo.command("serve").stderr(Stdio::null()));
    until("the listener", || std::net::TcpStream::connect(("127.0.0.1", solo.port())).ok());
    let pipe = solo.home.join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::fs::rename(pipe, solo.home.join("config.json")).unwrap();
    // This returns once the daemon has opened it too.
    let _never_written = std::fs::File::create(solo.home.join("config.json")).unwrap();
    daemon.signal("TERM");
    assert_eq!(daemon.exit_code(), Some(1));
}

#[test]
fn a_job_that_fails_in_a_group_commit_fails_alone() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    // It fails after its message has been written, as no refusal does.
    let store = server.store();
    store
        .execute_batch(
            "CREATE TRIGGER spoil BEFORE INSERT ON requests BEGIN SELECT RAISE(ABORT, 'spoiled'); END;
             BEGIN IMMEDIATE",
        )
        .unwrap();
    let request = json!({"kind": "request", "request": {"timeout_seconds": 60, "reply_port": 9}});
    let post = |n| {
        let envelope =
            laptop.envelope(&server, &if n == 7 { request.clone() } else { json!({}) }).to_string();
        let mut wire = laptop.connect(&server);
        assert_eq!(wire.get("/info").status, 200);
        let json = [("Content-Type", "application/json")];
        wire.send(&tailpost_testkit::http::request_bytes("POST /msg", &json, Some(envelope.as_bytes())));
        wire
    };
    let wires: Vec<_> = (0..15).map(post).collect();
    store.execute_batch("COMMIT").unwrap();
    let statuses: Vec<u16> = wires.into_iter().map(|mut wire| wire.receive().unwrap().status).collect();
    assert_eq!(statuses, [[202].repeat(7), vec![500], [202].repeat(7)].concat());

    let lines = [json!({}), request, json!({})].map(|extra| laptop.envelope(&server, &extra));
    assert_eq!(laptop.connect(&server).batch(lines), [202, 500, 500]);
    assert_eq!((server.rows("inbox").len(), &server.json("status")["pending"][0]["count"]), (15, &json!(15)));
}

#[test]
fn agents_whose_adapters_hang_keep_no_other_from_waking() {
    let mut agents = json!({"ninth": {"wake_adapter": script("echo >>woken")}});
    for n in 0..8 {
        agents[format!("a{n}")] = json!({"wake_adapter": script(&format!("echo >>hung; {UNTIL_GO}"))});
    }
    let solo = World::new().daemon("solo", &json!({"agents": agents}));
    for n in 0..40 {
        solo.ok(&format!("send @a{} job --wake now", n % 8));
    }
    eventually("every place to be taken", || solo.lines("hung").len() == 32);
    solo.ok("send @ninth urgent --wake now");
    eventually("the wake", || solo.lines("woken").len() == 1);
    crate::worker::go(&solo);
}

#[test]
fn a_waiting_claimant_takes_no_write_lock_and_still_finds_old_mail_that_returns() {
    let solo = crate::claims::office(&json!({}));
    let id = solo.id("send @a job");
    let claim = crate::claims::claim(&solo, "");
    let store = solo.store();
    store.execute_batch("BEGIN IMMEDIATE").unwrap();
    solo.error("claim --agent a --wait --timeout 200ms", "nothing_to_claim");
    store.execute_batch("ROLLBACK").unwrap();

    let worker = crate::worker::work("--complete-on-exit", "echo $TAILMSG_MSG_ID >>runs");
    let _worker = solo.spawn(&worker);
    let later = solo.id("send @a later");
    crate::worker::await_runs(&solo, 1);
    solo.ok(&format!("release {claim}"));
    eventually("the released one", || solo.lines("runs") == [later.as_str(), &id]);
}

#[test]
fn a_result_is_given_from_a_locked_store_though_another_claim_has_lapsed() {
    let solo = crate::claims::office(&json!({}));
    let asked = solo.id("request send @a question");
    solo.ok(&format!("reply {asked} answer"));
    solo.ok("send @a job");
    let until: Time =
        serde_json::from_value(solo.json("claim --agent a --lease 100ms")["lease_until"].take()).unwrap();
    eventually("the lease to lapse", || Time::now() > until + Duration::from_secs(1));
    let store = solo.store();
    store.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(solo.json(&format!("request wait {asked}"))["response"]["text"], "answer");
}
