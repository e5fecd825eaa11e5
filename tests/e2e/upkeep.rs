//! `init`, `service`, `status`, `/metrics`, `prune` and `backup`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use serde_json::json;
use tailpost_testkit::{World, eventually};

use crate::assert_has;

#[test]
fn init_previews_keeps_a_config_and_admits_only_the_owner_of_a_shared_tailnet() {
    let world = World::new();
    let (server, laptop) = (world.node("server", |_| {}), world.node("laptop", |_| {}));
    assert_has(&server.json("init")["config"], "that this tailnet shows today");
    let stranger = world.node("stranger", |node| node.user = "other@example.com".into());
    let before = server.lines("config.json");
    assert_has(server.ok("init"), "several users");
    server.error("init --apply", "already_set");
    assert_eq!(server.lines("config.json"), before);

    server.ok("init --apply --replace");
    server.serve();
    assert_eq!(laptop.post(&server, &json!({})).status, 202);
    assert_eq!(stranger.post(&server, &json!({})).status, 403);
}

#[test]
fn the_service_is_written_started_and_removed_and_the_mail_stays() {
    let world = World::new();
    let (server, user) = (world.node("server", |_| {}), world.path("user"));
    std::fs::create_dir(&user).unwrap();
    server.ok("send localhost kept");
    for (manager, program, file, started) in [
        ("systemd", "systemctl", ".config/systemd/user/tailpost.service", "--user restart tailpost"),
        ("launchd", "launchctl", "Library/LaunchAgents/tailpost.plist", "bootstrap gui/"),
    ] {
        std::fs::write(user.join(program), "#!/bin/sh\necho \"$@\" >> \"$0.calls\"\n").unwrap();
        std::fs::set_permissions(user.join(program), PermissionsExt::from_mode(0o700)).unwrap();
        let service = |action: &str| {
            let mut command = server.command(&format!("service {action} --manager {manager}"));
            let output = command.env("HOME", &user).env("PATH", &user).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        };
        service("install");
        assert!(!user.join(file).exists());
        service("install --apply");
        assert_has(std::fs::read_to_string(user.join(file)).unwrap(), server.home.to_str().unwrap());
        assert_has(std::fs::read_to_string(user.join(format!("{program}.calls"))).unwrap(), started);
        service("uninstall --apply");
        assert!(!user.join(file).exists());
    }
    assert_eq!(server.texts(), ["kept"]);

    server.serve();
    std::fs::write(user.join("systemctl"), "#!/bin/sh\nexit 3\n").unwrap();
    let refused = server.command("service install --manager systemd").env("PATH", &user).output().unwrap();
    assert_has(String::from_utf8(refused.stderr).unwrap(), "stop that `tailpost serve` first");
}

#[test]
fn systemd_is_told_when_the_daemon_is_ready() {
    let world = World::new();
    let (server, path) = (world.node("server", |_| {}), world.path("notify"));
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    server.launch(server.command("serve").env("NOTIFY_SOCKET", path));
    let mut news = [0; 256];
    let length = socket.recv(&mut news).unwrap();
    assert_has(String::from_utf8_lossy(&news[..length]), "READY=1");
}

#[test]
fn status_and_metrics_count_what_waits() {
    let world = World::new();
    let (laptop, _off) = (world.node("laptop", |_| {}), world.node("off", |_| {}));
    let server = world.daemon("server", &json!({}));
    laptop.ok("send server secret-text");
    server.ok("send off later");
    let status = server.json("status");
    assert_eq!((&status["pending"][0]["count"], &status["outbox"][0]["queued"]), (&json!(1), &json!(1)));
    assert_has(server.ok("status"), "1 queued");

    laptop.connect(&server).get("/metrics").assert_refused(403, "metrics_allow");
    server.configure(&json!({"metrics_allow": ["laptop"]}));
    eventually("the rule", || laptop.connect(&server).get("/metrics").status == 200);
    let text = String::from_utf8(laptop.connect(&server).get("/metrics").body).unwrap();
    assert_has(&text, "\ntailpost_received_total 1\n");
    assert_has(&text, "tailpost_outbox_queued{peer=\"off.example.ts.net\"} 1\n");
    assert!(!text.contains("secret-text"));
}

