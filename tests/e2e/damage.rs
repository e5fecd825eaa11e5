//! Damage to the store's files is reported, never copied into a backup, and what is left can be saved.

use std::path::PathBuf;

use serde_json::json;
use tailpost_testkit::{Machine, World, eventually};

use crate::assert_has;
use crate::files::entries;

/// A machine that has taken 1,000 messages in ten commits, and whose daemon was killed.
fn crashed() -> Machine {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    for hundred in 0..10 {
        let letter = |n| laptop.envelope(&server, &json!({"text": format!("T{hundred}{n:02}")}));
        assert_eq!(laptop.connect(&server).batch((0..100).map(letter)), [202; 100]);
    }
    server.kill();
    server
}

fn file(machine: &Machine, ending: &str) -> PathBuf {
    machine.home.join("state/tailpost").with_extension(ending)
}

fn spoil(path: PathBuf, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(&path).unwrap();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
}

fn drafts(machine: &Machine) -> Vec<String> {
    entries(&machine.world.path(""))
        .into_iter()
        .filter(|name| name.contains("tar") || name.contains("part"))
        .collect()
}

fn page_with(bytes: &[u8], text: &str) -> usize {
    memchr::memmem::rfind(bytes, format!("\"{text}\"").as_bytes()).unwrap() / 4096 * 4096
}

#[test]
fn a_bad_page_or_a_short_file_is_reported_and_refused_and_the_rest_is_saved() {
    let accidents: [fn(&mut Vec<u8>); 2] = [
        |bytes| {
            let page = page_with(bytes, "T500");
            bytes[page..page + 4096].fill(0);
        },
        |bytes| bytes.truncate(page_with(bytes, "T960")),
    ];
    for accident in accidents {
        let server = crashed();
        server.ok("status");
        spoil(file(&server, "db"), accident);
        assert_has(server.finding("store_damaged").unwrap(), "damaged");
        assert_has(server.error("backup good.tar", "storage"), "--salvage");
        assert_eq!(drafts(&server), [""; 0]);
        let logged = server.log().len();
        server.launch(&mut server.command("serve"));
        eventually("the log", || server.log()[logged..].contains("the store is damaged"));
        server.kill();

        assert_has(server.ok("backup saved.tar --salvage"), "messages");
        server.restore(&server.world.path("saved.tar"));
        let texts = server.texts();
        assert!((900..1000).contains(&texts.len()) && texts.is_sorted(), "{} saved", texts.len());
        assert_eq!(server.finding("store_damaged"), None);
        server.ok("resolve --restored --apply");
        assert_eq!(server.json("status")["pending"][0]["count"], texts.len());
        assert_has(server.ok("claim"), "T000");
    }
}

#[test]
fn commits_that_are_lost_are_reported_until_someone_has_seen_that() {
    let accidents: [fn(&Machine); 3] = [
        |machine| {
            spoil(file(machine, "db-wal"), |bytes| {
                let place = memchr::memmem::find(bytes, b"\"T500\"").unwrap();
                bytes[place] ^= 1;
            });
        },
        |machine| std::fs::remove_file(file(machine, "db-wal")).unwrap(),
        |machine| std::fs::remove_file(file(machine, "db")).unwrap(),
    ];
    for accident in accidents {
        let server = crashed();
        accident(&server);
        server.serve();
        assert!(server.texts().len() <= 500);
        eventually("the log", || server.log().contains("to have lost its last"));
        server.serve();
        assert_has(server.finding("store_damaged").unwrap(), "to have lost its last");
        server.error("claim", "nothing_to_claim");
        server.ok("resolve --restored --apply");
        assert_eq!(server.finding("store_damaged"), None);
    }
}

#[test]
fn an_emptied_store_is_not_taken_for_a_new_one_and_keeps_its_log() {
    let server = crashed();
    spoil(file(&server, "db"), Vec::clear);
    for command in ["inbox", "serve", "backup good.tar"] {
        assert_has(server.error(command, "storage"), "has been emptied");
    }
    assert_has(server.finding("store_damaged").unwrap(), "has been emptied");
    assert!(file(&server, "db-wal").metadata().unwrap().len() > 0);
}

#[test]
fn a_backup_that_is_interrupted_or_killed_leaves_nothing_for_long() {
    let server = crashed();
    let busy = std::fs::File::create(server.home.join("state/locks/files")).unwrap();
    busy.lock().unwrap();
    for signal in ["INT", "TERM", "KILL"] {
        let mut backup = server.spawn("backup good.tar");
        let is_locked = |draft: &String| std::fs::File::open(server.world.path(draft).join("lock")).is_ok();
        eventually("its draft", || drafts(&server).first().is_some_and(is_locked));
        backup.signal(signal);
        assert_ne!(backup.exit_code(), Some(0));
        assert_eq!(drafts(&server).len(), usize::from(signal == "KILL"));
    }
    drop(busy);
    server.ok("backup good.tar");
    assert_eq!(drafts(&server), ["good.tar"]);
}
