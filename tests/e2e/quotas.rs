//! All that a peer causes counts against that peer, and a prune gives it back.

use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_testkit::http::{request_bytes, response};
use tailpost_testkit::{Machine, World, eventually, merged};

use crate::assert_has;
use crate::files::{contents, entries, noise, offer, sender};
use crate::pull::Pull;
use crate::requests::{asking, response_to, view};
use crate::yobiru::Yobiru;

#[track_caller]
fn assert_at_limit(server: &Machine, limit: &str) {
    let at_limit = &server.json("status")["at_limit"];
    assert_eq!(
        (&at_limit[0]["sender"], &at_limit[0]["limit"]),
        (&json!("noisy.example.ts.net"), &json!(limit))
    );
    assert_eq!(at_limit.as_array().unwrap().len(), 1, "{at_limit}");
    assert_has(server.ok("status"), "at limit   noisy");
    assert_has(server.finding("sender_at_limit").unwrap(), "noisy");
}

fn count(machine: &Machine, table: &str) -> i64 {
    machine.store().query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

#[test]
fn mail_that_nobody_has_dealt_with_counts_until_it_is_pruned() {
    let rejected = merged(asking(60), &json!({"agent": "nobody"}));
    for kind in [json!({"wake": "none"}), rejected] {
        let world = World::new();
        let (noisy, polite) = (world.node("noisy", |_| {}), world.node("polite", |_| {}));
        let server = world.daemon("server", &json!({"max_pending_bytes": 10_000, "outbox_give_up": "1ms"}));
        let kind = merged(kind, &json!({"text": "x".repeat(2000)}));
        let statuses = noisy.connect(&server).batch((0..6).map(|_| noisy.envelope(&server, &kind)));
        assert_eq!(statuses, [202, 202, 202, 202, 429, 429]);
        assert_eq!(polite.post(&server, &json!({})).status, 202);
        assert_at_limit(&server, "mail");
        assert_has(server.ok("policy show"), "max_pending_bytes");

        eventually("its responses to expire", || server.rows("outbox --state queued").is_empty());
        assert_eq!(server.json("prune --older-than 0s --apply")["received"], 4);
        assert_eq!((count(&server, "outbox"), &server.json("status")["at_limit"]), (0, &json!([])));
        assert_eq!(noisy.post(&server, &kind).status, 202);
    }
}

#[test]
fn an_archived_request_is_not_pruned_while_its_asker_waits() {
    let solo = crate::claims::office(&json!({}));
    let id = solo.id("request send @a job --wake none");
    assert_eq!(solo.json("prune --older-than 0s --apply")["received"], 0);
    solo.ok(&format!("request respond {id} done"));
}

#[test]
fn responses_are_bounded_and_end_with_the_result() {
    let world = World::new();
    let (laptop, old) =
        (world.daemon("laptop", &json!({"max_fetch_bytes": 100})), Yobiru::start(&world, "old"));
    let id = laptop.id("request send old work");
    let (request, mut wire) = (old.messages().remove(0), old.machine.connect(&laptop));
    let response = |state, seq| response_to(&request, state, seq, Time::now());
    for seq in 1..=100 {
        assert_eq!(wire.post("/msg", &response("running", seq)).status, 202);
    }
    assert_eq!((count(&laptop, "messages"), &view(&laptop, &id)["seq"]), (32, &json!(100)));
    laptop.ok(&format!("show {}", view(&laptop, &id)["response"]["id"]));

    let file = json!({"url": format!("http://{}/f/t/big", old.machine.dns_name()), "sha256": "0".repeat(64), "size": 101});
    wire.post("/msg", &merged(response("completed", 101), &json!({"fetch": [file]})))
        .assert_refused(413, "too large");
    assert_eq!(wire.post("/msg", &response("completed", 102)).status, 202);
    wire.post("/msg", &response("failed", 103)).assert_refused(409, "already has its result");
    wire.post("/msg", &response("running", 104)).assert_refused(409, "already has its result");
    assert_eq!(wire.batch((0..100).map(|_| response("running", 50))), [202; 100]);
    assert_eq!((count(&laptop, "messages"), &view(&laptop, &id)["state"]), (33, &json!("completed")));
}

#[test]
fn reply_ports_are_bounded_for_each_peer() {
    let world = World::new();
    let (noisy, polite) = (world.node("noisy", |_| {}), world.node("polite", |_| {}));
    let server = world.daemon("server", &json!({"outbox_give_up": "1ms"}));
    let ask = |port: u16| json!({"kind": "request", "agent": "nobody", "request": {"timeout_seconds": 60, "reply_port": port}});
    let statuses = noisy.connect(&server).batch((1..=34).map(|port| noisy.envelope(&server, &ask(port))));
    assert_eq!(statuses, [[202].repeat(32), vec![429; 2]].concat());
    assert_eq!([noisy.post(&server, &ask(1)).status, polite.post(&server, &ask(40)).status], [202, 202]);
    assert_at_limit(&server, "reply_ports");

    eventually("the responses to expire", || server.rows("outbox --state queued").is_empty());
    server.ok("prune --older-than 0s --apply");
    assert_eq!(noisy.post(&server, &ask(33)).status, 202);
}

#[test]
fn uploaded_files_count_until_their_request_is_done_or_abandoned() {
    let world = World::new();
    let (noisy, server) =
        (world.node("noisy", |_| {}), world.daemon("server", &json!({"max_pending_bytes": 300_000})));
    let file = noise(250_000);
    let prepared = |seconds| {
        let pull = Pull::new(&noisy, &server, seconds, &[&file]);
        (pull.post("/requests/prepare").status == 201).then_some(pull)
    };
    assert_eq!(prepared(3).unwrap().put(0, &file).status, 201);
    let pull = tailpost_testkit::until("the abandoned one to go", || prepared(900));
    assert_eq!(entries(&server.home.join("uploads")), [""; 0]);

    let mut stalled = noisy.connect(&server);
    stalled.send(&request_bytes(&pull.target(0), &[], Some(&file))[..1000]);
    eventually("the upload to begin", || entries(&server.home.join("uploads").join(pull.id())).len() == 1);
    pull.put(0, &file).assert_refused(429, "still being uploaded");
    drop(stalled);
    eventually("another try", || pull.put(0, &file).status == 201);
    assert_eq!(pull.post("/msg").status, 202);

    assert!(prepared(900).is_none());
    assert_at_limit(&server, "files");
    assert_eq!(noisy.post(&server, &json!({})).status, 202, "its files do not keep its mail out");
    server.ok(&format!("request respond {} done", pull.id()));
    assert!(prepared(900).is_some());
}

#[test]
fn the_daemon_fetches_no_more_of_a_senders_files_than_its_quota() {
    let world = World::new();
    let file = noise(200_000);
    let served = file.clone();
    let old = sender(&world, move |_| response(200, "", &served));
    let server = world.daemon("server", &json!({"max_pending_bytes": 300_000}));
    let [first, second] = [(); 2].map(|()| offer(&old, &server, &[("big", ":7766/f/t/big", &file)]));
    eventually("the refusal", || server.ok(&format!("why {second}")).contains("max_pending_bytes"));
    assert_eq!(entries(&server.home.join("inbox")), [first]);
    assert_eq!(contents(&server, &second), [file], "what is asked for is fetched all the same");
}

#[test]
fn many_names_of_agents_change_no_listing_and_leave_nothing_behind() {
    let world = World::new();
    let (noisy, server) = (world.node("noisy", |_| {}), world.daemon("server", &json!({})));
    let letter = |n: u32| {
        let wake = if n.is_multiple_of(2) { "batch" } else { "none" };
        noisy.envelope(&server, &json!({"agent": format!("ghost-{n}"), "text": n.to_string(), "wake": wake}))
    };
    noisy.connect(&server).batch((0..600).map(letter));
    let texts =
        |line: &str| server.rows(line).iter().map(|row| row["text_preview"].clone()).collect::<Vec<Value>>();
    assert_eq!(texts("inbox"), (0..600).map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!(texts("inbox --pending --limit 2"), ["0", "2"]);
    assert_eq!(texts("inbox --state archived --limit 2"), ["597", "599"]);
    assert_eq!(texts("inbox --agent ghost-7"), ["7"]);
    assert_has(server.ok("status"), "290 for 290 other names");
    assert_eq!(server.json("prune --older-than 0s --apply")["received"], 300);
    assert_eq!(count(&server, "lanes"), 301);
}

#[test]
fn callers_that_are_not_admitted_share_one_budget_of_connections() {
    let world = World::new();
    let (polite, server) =
        (world.node("polite", |_| {}), world.daemon("server", &json!({"allow": ["polite"]})));
    let (mut held, mut served) = (Vec::new(), Vec::new());
    for n in 0..9 {
        let stranger = world.node(&format!("stranger{n}"), |_| {});
        let is_served = |_: &usize| held.push_mut(stranger.connect(&server)).get("/health").status == 200;
        served.push((0..17).filter(is_served).count());
    }
    assert_eq!(served, [16, 16, 16, 16, 16, 16, 16, 16, 0]);
    assert_eq!(polite.post(&server, &json!({})).status, 202);
}
