//! Files: snapshots, downloads, and names that must not do harm.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tailpost_testkit::http::{Reply, response};
use tailpost_testkit::{Machine, World, eventually};

use crate::assert_has;
use crate::yobiru::Yobiru;

pub fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(bytes))
}

/// Bytes in which a piece out of place would show.
pub fn noise(size: usize) -> Vec<u8> {
    (size..).flat_map(usize::to_le_bytes).take(size).collect()
}

/// Writes files where commands run.
pub fn write(world: &World, files: &[(&str, &[u8])]) {
    for (name, bytes) in files {
        std::fs::create_dir_all(world.path(name).parent().unwrap()).unwrap();
        std::fs::write(world.path(name), bytes).unwrap();
    }
}

/// The sorted names in a folder, which need not exist.
pub fn entries(folder: &Path) -> Vec<String> {
    let found = std::fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> = found.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Fetches a message's files, and reads them.
#[track_caller]
pub fn contents(machine: &Machine, id: &str) -> Vec<Vec<u8>> {
    let read = |row: &Value| std::fs::read(row["path"].as_str().unwrap()).unwrap();
    machine.rows(&format!("fetch {id}")).iter().map(read).collect()
}

fn named(machine: &Machine, id: &str) -> Vec<String> {
    entries(&machine.home.join(format!("inbox/{id}/files")))
}

/// A receiver that fetches only when it is asked to.
fn on_demand(world: &World) -> Machine {
    world.daemon("server", &json!({"prefetch_bytes": 0}))
}

/// A peer whose answer to every download is `serve`'s.
pub fn sender(world: &World, serve: impl Fn(&Reply) -> Vec<u8> + Send + Sync + 'static) -> Yobiru {
    Yobiru::with(world, "old", move |request| request.target.starts_with("GET /f/").then(|| serve(request)))
}

/// Posts a message that offers files, each given as its name, its URL after the host, and its bytes.
pub fn offer(from: &Yobiru, to: &Machine, files: &[(&str, &str, &[u8])]) -> String {
    let item = |(name, place, bytes): &(&str, &str, &[u8])| {
        let url = format!("http://{}{place}", from.machine.dns_name());
        json!({"name": name, "url": url, "sha256": sha256(bytes), "size": bytes.len()})
    };
    let reply = from.machine.post(to, &json!({"fetch": files.iter().map(item).collect::<Vec<_>>()}));
    assert_eq!(reply.status, 202, "{}", reply.json());
    reply.json()["id"].as_str().unwrap().into()
}

/// The path at which a received message's first file is offered.
pub fn offered_path(machine: &Machine, id: &str) -> String {
    let record = machine.json(&format!("show {id}"));
    format!("/f/{}", record["envelope"]["fetch"][0]["url"].as_str().unwrap().split_once("/f/").unwrap().1)
}

#[test]
fn files_arrive_as_they_were_when_sent_by_every_route() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), on_demand(&world));
    let (large, cjk) = (noise(4 << 20), "報".repeat(80));
    let files: [(&str, &[u8]); 6] = [
        ("large", &large),
        ("empty", b""),
        ("a/same", b"1"),
        ("b/same", b"2"),
        (&cjk, b"3"),
        ("50% #1?", b"4"),
    ];
    let flags = files.map(|(name, _)| format!("--file '{name}'")).join(" ");
    for (command, receiver) in [
        ("send server", &server),
        ("request send --transport pull server", &server),
        ("send localhost", &laptop),
    ] {
        write(&world, &files);
        let id = laptop.id(&format!("{command} here {flags}"));
        write(&world, &files.map(|(name, _)| (name, &b"edited"[..])));
        eventually("the delivery", || laptop.rows("outbox --state queued").is_empty());
        assert!(contents(receiver, &id) == files.map(|(_, bytes)| bytes), "{command}");
        assert_eq!(named(receiver, &id), ["50% #1_", "_same", "empty", "large", "same", &cjk]);
    }
    assert!(server.rows("inbox").iter().all(|row| row["files"] == 6 && row["files_fetched"] == 6));

    let first = server.rows("inbox")[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(contents(&laptop, &server.id(&format!("reply {first} back --file large"))), [b"edited"]);
}

