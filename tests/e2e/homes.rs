//! A home that is not the one that was opened, or not this user's.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;
use tailpost_testkit::{World, eventually};

use crate::assert_has;

#[test]
fn nothing_is_confirmed_into_a_store_that_has_been_replaced() {
    let accidents: [fn(&Path, &Path); 6] = [
        |home, _| std::fs::remove_dir_all(home).unwrap(),
        |home, _| std::fs::rename(home, home.with_extension("aside")).unwrap(),
        |home, _| std::fs::remove_file(home.join("state/tailpost.db-wal")).unwrap(),
        |home, other| std::fs::rename(other, home.join("state/tailpost.db")).unwrap(),
        |home, other| std::fs::copy(other, home.join("state/tailpost.db")).map(drop).unwrap(),
        |home, _| std::fs::write(home.join("state/tailpost.db"), "").unwrap(),
    ];
    for (n, accident) in accidents.into_iter().enumerate() {
        let world = World::new();
        let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
        server.ok("send localhost old");
        std::fs::copy(server.home.join("state/tailpost.db"), world.path("older.db")).unwrap();
        server.ok("send localhost newer");
        server.serve();
        assert_eq!(laptop.post(&server, &json!({})).status, 202);

        accident(&server.home, &world.path("older.db"));
        let sent = laptop.json("send server after");
        assert_eq!(sent["state"], "queued", "accident {n}");
        assert_has(&sent["error"], "store was replaced");
        assert_has(laptop.connect(&server).get("/health").json(), "store_replaced");
        eventually("the log", || server.log().contains("deleted, moved or replaced"));
        assert!(n > 1 || !server.home.exists(), "the daemon made the home again");
    }
}

#[test]
fn a_daemon_puts_no_report_back_into_a_home_that_is_being_deleted() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    server.serve();
    assert_eq!(laptop.post(&server, &json!({})).status, 202);
    std::fs::remove_file(server.home.join("state/daemon.json")).unwrap();
    std::fs::remove_file(server.home.join("state/tailpost.db")).unwrap();

    assert_eq!(laptop.post(&server, &json!({})).status, 503);
    assert_has(laptop.connect(&server).get("/health").json(), "store_replaced");
    assert!(!server.home.join("state/daemon.json").exists());
}

#[test]
fn a_home_of_another_user_is_refused_and_left_as_it_is() {
    let solo = World::new().node("solo", |_| {});
    // Only root can give a folder away. Anyone else finds one of root's to point at.
    let is_root = solo.home.metadata().unwrap().uid() == 0;
    if is_root {
        std::os::unix::fs::chown(&solo.home, Some(1000), None).unwrap();
    } else {
        std::os::unix::fs::symlink("/usr", solo.home.join("state")).unwrap();
    }
    assert_has(solo.error("send localhost hello", "home_unfit"), "belongs to the user");
    assert_has(solo.finding("home_unfit").unwrap(), "belongs to the user");
    assert!(!solo.home.join("state/locks").exists());
}