#[test]
fn prune_frees_only_finished_mail_and_a_repeat_is_still_a_repeat() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let large = |n: u32| {
        laptop.envelope(&server, &json!({"id": format!("large-message-{n}"), "text": "x".repeat(200_000)}))
    };
    let envelopes: Vec<_> = (0..20).map(large).collect();
    for (n, envelope) in envelopes.iter().enumerate() {
        assert_eq!(laptop.connect(&server).post("/msg", envelope).status, 202);
        server.ok(&format!("ack large-message-{n}"));
    }
    let keyed = server.id("send localhost once --request-key nightly");
    server.ok(&format!("ack {keyed}"));
    server.ok("send localhost pending");

    assert_eq!(server.json("prune --older-than 1h --apply")["received"], 0);
    assert_eq!(server.json("prune --older-than 1ms")["received"], 21);
    assert_eq!(server.json("prune --older-than 1ms --apply")["received"], 21);
    let size = |file: &str| server.home.join("state").join(file).metadata().map_or(0, |about| about.len());
    assert!(size("tailpost.db") + size("tailpost.db-wal") < 1_000_000);

    assert!(laptop.connect(&server).post("/msg", &envelopes[0]).status < 300);
    assert_eq!(laptop.post(&server, &json!({"id": "large-message-0", "text": "other"})).status, 409);
    assert_eq!(server.id("send localhost once --request-key nightly"), keyed);
    assert_eq!(server.texts(), ["pending"]);
    assert_has(server.error(&format!("why {keyed}"), "not_found"), "has been pruned");
}

#[test]
fn a_result_is_not_pruned_until_its_notice_has_been_read() {
    let solo = World::new().node("solo", |_| {});
    solo.configure(&json!({"agents": {"a": {}, "lead": {}}}));
    std::fs::write(solo.world.path("report"), "the report").unwrap();
    let id = solo.id("request send @a question --as lead --notify");
    let response = solo.json(&format!("request respond {id} answer --file report"))["response_id"].clone();
    solo.ok(&format!("ack {id}"));
    solo.ok("prune --older-than 0s --apply");
    assert_has(solo.ok(&format!("request wait {id}")), "answer");
    assert_eq!(std::fs::read_to_string(solo.ok(&format!("fetch {response}")).trim()).unwrap(), "the report");

    solo.ok(&format!("ack {}", solo.rows("inbox --pending --agent lead")[0]["id"]));
    solo.ok("prune --older-than 0s --apply");
    solo.error(&format!("request status {id}"), "not_found");
}

#[test]
fn retention_prunes_by_itself() {
    let server = World::new().node("server", |_| {});
    server.ok(&format!("ack {}", server.id("send localhost done")));
    server.ok("send localhost pending");
    server.configure(&json!({"retention": "1ms"}));
    server.serve();
    eventually("the sweep", || server.texts() == ["pending"]);
}

#[test]
fn a_backup_of_a_running_daemon_restores_mail_files_and_the_outbox() {
    let world = World::new();
    let (server, away) = (world.daemon("server", &json!({})), world.node("away", |_| {}));
    let (file, archive) = (world.path("notes.txt"), world.path("backup.tar"));
    std::fs::write(&file, "the notes").unwrap();
    let id = server.id(&format!("send localhost kept --file {}", file.display()));
    server.ok("send away queued");
    server.ok(&format!("backup {}", archive.display()));
    server.error(&format!("backup {}", archive.display()), "already_set");

    server.kill();
    std::fs::remove_file(file).unwrap();
    std::fs::remove_dir_all(&server.home).unwrap();
    std::fs::create_dir(&server.home).unwrap();
    assert!(
        Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(&server.home).status().unwrap().success()
    );
    assert_eq!(server.texts(), ["kept"]);
    assert_eq!(std::fs::read_to_string(server.ok(&format!("fetch {id}")).trim()).unwrap(), "the notes");
    away.serve();
    server.serve();
    server.ok("resolve --restored --apply");
    eventually("the delivery", || away.texts() == ["queued"]);
}

#[test]
fn a_backup_restored_elsewhere_is_private_and_names_its_own_files() {
    let world = World::new();
    let (old, new) = (world.node("old", |_| {}), world.node("new", |_| {}));
    old.configure(&json!({"agents": {"a": {}}}));
    let id = old.id("send @a job");
    old.ok(r#"work --agent a --drain --complete-on-exit -- sh -c 'echo all well; cd "$TAILPOST_RESULT_FILES"; :>made'"#);
    old.ok("backup old/inbox/backup.tar");
    let mut tar = Command::new("tar");
    assert!(
        tar.arg("-xf")
            .arg(old.home.join("inbox/backup.tar"))
            .current_dir(&new.home)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(
        new.home
            .join("inbox")
            .read_dir()
            .unwrap()
            .filter(|it| it.as_ref().unwrap().path().extension() == Some("part".as_ref()))
            .count(),
        0
    );

    let row = &new.rows("inbox")[0];
    for path in [&row["artifacts"][0], &row["outcome"]["files"][0]]
        .map(|it| std::path::Path::new(it.as_str().unwrap()))
    {
        assert!(path.starts_with(&new.home), "{}", path.display());
        for part in path.ancestors().take_while(|part| *part != new.home) {
            assert_eq!(part.metadata().unwrap().permissions().mode() % 0o100, 0, "{}", part.display());
        }
    }
    for words in ["| all well", row["outcome"]["files"][0].as_str().unwrap()] {
        assert_has(new.ok(&format!("show {id}")), words);
    }
}