#[test]
fn only_the_addressee_can_download_and_it_may_ask_for_a_range() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), on_demand(&world));
    write(&world, &[("digits.txt", b"0123456789")]);
    let path = offered_path(&server, &laptop.id("send server here --file digits.txt"));
    world.net.update("server", |node| node.dns_name = "renamed.example.ts.net".into());
    let heir = world.node("heir", |node| node.dns_name = "server.example.ts.net".into());
    heir.connect(&laptop).get(&path).assert_refused(404, "not found");
    server.connect(&laptop).get(&path.replace("digits.txt", "0")).assert_refused(404, "not found");

    let range = |range| server.connect(&laptop).request(&format!("GET {path}"), &[("Range", range)], None);
    for (asked, status, body) in [
        ("bytes=7-", 206, "789"),
        ("bytes=1-2", 206, "12"),
        ("bytes=-1", 206, "9"),
        ("lines=1", 200, "0123456789"),
    ] {
        let reply = range(asked);
        assert_eq!((reply.status, &reply.body[..]), (status, body.as_bytes()), "{asked}");
    }
    assert_eq!(range("bytes=7-").header("content-range"), Some("bytes 7-9/10"));
    assert_eq!(range("bytes=10-").status, 416);
}

#[test]
fn a_snapshot_outlives_its_ttl_while_its_message_is_queued() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), on_demand(&world));
    server.kill();
    write(&world, &[("report", b"kept")]);
    let id = laptop.id("send server here --file report --ttl-hours 1");
    let expiring = laptop.id("send server here --file report --ttl-hours 1e-9");
    let snapshots = laptop.home.join("outbox");
    std::fs::create_dir(snapshots.join("orphan")).unwrap();
    for name in entries(&snapshots) {
        std::fs::File::open(snapshots.join(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    assert_eq!(laptop.json("request maintain")["phases"]["expire"]["folders_removed"], 1);
    assert_eq!(entries(&snapshots).len(), 2);

    server.serve();
    laptop.serve();
    eventually("the delivery", || laptop.rows("outbox --state delivered").len() == 2);
    assert_eq!(contents(&server, &id), [b"kept"]);
    assert_has(&server.error(&format!("fetch {expiring}"), "not_found")["message"], "no longer offers");
}

#[test]
fn a_file_that_cannot_be_sent_leaves_nothing_behind() {
    let world = World::new();
    let solo = world.node("solo", |_| {});
    solo.configure(&json!({"max_fetch_bytes": 4}));
    write(&world, &[("folder/small", b"123"), ("empty", b"")]);
    solo.error("send localhost here --file folder/small --file missing", "bad_file");
    solo.error("send localhost here --file /dev/null", "bad_file");
    solo.error("send localhost here --file folder/small --file folder/small", "too_large");
    solo.error(&format!("send localhost here{}", " --file empty".repeat(101)), "too_large");
    solo.error("send localhost here --file empty --ttl-hours=-1", "usage");
    solo.error(&format!("send localhost here --file empty --kind {}", "k".repeat(33)), "bad_envelope");
    assert!(entries(&solo.home.join("outbox")).is_empty() && solo.texts().is_empty());
}

#[test]
fn a_download_cut_midway_is_resumed_or_with_no_ranges_begun_again() {
    const SIZE: usize = 2 << 20;
    for takes_ranges in [true, false] {
        let world = World::new();
        let calls = AtomicUsize::new(0);
        let old = sender(&world, move |request| {
            let from =
                request.header("range").map(|range| range[6..range.len() - 1].parse::<usize>().unwrap());
            let mut answer = match from.filter(|_| takes_ranges) {
                Some(from) => response(206, "", &noise(SIZE)[from..]),
                None => response(200, "", &noise(SIZE)),
            };
            match calls.fetch_add(1, Ordering::SeqCst) {
                0 => answer.truncate(answer.len() - SIZE / 2),
                1 => answer.clear(),
                _ => {}
            }
            answer
        });
        let server = on_demand(&world);
        let id = offer(&old, &server, &[("large", ":7766/f/t/large", &noise(SIZE))]);
        server.error(&format!("fetch {id}"), "unreachable");
        assert_eq!(named(&server, &id), Vec::<String>::new());
        assert!(contents(&server, &id) == [noise(SIZE)], "the files differ");
        assert_eq!(old.mock.seen("GET /f/")[2].header("range"), Some("bytes=1048576-"));
    }
}

#[test]
fn a_file_changed_in_transit_never_gets_its_name() {
    let world = World::new();
    let calls = AtomicUsize::new(0);
    let old = sender(&world, move |request| {
        let versions = ["evil", "go", "good and more", "good"];
        let turn = if request.target.ends_with("sound") { 3 } else { calls.fetch_add(1, Ordering::SeqCst) };
        response(200, "", versions[turn].as_bytes())
    });
    let server = on_demand(&world);
    let id =
        offer(&old, &server, &[("shaky", ":7766/f/t/shaky", b"good"), ("sound", ":7766/f/t/sound", b"good")]);
    for _ in 0..3 {
        assert_has(
            &server.error(&format!("fetch {id}"), "bad_file")["message"],
            "shaky: its size or SHA-256",
        );
        assert_eq!(named(&server, &id), ["sound"]);
        assert_eq!(server.rows("inbox")[0]["files_fetched"], 1);
    }
    assert_eq!(contents(&server, &id), [b"good"; 2]);
}

#[test]
fn awkward_names_stay_in_their_folder_and_none_is_lost() {
    let world = World::new();
    let (old, server) =
        (sender(&world, |request| response(200, "", &request.target.as_bytes()[9..])), on_demand(&world));
    let cjk = format!("{}.pdf", "報".repeat(90));
    let names =
        ["../../../config.json", "/etc/x", "..\\..\\X", "..", "NUL.txt", "com1", "twin", "twin", &cjk];
    let places: Vec<_> = (0..names.len()).map(|index| format!(":7766/f/t/{index}")).collect();
    let files: Vec<_> =
        names.iter().zip(&places).map(|(name, at)| (*name, at.as_str(), &at.as_bytes()[10..])).collect();
    let (id, config) = (offer(&old, &server, &files), server.lines("config.json"));
    assert_eq!(contents(&server, &id).concat(), b"012345678");
    let short = format!("{}.pdf", "報".repeat(78));
    assert_eq!(
        named(&server, &id),
        ["_NUL.txt", "_X", "_com1", "_twin", "config.json", "file", "twin", "x", &short]
    );
    assert_eq!(server.lines("config.json"), config);
}

#[test]
fn a_symlink_or_a_file_in_the_way_is_left_alone() {
    let world = World::new();
    let (old, server) = (sender(&world, |_| response(200, "", b"new")), on_demand(&world));
    write(&world, &[("outside/precious", b"old")]);
    for (place, target) in [
        ("files/note", "outside/precious"),
        ("files/note", "outside/absent"),
        ("0.part", "outside/precious"),
        ("files", "outside"),
    ] {
        let id = offer(&old, &server, &[("note", ":7766/f/t/note", b"new")]);
        let (folder, fetch) = (server.home.join("inbox").join(&id), format!("fetch {id}"));
        std::fs::create_dir_all(folder.join(place).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(world.path(target), folder.join(place)).unwrap();
        assert_has(&server.error(&fetch, "bad_file")["message"], "in the way");
        assert_eq!(entries(&world.path("outside")), ["precious"]);
        assert_eq!(std::fs::read(world.path("outside/precious")).unwrap(), b"old");

        std::fs::remove_file(folder.join(place)).unwrap();
        assert_eq!(contents(&server, &id), [b"new"]);
        std::fs::write(folder.join("files/note"), "own").unwrap();
        server.error(&fetch, "bad_file");
        assert_eq!(std::fs::read(folder.join("files/note")).unwrap(), b"own");
    }
}

#[test]
fn only_paths_under_f_are_fetched_and_no_redirect_is_followed() {
    let world = World::new();
    let (old, server) = (sender(&world, |_| response(302, "Location: /info\r\n", b"")), on_demand(&world));
    for (place, code) in [
        (":7766/info", "bad_file"),
        (":7766/f/../info", "bad_file"),
        (":7766/f/..%2Finfo", "bad_file"),
        (":7766/f/t/moved", "refused"),
    ] {
        server.error(&format!("fetch {}", offer(&old, &server, &[("x", place, b"x")])), code);
    }
    assert_eq!(
        old.mock.seen("").iter().map(|request| &request.target).collect::<Vec<_>>(),
        ["GET /f/t/moved"]
    );
}

#[test]
fn the_daemon_prefetches_within_its_budget_and_from_the_usual_port() {
    let world = World::new();
    let away = Arc::new(AtomicBool::new(true));
    let is_away = away.clone();
    let old = sender(&world, move |_| {
        response(if is_away.load(Ordering::SeqCst) { 503 } else { 200 }, "", b"data")
    });
    let server = world.daemon("server", &json!({"prefetch_bytes": 10}));
    let whole = offer(&old, &server, &[("only", ":7766/f/t/only", b"data")]);
    eventually("a failed try", || !old.mock.seen("GET /f/").is_empty());
    away.store(false, Ordering::SeqCst);
    eventually("the prefetch", || server.rows("inbox")[0]["files_fetched"] == 1);

    let places = [("odd", ":8080/f/t/odd"), ("a", ":7766/f/t/a"), ("b", ":7766/f/t/b"), ("c", ":7766/f/t/c")];
    let partly = offer(&old, &server, &places.map(|(name, place)| (name, place, &b"data"[..])));
    // A sender's messages are taken one at a time, so this one shows that the other is done with.
    offer(&old, &server, &[("last", ":7766/f/t/last", b"data")]);
    eventually("the last", || server.rows("inbox")[2]["files_fetched"] == 1);
    assert_eq!(named(&server, &partly), ["a", "b"]);
    assert_eq!(server.rows("inbox")[1]["files_fetched"], 2);
    assert_eq!(contents(&server, &partly), [b"data"; 4]);

    drop(old);
    assert_eq!(contents(&server, &whole), [b"data"]);
}

#[test]
fn by_default_an_offer_lasts_until_the_addressee_has_the_files() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({"outbox_ttl_hours": 0})), on_demand(&world));
    write(&world, &[("report", b"kept")]);
    laptop.error("send server here --file report --ttl-hours 0", "usage");
    let id = laptop.id("send server here --file report");
    let path = offered_path(&server, &id);
    // A download that went out may not have arrived, so one that will be confirmed proves nothing.
    for _ in 0..2 {
        assert_eq!(
            server.connect(&laptop).request(&format!("GET {path}"), &[("Tailpost-Port", "7766")], None).body,
            b"kept"
        );
    }
    assert_eq!(laptop.json("prune --older-than 0s --apply")["sent"], 0);
    assert_eq!(contents(&server, &id), [b"kept"]);
    assert_eq!(server.connect(&laptop).get(&path).status, 404);
    assert_eq!(laptop.rows("outbox")[0]["files_lapsed"], Value::Null);

    let path = offered_path(&server, &laptop.id("send server here --file report"));
    assert_eq!(server.connect(&laptop).get(&path).body, b"kept");
    eventually("an older peer's download to count", || {
        laptop.rows("outbox").is_empty() || {
            laptop.ok("prune --older-than 0s --apply");
            false
        }
    });
}

#[test]
fn both_sides_say_when_an_offer_has_lapsed() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({"outbox_give_up": "2s"})), on_demand(&world));
    write(&world, &[("report", b"lost")]);
    let id = laptop.id("send server here --file report");
    eventually("the lapse", || laptop.rows("outbox")[0]["files_lapsed"] == true);
    assert_eq!(server.rows("inbox")[0]["files_lapsed"], true);
    for (machine, list) in [(&laptop, "outbox"), (&server, "inbox")] {
        assert_has(machine.ok(list), "lapsed");
        assert_has(machine.ok(&format!("why {id}")), "lapsed");
    }
    assert_has(server.error(&format!("fetch {id}"), "not_found"), "lapsed");
}

#[test]
fn a_peer_that_uses_the_id_of_our_message_takes_nothing_from_it() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), on_demand(&world));
    write(&world, &[("report", b"kept")]);
    let id = laptop.id("send server here --file report");
    assert_eq!(server.post(&laptop, &json!({"id": id, "text": "a namesake"})).status, 202);
    assert_eq!(laptop.json(&format!("why {id}"))["state"], "delivered");
    laptop.ok(&format!("ack {id}"));
    assert_eq!(laptop.json("prune --older-than 0s --apply")["received"], 1);
    assert_eq!(laptop.json(&format!("why {id}"))["state"], "delivered");
    assert_eq!(contents(&server, &id), [b"kept"]);
}
